import json
import subprocess
import sys

import pytest

from tests.tuner.reports.caches import HOSTILE, failed, faster, hostile_cache, timed, write_cache, write_long_cache
from tuner.store.folder import CacheFolder
from tuner.store.rows import Confirmed, Result

PROMISED_KEYS = {
    *("verdict", "backend", "route", "native_route", "speedup", "interval", "time_ms", "default_time_ms", "loss"),
    *("epsilon", "reference", "shapes", "engine", "cache", "trials"),
}


def test_json_gives_the_confirmed_figures_and_not_the_searchs(cli, finished):
    ran = cli("report", finished, "--json")
    report = ran.json
    assert ran.code == 0 and report.keys() >= PROMISED_KEYS
    assert (report["verdict"], report["route"], report["speedup"]) == ("faster", "-a=on -b=off -c=off", 1.24)
    assert report["interval"] == pytest.approx([1.22, 1.26])
    assert report["ranking"][0]["speedup"] == 1.25
    assert {status: count for status, count in report["trials"].items() if count} == {
        "ok": 3,
        "inaccurate": 3,
        "build-failed": 2,
    }
    assert report["next_command"] is None


def test_routes_that_pass_rank_first_and_failures_last(cli, finished):
    ranking = cli("report", finished, "--json").json["ranking"]
    assert [each["iter"] for each in ranking] == [1, 0, 3, 7, 4, 2, 5, 6]
    assert [each["changes"] for each in ranking[:3]] == ["-a=on", "", "-c=on"]
    assert [each["iter"] for each in ranking if each["pareto"]] == [1, 0, 4, 2]


def test_regions_that_share_a_precision_are_listed_together(cli, tmp_path):
    changes = "-precision:a=int8 -precision:b=w8 -precision:c=int8"
    default = "-precision:a=keep -precision:b=keep -precision:c=keep"
    cache = write_cache(tmp_path / "sweep.jsonl", [timed("", 1.0), timed(changes, 0.5)], faster(1, 2.0), default)
    lines = [" ".join(line.split()) for line in cli("report", cache).out.splitlines()]
    assert lines[2].startswith("Changes These 3 together give 2.00×")
    assert lines[3:5] == ["int8 in a, c", "-precision:b=w8"]


def test_of_many_shapes_the_text_gives_the_least_and_the_most_gain(cli, tmp_path):
    shapes = {"x:1": 2.0, "x:2": 1.5, "x:3": 2.5, "x:4": 1.9}
    result = Result(verdict="faster", winner=1, finalists=faster(1, 2.0).finalists, shapes=shapes)
    cache = write_cache(tmp_path / "sweep.jsonl", [timed("", 1.0), timed("-a=on", 0.5)], result)
    lines = [" ".join(line.split()) for line in cli("report", cache).out.splitlines() if "× at " in line]
    assert lines == ["Shapes 1.50× at x:2, the least of 4 shapes", "2.50× at x:3, the most"]


def test_the_text_names_changes_and_what_a_looser_epsilon_admits(cli, finished):
    lines = [" ".join(line.split()) for line in cli("report", finished).out.splitlines()]
    assert lines[0].startswith("Faster: 1.240×")
    assert "* 1 1.250× 3.2 ms 0.001 ok -a=on" in lines
    assert "0 1.000× 4 ms 0 ok the default" in lines
    assert [line.removeprefix("Other ε ") for line in lines if "would give" in line] == [
        "0.031 would give about 2.00×: trial 2, -b=on",
        "0.2 would give about 2.50×: trial 4, -a=on -b=on",
    ]
    assert not any("=off" in line for line in lines)


def test_reasons_that_differ_in_their_numbers_are_one_group(cli, finished):
    groups = {group["reason"]: group for group in cli("report", finished, "--json").json["failures"]}
    assert list(groups) == ["the lInf loss of 'y' is …, above ε = 0.01", "no tactic fits node …", "'y' holds NaN"]
    assert groups["no tactic fits node …"] == {
        "status": "build-failed",
        "reason": "no tactic fits node …",
        "count": 2,
        "trials": [5, 6],
        "shared_changes": {"-c": "on"},
    }


def test_digits_in_a_name_keep_reasons_apart(cli, tmp_path):
    trials = [timed("", 1), failed("-a=on", "no int8 kernel"), failed("-b=on", "no int4 kernel")]
    assert len(cli("report", write_cache(tmp_path / "c", trials), "--json").json["failures"]) == 2


def test_an_unfinished_sweep_claims_no_speed_up(cli, unfinished):
    report = cli("report", unfinished, "--json").json
    assert (report["verdict"], report["speedup"], report["interval"]) == ("unconfirmed", None, None)
    assert report["changes"] == {"-a": "on"}
    assert report["next_command"] == f"tuner run --continue --tuningCacheFile {unfinished}"


def test_it_reads_a_locked_cache_with_half_a_row_and_changes_nothing(cli, unfinished, tmp_path):
    with unfinished.open("a") as file:
        file.write('{"kind": "trial", "iter": 8, "build_ro')
    with CacheFolder(unfinished).claimed():
        before = unfinished.read_bytes(), unfinished.stat().st_mtime_ns, sorted(tmp_path.rglob("*"))
        report = cli("report", unfinished, "--json", "--accuracyThreshold=1").json
        assert (unfinished.read_bytes(), unfinished.stat().st_mtime_ns, sorted(tmp_path.rglob("*"))) == before
    assert len(report["ranking"]) == 8


@pytest.mark.parametrize(
    ("trials", "result", "verdict", "code"),
    [
        ([], None, "unconfirmed", 0),
        ([timed("", 1)], Result(verdict="keep-default", winner=0, time_ms=4.0), "keep-default", 0),
        ([timed("", 1), timed("-a=on", 1, status="duplicate", twin=0)], None, "unconfirmed", 0),
        ([failed("", "no"), timed("-a=on", 1)], Result(verdict="no-baseline", winner=1), "no-baseline", 0),
        ([failed("", "no"), failed("-a=on", "slow", "timed-out")], Result(verdict="failed"), "failed", 1),
        ([timed("", 1, float("nan")), timed("-a=on", 1e-30, float("inf"))], None, "failed", 1),
        ([timed("", 1, 5e-324), timed("-a=on", 1e29, 1e308)], None, "unconfirmed", 0),
        ([("", {"status": "ok"})], Result(verdict="built", winner=0), "built", 0),
    ],
)
def test_every_kind_of_sweep_has_every_view(cli, tmp_path, trials, result, verdict, code):
    cache = write_cache(tmp_path / "sweep.jsonl", trials, result)
    assert cli("report", cache).code == code
    ran = cli("report", cache, "--json", "--html", tmp_path / "r.html", "--csv", tmp_path / "r.csv")
    assert ran.code == code
    assert json.loads(ran.out, parse_constant=pytest.fail)["verdict"] == verdict
    assert f'id="verdict" class="{verdict}"' in (tmp_path / "r.html").read_text()
    assert len((tmp_path / "r.csv").read_text().splitlines()) == 1 + len(trials)


def test_the_text_of_a_long_sweep_stays_short(cli, tmp_path):
    out = cli("report", write_long_cache(tmp_path / "long.jsonl", 300, 12)).out
    assert len(out.splitlines()) < 70 and "more, which --html, --csv and --json list" in out


def test_no_control_character_reaches_the_terminal(cli, tmp_path):
    out = cli("report", hostile_cache(tmp_path)).out
    assert out.replace("\n", "").isprintable()
    assert "\\x1b[2J" in out and HOSTILE.split()[0] in out


def test_it_loads_no_plugin_accuracy_function_or_back_end(tmp_path):
    (tmp_path / "judge.py").write_text("open('ran', 'w')\ndef loss(actual, reference): return 0\n")
    settings = {"accuracyFunction": "judge.py:loss", "accuracyThreshold": 0.5, "staticPlugins": ["plugin.so"]}
    cache = write_cache(tmp_path / "c", [timed("", 1, custom=0.1), timed("-a=on", 0.5, custom=0.7)], settings=settings)
    script = """
import sys
from tuner.cli.main import execute
assert execute(["report", sys.argv[1], "--accuracyThreshold=0.8", "--html=r.html", "--json"]) == 0
assert not {"judge", "onnx", "onnxruntime", "polygraphy", "tensorrt", "tensorrt_rtx"} & sys.modules.keys()
"""
    out = subprocess.check_output([sys.executable, "-c", script, cache], cwd=tmp_path)
    assert json.loads(out)["changes"] == {"-a": "on"}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.jsonl"], "Cannot read the tuning cache"),
        (["notes.txt"], "is not a tuning cache"),
        (["sweep.jsonl", "--html=sweep.jsonl"], "is also the tuning cache"),
        (["sweep.jsonl", "--csv=link.csv"], "is also the tuning cache"),
        (["sweep.jsonl", "--csv=model.onnx"], "is also the sweep's model"),
        (["sweep.jsonl", "--html=notes.txt"], "would replace a file that is not a report"),
        (["sweep.jsonl", "--html=both", "--csv=both"], "is also --html"),
        (["sweep.jsonl", "--html=new.html", "--csv=."], "is not a regular file"),
        (["sweep.jsonl", "--accuracyThreshold=-1"], "--accuracyThreshold"),
        (["sweep.jsonl", "--accuracyThreshold=nan"], "--accuracyThreshold"),
        (["sweep.jsonl", "--accuracyAlgorithm=l7"], "--accuracyAlgorithm"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, finished, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine\n")
    (tmp_path / "link.csv").symlink_to(finished)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    ran = cli("report", *words)
    assert (ran.code, ran.out) == (2, "") and message in ran.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_earlier_report_is_replaced_under_any_name(cli, finished, tmp_path):
    for _ in range(2):
        assert cli("report", finished, "--html", tmp_path / "new/page", "--csv", tmp_path / "new/table").code == 0


@pytest.mark.parametrize(
    ("identity", "why"), [("same", "timed afresh it gave 0.850×"), ("other", "no route was confirmed")]
)
def test_a_leader_that_lost_to_the_default_is_not_called_too_close_to_tell(cli, tmp_path, identity, why):
    trials = [timed("", 1), timed("-a=on -b=on", 0.7, identity="same"), timed("-a=on", 0.7, identity=identity)]
    result = Result(verdict="keep-default", winner=0, finalists=(Confirmed(2, 0.85, (0.6, 1.2), 0.1),))
    assert why in cli("report", write_cache(tmp_path / "c", trials, result), "--json").json["why_not_first"]


def test_no_epsilon_is_offered_that_would_be_refused(cli, tmp_path):
    trials = [timed("", 1.0), timed("-a=on", 0.8, 2.0), timed("-b=on", 0.5, 16.0)]
    cache = write_cache(
        tmp_path / "c.jsonl", trials, settings={"accuracyAlgorithm": "relL2", "accuracyThreshold": 0.01}
    )
    assert [each["epsilon"] for each in cli("report", cache, "--json").json["alternatives"]] == [0.2]
