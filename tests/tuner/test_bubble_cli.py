import json

import pytest

from tuner.cli.main import execute


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        ("--stages 8 --microbatches 32", ["bubble: 17.9%", "efficiency: 82.1%"]),
        ("--stages 8 --microbatches 64", ["bubble: 9.9%"]),
        ("--stages 8 --microbatches 32 --interleave 2", ["bubble: 9.9%"]),
        ("--stages 8 --targetEfficiency 0.9", ["microbatches: 63", "efficiency: 90.0%"]),
        ("--stages 8 --targetEfficiency 90% --interleave 3", ["microbatches: 21"]),
        ("--stages 1 --targetEfficiency 1", ["microbatches: 1", "bubble: 0.0%"]),
        (
            "--stageTimes 1,3,2 --microbatches 4",
            ["efficiency: 53.3%", "total time: 15 ms", "Stage 2 is the slowest, and keeps efficiency below 66.7%."],
        ),
    ],
)
def test_the_figures_are_printed_as_lines(capsys, arguments, lines):
    assert execute(["bubble", *arguments.split()]) == 0
    assert set(lines) <= set(capsys.readouterr().out.splitlines())


def test_json_gives_fractions(capsys):
    assert execute(["bubble", "--stages=8", "--microbatches=32", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["bubble"], result["efficiency"], result["total_time_ms"]) == (7 / 39, 32 / 39, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--stages 8", "either --microbatches"),
        ("--stages 8 --microbatches 2 --targetEfficiency 0.5", "either --microbatches"),
        ("--microbatches 2", "--stages P"),
        ("--stages 0 --microbatches 2", "--stages"),
        ("--stages 3 --stageTimes 1,2 --microbatches 2", "2 stage times"),
        ("--stageTimes 1,0 --microbatches 2", "not '0'"),
        ("--stageTimes 1,nan --microbatches 2", "not 'nan'"),
        ("--stageTimes 1 --tuningCacheFile f --microbatches 2", "not both"),
        ("--tuningCacheFile absent.jsonl --microbatches 2", "Cannot read"),
        ("--stages 8 --targetEfficiency 90", "0.9 or 90%"),
        ("--stages 8 --targetEfficiency 1", "No number of microbatches"),
    ],
)
def test_bad_input_is_refused(capsys, arguments, message):
    assert execute(["bubble", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
