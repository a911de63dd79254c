"""The cache file itself: its keys, torn and damaged lines, and the released format."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tuner
from routes.route import Route
from tests.conftest import ROOT
from tests.standins.rig import on
from tuner.core.errors import TunerError
from tuner.core.plain import to_json
from tuner.reports.summary import summarise
from tuner.reports.summary_text import summary_text
from tuner.store import writing
from tuner.store.reading import EmptyCacheError, read_cache
from tuner.store.rows import HealthCheck

V1 = ROOT / "tests/fixtures/v1"
SWEEP = ("--tuneBuildRoutes=-a=* -b=*", "--continue", "--json")


@pytest.fixture
def whole(rig, cli):
    rig.script(on("-a", time=0.5), on("-b", build="refuse"))
    cli(*rig.sweep(*SWEEP))
    return rig.cache.read_bytes()


def test_it_has_all_of_trtexecs_keys(rig, whole):
    header, trial, *_ = rig.rows()
    theirs = "tuner_version accuracy_algorithm accuracy_parameter searching_algorithm command_line default_build_route"
    assert {*theirs.split(), "tuning_expr", "files", "argv", "format_version", "fingerprint"} <= header.keys()
    assert {"iter", "build_route", "crash", "error_message", "accuracy_loss", "gpu_time", "status"} <= trial.keys()


def test_cut_at_every_byte_it_keeps_its_whole_rows_and_takes_new_ones(rig, whole, monkeypatch):
    monkeypatch.setattr(writing.os, "fsync", lambda descriptor: None)
    lines = whole.splitlines(keepends=True)
    for cut in range(len(whole) + 1):
        rig.cache.write_bytes(whole[:cut])
        kept = [line for at, line in enumerate(lines) if len(b"".join(lines[: at + 1])) - 1 <= cut]
        if not kept:
            with pytest.raises(EmptyCacheError):
                read_cache(rig.cache)
            continue
        writing.append(read_cache(rig.cache), HealthCheck(passed=True))
        assert rig.cache.read_bytes() == b"".join(kept) + b'{"kind": "health-check", "passed": true}\n'
        assert len(read_cache(rig.cache).entries) == min(3, len(kept) - 1)


def test_cut_in_or_after_any_row_the_sweep_resumes_to_the_same_winner(rig, cli, whole):
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for cut in [0, *(end - back for end in ends for back in (40, 1))]:
        rig.cache.write_bytes(whole[:cut])
        assert cli(*rig.sweep(*SWEEP)).json["changes"] == {"-a": "on"}
        assert len(rig.rows("trial")) == 3


def test_damage_before_the_last_line_is_reported_with_its_number(rig, cli, whole):
    lines = whole.splitlines(keepends=True)
    damaged = b"".join([*lines[:2], lines[2][:50] + b"\n", *lines[3:]])
    rig.cache.write_bytes(damaged)
    ran = cli("run", "--continue")
    assert (ran.code, "damaged on line 3" in ran.err, rig.cache.read_bytes()) == (2, True, damaged)


def test_a_bom_crlf_blank_lines_and_unknown_rows_and_keys_change_nothing(rig, whole):
    clean = summarise(read_cache(rig.cache))
    later = whole.replace(b'"iter": 0,', b'"iter": 0, "new": 1,') + b'\n{"kind": "new"}\n'
    rig.cache.write_bytes(b"\xef\xbb\xbf" + later.replace(b"\n", b"\r\n"))
    assert summarise(read_cache(rig.cache)) == clean


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(["inf", "nan"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_only_our_own_errors_escape_from_a_mangled_cache(tmp_path_factory, data):
    cache = V1 / data.draw(st.sampled_from(["sweep.jsonl", "every-row.jsonl"]))
    rows = [json.loads(line) for line in cache.read_text().splitlines()]
    place = data.draw(st.sampled_from(rows))
    key = data.draw(st.sampled_from(sorted(place)))
    while isinstance(place[key], dict) and place[key] and data.draw(st.booleans()):
        place = place[key]
        key = data.draw(st.sampled_from(sorted(place)))
    if data.draw(st.booleans()):
        place[key] = data.draw(JSON)
    else:
        del place[key]
    text = "".join(json.dumps(row) + "\n" for row in rows).encode()
    at = data.draw(st.integers(0, len(text)))
    path = tmp_path_factory.getbasetemp() / "mangled.jsonl"
    path.write_bytes(text[:at] + data.draw(st.just(b"") | st.binary(max_size=3)) + text[at:])
    try:
        summary = summarise(read_cache(path))
    except TunerError as error:
        assert str(error)
    else:
        assert json.loads(to_json(summary))["verdict"] and summary_text(summary)


def only_keys_of(old, new):
    """A later release may add keys at any depth."""
    return {key: only_keys_of(old[key], new[key]) for key in old} if isinstance(old, dict) else new


def test_the_version_1_cache_opens_whole(tmp_path):
    history = read_cache(shutil.copytree(V1, tmp_path / "v1") / "sweep.jsonl")
    summary, expected = json.loads(to_json(summarise(history))), json.loads((V1 / "summary.json").read_text())
    assert {key: summary[key] for key in expected} == expected
    assert history.intact_bytes == history.path.stat().st_size
    assert (history.settings.model, summary["engine"]) == (tmp_path / "v1/model.onnx", str(tmp_path / "v1/engine.onnx"))


def test_the_version_1_cache_with_every_kind_of_row_opens_whole():
    """The tuner wrote it on the scripted back end. Only its folder was then renamed, to /project."""
    path = V1 / "every-row.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert {row["kind"] for row in rows} == {"header", "prior", "trial", "settings", "health-check", "result"}
    assert {row["passed"] for row in rows if "passed" in row} == {True, False}
    assert [row["verdict"] for row in rows if "verdict" in row] == ["failed", "no-baseline", "faster"]
    history = read_cache(path)
    summary, expected = json.loads(to_json(summarise(history))), json.loads((V1 / "every-row.json").read_text())
    assert {key: summary[key] for key in expected} == expected
    assert list(expected["trials"].values()) == [3, 1, 2, 1, 1, 1]
    assert history.intact_bytes == path.stat().st_size
    # Trials 1 to 3 were struck out by the health check that failed.
    assert [entry.trial.iter for entry in history.entries.values()] == [0, *range(4, 12)]
    assert [[str(Route(route.changes)), time, share] for route, time, share in history.prior] == rows[1]["results"]
    for row in (row for row in rows if row["kind"] == "trial"):
        kept = json.loads(to_json(history.by_iter[row["iter"]].trial))
        assert only_keys_of(row, kept) == row | {"build_route": ""}


def test_the_version_1_engine_runs():
    x = np.linspace(-1, 1, 32, dtype=np.float32).reshape(2, 16)
    model, engine = (tuner.load_engine(V1 / name)({"x": x})["y"] for name in ("model.onnx", "engine.onnx"))
    assert np.abs(model).max() > 0.1
    np.testing.assert_allclose(engine, model, atol=0.1)
