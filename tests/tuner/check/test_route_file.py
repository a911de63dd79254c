"""Route files: what they hold, where they work, and how people save them."""

import shutil

import numpy as np
import pytest
import yaml

from tests.conftest import ROOT
from tests.standins.rig import QUICK
from tests.tuner.check.conftest import FAST_A, edit, found
from tuner.core.errors import TunerError
from tuner.store.route_file import read_route, write_route

V1 = ROOT / "tests/fixtures/v1"


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(V1, tmp_path / "v1") / "route.yaml"


def test_it_holds_the_route_the_settings_the_figures_and_the_fingerprint(route):
    saved = yaml.safe_load(route.read_text())
    assert (saved["format_version"], saved["route"], saved["default_route"]) == (1, "-a=on", "")
    assert (saved["settings"]["model"], saved["settings"]["backend"]) == ("model.onnx", "onnxruntime")
    assert (saved["measured"]["verdict"], saved["measured"]["speedup"]) == ("faster", 2)
    assert saved["fingerprint"]["model"].startswith("sha256:")
    assert not {"saveEngine", "saveRoute", "tuningCacheFile"} & saved["settings"].keys()


def test_it_works_from_another_checkout(rig, cli, tmp_path, monkeypatch):
    first = tmp_path / "first"
    (first / "data").mkdir(parents=True)
    shutil.copy(rig.model, first)
    np.savez(first / "data/in.npz", x=np.float32([[1, 2, 3, 4]]))
    np.savez(first / "data/out.npz", y=np.float32([[2, 4, 6, 8]]))
    (first / "own_loss.py").write_text("def loss(outputs, references):\n    return 0.25\n")
    rig.script(FAST_A)
    monkeypatch.chdir(first)
    flags = ["--model=model.onnx", "--loadInputs=data/in.npz", "--loadRefOutputs=data/out.npz", "--saveRoute=ci/r.yaml"]
    flags += ["--accuracyFunction=own_loss:loss", "--accuracyThreshold=1", "--tuneBuildRoutes=-a=*"]
    ran = cli("run", *flags, *QUICK)
    assert ran.code == 0, ran.err
    monkeypatch.chdir(tmp_path)
    moved = first.rename(tmp_path / "second") / "ci/r.yaml"
    assert str(tmp_path) not in moved.read_text()
    ran = cli("check", moved, "--json")
    assert (found(ran), ran.json["files"][0]["changed"]) == ((0, "pass", []), [])
    assert ran.json["files"][0]["loss"] == {"(accuracyFunction)": 0.25}


def test_a_sweep_in_which_nothing_passes_leaves_the_file(rig, cli, route):
    before = route.read_bytes()
    rig.script({"error": 1})
    assert cli(*rig.sweep("--tuneBuildRoutes=-a=*", "--accuracyThreshold=0", "--saveRoute=route.yaml")).code == 1
    assert route.read_bytes() == before


def test_the_version_1_file_opens(released):
    recorded = read_route(released)
    assert recorded.route.changes == {"-ort:threads": "1"}
    assert (recorded.measured.speedup, recorded.measured.error) == (1.6799, 0.11091)
    assert recorded.gate.describe() == "relL2 ≤ 0.0001"
    assert recorded.settings.model == released.with_name("model.onnx")


def test_a_file_is_written_back_the_same(route):
    before = route.read_text()
    write_route(read_route(route), route)
    assert route.read_text() == before


def test_a_file_with_no_verdict_is_inconclusive_and_a_retune_replaces_it(cli, route):
    saved = yaml.safe_load(route.read_text())
    route.write_text(yaml.safe_dump(saved | {"route": "", "measured": {"verdict": "unconfirmed"}}))
    ran = cli("check", route, "--strict", "--json", "--saveEngine=checked.onnx")
    assert found(ran) == (1, "inconclusive", ["route-unconfirmed"])
    assert not route.with_name("checked.onnx").exists()
    assert cli("check", route, "--retune", "--update").code == 0
    assert read_route(route).route == {"-a": "on"}
    assert found(cli("check", route, "--strict", "--json")) == (0, "pass", [])


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: ("---\n" + text.replace("\n", "  # checked\n\n")).encode(),
        lambda text: yaml.safe_dump(yaml.safe_load(text), default_flow_style=True, width=30).encode(),
        lambda text: text.replace("measured:", "Measured:").replace("format_version", "Format_Version").encode(),
        lambda text: text.replace("verdict: faster", "Verdict: Faster").replace("speedup", "SPEEDUP").encode(),
    ],
    ids=["notepad", "powershell", "comments", "reformatted", "capital keys", "capitals within"],
)
def test_it_reads_the_same_however_it_was_saved(released, save):
    clean = read_route(released)
    released.write_bytes(save(released.read_text()))
    assert read_route(released) == clean


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("format_version: 1", "format_version: 2", "Upgrade the tuner"),
        ("format_version: 1", "", "Write one with --saveRoute"),
        ("\nroute:", "\nrout:", "route"),
        ("\nroute:", "\nroute: -a=1\nroute:", "appears twice"),
        ("\nroute: ", "\nroute: fast ", "-name=value"),
        ("\nroute:", "\ntolerance: 10%\nroute:", "tolerance"),
        ("  error:", "  eror:", "Did you mean error"),
        ("  model:", "\tmodel:", "tab"),
        ("  model:", "  modle:", "Did you mean model"),
        ("  model: model.onnx\n", "", "no model or workload"),
        ("  model:", "  saveEngine: x.onnx\n  model:", "no use for saveEngine"),
        ("  speedup: ", "  speedup: -", "speedup"),
        ("  speedup: ", "  # speedup: ", "must have a speedup"),
        ("measured:", "<<<<<<< HEAD\nmeasured:", "line"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(released, old, new, words):
    edit(released, old, new)
    with pytest.raises(TunerError, match=words):
        read_route(released)


def test_a_file_cut_at_any_line_is_refused_or_loses_only_fingerprint(released):
    whole, lines = read_route(released), released.read_text().splitlines(keepends=True)
    for count in range(len(lines)):
        released.write_text("".join(lines[:count]))
        try:
            cut = read_route(released)
        except TunerError:
            continue
        assert (cut.route, cut.settings, cut.measured) == (whole.route, whole.settings, whole.measured)


def test_a_tuning_cache_given_as_a_route_file_is_named_with_the_way_to_get_one():
    with pytest.raises(TunerError, match=r"is a tuning cache.*--saveRoute"):
        read_route(V1 / "sweep.jsonl")
