"""The files of every release open whole: they report, continue, check and load."""

import ast
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

import tuner
from routes.route import Route
from tests.conftest import ROOT
from tests.standins.trt_setup import simulated, variables
from tests.tuner.backends.ort import models
from tuner.backends import BACKENDS
from tuner.core.plain import to_json
from tuner.reports.summary import summarise
from tuner.settings import Settings
from tuner.store.migrations import revisions
from tuner.store.migrations.first_contributions import contributions_from
from tuner.store.migrations.first_regions import first_regions
from tuner.store.reading import read_cache
from tuner.store.route_file import read_route

FIXTURES = ROOT / "tests/fixtures"
STANDIN_EFFECTS = {"-copy_ppg=off": {"time": 0.8}, "-slice_fusion=off": {"time": 0.1, "nan": True}}


@pytest.fixture(autouse=True)
def examples(tmp_path, monkeypatch):
    """A copy of them is the current folder."""
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "examples"))


@pytest.fixture
def gpu(monkeypatch):
    for name, value in variables(gpu_ms=2, effects=STANDIN_EFFECTS).items():
        monkeypatch.setenv(name, value)
    with simulated(gpu_ms=2, effects=STANDIN_EFFECTS):
        yield


def rows(cache):
    return [json.loads(line) for line in Path(cache).read_text().splitlines()]


def as_if_made_here(cache):
    """A cache goes on only with the device and the back end version that made it."""
    first, *rest = Path(cache).read_text().splitlines(keepends=True)
    header = json.loads(first)
    platform = BACKENDS["onnxruntime"].open(Settings()).describe()
    header["fingerprint"] |= {"device": platform.device, "back end version": platform.version}
    Path(cache).write_text(json.dumps(header) + "\n" + "".join(rest))


def go_on(cli, cache, *flags):
    """The summary, and the rows that were appended."""
    before = Path(cache).read_text()
    ran = cli("run", "--continue", f"--tuningCacheFile={cache}", "--json", *flags)
    assert ran.code == 0, ran.err
    assert Path(cache).read_text().startswith(before)
    return ran.json, rows(cache)[before.count("\n") :]


def trials(appended):
    return [row for row in appended if row["kind"] == "trial"]


def shared_keys(old, new):
    """A later release may add keys at any depth."""
    if isinstance(old, dict) and old:
        return {key: shared_keys(old[key], new[key]) for key in old}
    if isinstance(old, list) and len(old) == len(new):
        return [shared_keys(*pair) for pair in zip(old, new, strict=True)]
    return new


def test_only_the_migrations_read_a_revision():
    readers = set()
    for path in (ROOT / "tuner").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            is_read = isinstance(node, ast.Attribute) and node.attr == "revision"
            is_compared = isinstance(node, ast.Compare) and "REVISION" in ast.unparse(node)
            if is_read or is_compared:
                readers.add(path.parent.relative_to(ROOT).as_posix())
    assert readers == {"tuner/store/migrations"}


@pytest.mark.parametrize("name", ["finished", "tensorrt", "every-row"])
def test_a_cache_of_the_second_release_reports_what_it_did(name):
    history = read_cache(Path(f"v1r1/{name}.jsonl"))
    assert history.intact_bytes == history.path.stat().st_size
    expected = json.loads(Path(f"v1r1/{name}.json").read_text().replace("/project", str(history.path.parent)))
    if name == "every-row":
        expected["engine"] = None  # its engines were not stored
    assert shared_keys(expected, json.loads(to_json(summarise(history)))) == expected


def test_the_second_releases_examples_hold_every_kind_of_row():
    kinds = {row["kind"] for cache in Path("v1r1").glob("*.jsonl") for row in rows(cache)}
    assert kinds == {"header", "trial", "settings", "prior", "hints", "trimming", "health-check", "rebuild", "result"}


@pytest.mark.parametrize(
    ("lines", "verdict", "speedups"),
    [
        (16, "unconfirmed", {"-b": 1.103103, "-d": 1.0}),
        (20, "no-baseline", {"-a": 2.002477}),
        (22, "faster", {"-a": 2.002477}),
    ],
)
def test_a_cache_of_the_first_release_reports_the_contributions_that_it_did(lines, verdict, speedups):
    """The figures are that release's own, for the cache as it stood after so many lines."""
    cache = Path("v1/every-row.jsonl")
    cache.write_text("".join(cache.read_text().splitlines(keepends=True)[:lines]))
    summary = summarise(read_cache(cache))
    assert summary.verdict == verdict
    assert {name: each.speedup for name, each in summary.contributions.items()} == pytest.approx(speedups)


def test_changes_that_the_first_release_tried_only_together_keep_its_estimates():
    default = Route(dict.fromkeys(["-precision:a", "-precision:b", "-precision:c", "-ort:d", "-ort:e"], "0"))
    by_values = {"00000": 1.0, "11010": 0.71, "01101": 0.93, "11101": 0.66}
    times = {default.with_changes(dict(zip(default, values, strict=True))): ms for values, ms in by_values.items()}
    found = contributions_from(times, min(times, key=times.get))
    assert [each.speedup for each in found.values()] == pytest.approx([1.409091, 1.024057, 1.044518, 1.011414])


@pytest.mark.parametrize("cache", sorted(str(path.relative_to(FIXTURES)) for path in FIXTURES.glob("*/*.jsonl")))
def test_every_cache_gives_a_report_and_is_left_as_it_was(cli, cache):
    ran = cli("report", cache, "--html=page.html", "--csv=trials.csv")
    assert ran.code == 0, ran.err
    assert len(Path("trials.csv").read_text().splitlines()) > len(read_cache(Path(cache)).entries)
    assert Path(cache).read_bytes() == (FIXTURES / cache).read_bytes()


def test_another_epsilon_picks_again_from_the_stored_losses(cli):
    ran = cli("report", "v1r1/finished.jsonl", "--accuracyThreshold=1e-9", "--json")
    assert ran.code == 0, ran.err
    assert (ran.json["trials"]["ok"], ran.json["trials"]["inaccurate"]) == (1, 5)


def test_an_older_cache_warm_starts_a_new_sweep(cli):
    flags = "--model=v1r1/cnn.onnx", "--backend=onnxruntime", "--warmStart=v1r1/interrupted.jsonl", "--maxTrials=2"
    ran = cli("run", *flags, "--duration=0", "--warmUp=0")
    assert ran.code == 0, ran.err
    assert len(read_cache(Path("cnn.tuning.jsonl")).prior) == 3


def test_the_first_releases_sweep_goes_on_and_its_precision_route_is_measured_again(cli):
    as_if_made_here("v1/sweep.jsonl")
    summary, appended = go_on(cli, "v1/sweep.jsonl", "--maxTrials=-1")
    default, converted = trials(appended)[:2]
    assert "=keep" in default["build_route"] and "matmul_16x16:0=int8" in converted["build_route"]
    assert read_cache(Path("v1/sweep.jsonl")).result.winner >= default["iter"]
    assert summary["complete"]
    _, again = go_on(cli, "v1/sweep.jsonl")
    assert not trials(again) and "renewal" not in {row["kind"] for row in again}


def test_a_finished_precision_sweep_goes_on_with_every_converted_route_measured_again(cli):
    cache = "v1r1/finished.jsonl"
    as_if_made_here(cache)
    earlier = [entry.route.changes for entry in read_cache(Path(cache)).entries.values()]
    go_on(cli, cache, "--maxTrials=6")
    now = read_cache(Path(cache))
    assert all(now.entries[now.baseline.with_changes(changes)].trial.iter >= len(earlier) for changes in earlier)
    assert any("saving" in hint for hint in now.hints.values())
    assert read_route(Path("v1r1/finished.yaml")).rules.are_current


def test_an_interrupted_sweep_goes_on_under_todays_region_names(cli):
    cache = "v1r1/interrupted.jsonl"
    as_if_made_here(cache)
    _, appended = go_on(cli, cache, "--maxTrials=4")
    history = read_cache(Path(cache))
    regions = [name for name in history.baseline if name.startswith("-precision:") and "calibration" not in name]
    changes = [history.by_iter[row["iter"]].route.changes for row in trials(appended)]
    assert changes[:3] == [{}, {regions[2]: "int8"}, {regions[1]: "int8"}]
    assert len(history.entries) == 4


def test_an_expression_with_an_earlier_releases_names_goes_on(cli):
    cache = Path("v1r1/interrupted.jsonl")
    as_if_made_here(cache)
    cache.write_text(cache.read_text().replace("-precision:.*=", "-precision:conv:.*="))
    go_on(cli, cache, "--maxTrials=3")
    history = read_cache(cache)
    assert len(history.header.regions) == 3
    assert [list(entry.route.changes.values()) for entry in history.entries.values()] == [[], ["int8"], ["int8"]]


def test_an_older_cache_is_still_refused_on_another_device(cli):
    cache = Path("v1r1/finished.jsonl")
    cache.write_text(cache.read_text().replace("AMD EPYC", "Another CPU"))
    before = cache.read_text()
    ran = cli("run", "--continue", f"--tuningCacheFile={cache}")
    assert ran.code == 2 and "Another CPU" in ran.err and cache.read_text() == before


def test_a_tensorrt_sweep_keeps_its_failures_and_builds_its_winner_again(cli, gpu):
    summary, appended = go_on(cli, "v1r1/tensorrt.jsonl")
    assert (summary["verdict"], summary["changes"]) == ("faster", {"-copy_ppg": "off"})
    history = read_cache(Path("v1r1/tensorrt.jsonl"))
    built = [history.by_iter[row["iter"]].route.changes for row in trials(appended)]
    assert built == [{}, {"-slice_fusion": "off"}, {"-copy_ppg": "off"}]
    assert (summary["trials"]["build-failed"], summary["trials"]["crashed"]) == (2, 1)


def test_an_earlier_winner_that_misses_todays_epsilon_does_not_win(cli, monkeypatch):
    scenario = {"gpu_ms": 2, "effects": STANDIN_EFFECTS | {"-copy_ppg=off": {"time": 0.8, "nan": True}}}
    for name, value in variables(**scenario).items():
        monkeypatch.setenv(name, value)
    with simulated(**scenario):
        summary, _ = go_on(cli, "v1r1/tensorrt.jsonl")
    assert (summary["verdict"], summary["changes"]) == ("keep-default", {})


def test_a_winner_that_is_confirmed_again_is_saved_though_other_routes_still_wait(cli, gpu):
    summary, _ = go_on(cli, "v1r1/tensorrt.jsonl", "--tuningTimeOut=0")
    assert (summary["verdict"], summary["complete"]) == ("faster", False)
    assert read_route(Path("v1r1/tensorrt.yaml")).rules.are_current


def test_a_continuation_that_is_cut_short_leaves_the_earlier_winner(cli, gpu, monkeypatch):
    monkeypatch.setattr("tuner.sweep.renewal.trusted_entries", lambda *_: [])  # as where the winner converts a region
    kept = ["v1r1/tensorrt.plan", "v1r1/tensorrt.yaml", "v1r1/tensorrt.jsonl.engines/iter5/engine.plan"]
    summary, _ = go_on(cli, "v1r1/tensorrt.jsonl", "--tuningTimeOut=0")
    assert not summary["complete"]
    assert [name for name in kept if Path(name).read_bytes() != (FIXTURES / name).read_bytes()] == []
    summary, _ = go_on(cli, "v1r1/tensorrt.jsonl", "--tuningTimeOut=600")
    assert (summary["verdict"], summary["engine"]) == ("faster", str(Path("v1r1/tensorrt.plan").resolve()))
    assert read_route(Path("v1r1/tensorrt.yaml")).rules.are_current


def checked(cli, path, *flags):
    ran = cli("check", path, "--json", *flags)
    [report] = ran.json["files"]
    return report


@pytest.mark.parametrize("name", ["finished", "cnn-int8", "dense-int8"])
def test_a_route_file_of_the_second_release_passes_with_all_its_regions(cli, name):
    recorded = read_route(Path(f"v1r1/{name}.yaml"))
    report = checked(cli, f"v1r1/{name}.yaml", "--strict")
    assert (report["verdict"], report["route"].count("=int8")) == ("pass", len(recorded.route))
    assert (report["loss"]["y"] > 1e-6) == bool(recorded.route)


def test_a_tensorrt_route_file_holds_its_speed_up_beside_its_stored_engine(cli, gpu):
    report = checked(cli, "v1r1/tensorrt.yaml", "--against=v1r1/tensorrt.plan")
    assert report["verdict"] == "pass"
    assert (report["speedup"], report["against_speedup"]) == pytest.approx((1.25, 1), rel=0.01)


def test_the_first_releases_route_file_is_built_and_timed(cli):
    report = checked(cli, "v1/route.yaml", "--tolerance=99%")
    assert report["verdict"] in ("pass", "inconclusive") and report["speedup"] and report["loss"]["y"] < 1e-4


def test_a_region_of_the_first_release_is_found_with_no_signature(cli):
    saved = yaml.safe_load(Path("v1r1/cnn-int8.yaml").read_text())
    del saved["revision"], saved["regions"]
    saved["route"] = saved["default_route"] = "-precision:conv:1=int8"
    Path("v1r1/first.yaml").write_text(yaml.safe_dump(saved))
    report = checked(cli, "v1r1/first.yaml")
    listed = cli("knobs", "precision:", "--model=v1r1/cnn.onnx", "--json").json["tuner_options"]
    [holder] = [knob["option"] for knob in listed if knob["help"].endswith(": conv1")]
    assert (report["verdict"], report["route"]) == ("pass", f"{holder}=int8")


def test_the_first_releases_regions_are_those_that_it_cut(tmp_path):
    models.chain(tmp_path / "chain.onnx", (16,) * 10)
    nodes = [node.name for node in onnx.load(tmp_path / "chain.onnx").graph.node if node.op_type == "MatMul"]
    regions = first_regions(tmp_path / "chain.onnx", on_cpu=True)
    assert [name.rpartition(":")[2] for name in regions] == ["0", "1", "2", "3_4", "5", "6", "7_8"]
    assert sum(map(len, regions.values())) == len(nodes) == 9
    assert first_regions(Path("v1r1/cnn.onnx"), on_cpu=False) == {
        f"-precision:conv:{n}": [f"conv{n}"] for n in range(3)
    }


def test_a_changed_default_is_written_into_older_files_only(monkeypatch):
    monkeypatch.setitem(revisions._SETTINGS_BEFORE, 2, {"seed": 7, "iterations": 99})
    for settings in read_cache(Path("v1r1/finished.jsonl")).settings, read_route(Path("v1r1/finished.yaml")).settings:
        assert (settings.seed, settings.iterations) == (7, 10)
    route = Path("v1r1/finished.yaml")
    route.write_text(route.read_text().replace("revision: 1", "revision: 2"))
    assert read_route(route).settings.seed == Settings().seed


@pytest.mark.parametrize(
    ("engine", "model"), [("finished", "dense"), ("dense-int8", "dense"), ("cnn-int8", "cnn"), ("cnn-blocked", "cnn")]
)
def test_an_engine_of_the_second_release_gives_its_models_outputs(engine, model):
    inputs = dict(np.load(f"v1r1/{model}-samples/1.npz"))
    expected = tuner.load_engine(f"v1r1/{model}.onnx")(inputs)["y"]
    if engine == "cnn-blocked" and "avx512f" not in Path("/proc/cpuinfo").read_text():
        with pytest.raises(tuner.TunerError, match="AVX-512"):
            tuner.load_engine(f"v1r1/{engine}.onnx")(inputs)
        return
    np.testing.assert_allclose(tuner.load_engine(f"v1r1/{engine}.onnx")(inputs)["y"], expected, atol=0.05)


def test_a_tensorrt_plan_gives_its_models_outputs(gpu):
    inputs = dict(np.load("v1r1/dense-samples/1.npz"))
    expected = tuner.load_engine("v1r1/finished.onnx")(inputs)["y"]
    np.testing.assert_allclose(tuner.load_engine("v1r1/tensorrt.plan")(inputs)["y"], expected, atol=1e-5)


def test_files_from_before_the_bound_judge_their_samples_alone():
    assert read_cache(Path("v1r1/finished.jsonl")).settings.accuracy_confidence == 0
    assert read_route(Path("v1r1/dense-int8.yaml")).settings.accuracy_confidence == 0
