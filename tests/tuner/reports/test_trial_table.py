import csv

import pytest

from tests.tuner.reports.caches import failed, hostile_cache, timed, write_cache


def table(cli, cache, delimiter=","):
    path = cache.with_name("trials.csv")
    cli("report", cache, "--csv", path)
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def test_it_has_a_row_for_each_route(cli, finished):
    heading, *rows = table(cli, finished)
    rows = [dict(zip(heading, row, strict=True)) for row in rows]
    assert len(rows) == 8
    assert rows[0] == {
        "iter": "1",
        "status": "ok",
        "passes": "true",
        "speedup": "1.25",
        "time_ms": "3.2",
        "build_seconds": "1.5",
        "changes": "'-a=on",
        "reason": "",
        "route": "'-a=on -b=off -c=off",
        "loss:y": "0.001",
        "engine_bytes": "",
        "samples_not_run": "0",
    }
    assert (rows[-1]["speedup"], rows[-1]["reason"]) == ("", "no tactic fits node 230")


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", 'a",=1', "a;=1", 'a;"=1', "a\n=1"]
)
@pytest.mark.parametrize("delimiter", ",;")
def test_no_cell_starts_a_formula(cli, tmp_path, text, delimiter):
    rows = table(cli, write_cache(tmp_path / "c", [timed("", 1, {text: 0.0}), failed("-a=on", text)]), delimiter)
    assert len(rows) == 3
    assert not [cell for row in rows for cell in row if cell.lstrip().startswith(("=", "+", "-", "@"))]


def test_quotes_commas_and_line_ends_stay_in_their_cell(cli, tmp_path):
    assert {len(row) for row in table(cli, hostile_cache(tmp_path))} == {12}
    rows = table(cli, write_cache(tmp_path / "c", [failed("", 'say "no", twice\r\nε')]))
    assert rows[1][7] == 'say "no", twice\\r\\nε'
