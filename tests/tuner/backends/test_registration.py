"""One declaration is all that a new back end needs."""

import pytest

from tests.standins.rig import on
from tuner.backends import BACKENDS, Registration
from tuner.backends.choice import backend_of, choose_backend
from tuner.backends.families import native_route
from tuner.core.errors import TunerError
from tuner.settings import Settings


def test_one_declaration_adds_a_back_end_to_every_command(rig, cli, monkeypatch):
    declared = Registration("tests.standins.scripted:ScriptedBackend", usage=lambda engine, route: f"npu.open({route})")
    monkeypatch.setitem(BACKENDS, "npu", declared)
    rig.script(on("-a", time=0.5))

    assert "-a=[off|on]" in cli("knobs", "--backend=npu").out
    swept = cli(*rig.sweep("--backend=npu", "--tuneBuildRoutes=-a=*", "--saveRoute=route.yaml"))
    assert swept.out.startswith("Faster: 2.000×") and "npu.open({'-a': 'on'})" in swept.out
    assert cli("report", rig.cache, "--json").json["backend"] == "npu"
    assert cli("check", "route.yaml", "--json").json["verdict"] == "pass"


def test_only_a_back_end_on_the_cpu_minds_its_load(rig, cli, monkeypatch):
    monkeypatch.setattr("tuner.measure.service.busy_share", lambda spells: 0.9)
    rig.script(on("-a", time=0.5))
    for on_cpu, verdict in ((False, "faster"), (True, "unconfirmed")):
        declared = Registration("tests.standins.scripted:ScriptedBackend", on_cpu=on_cpu, load_knobs=("-a",))
        monkeypatch.setitem(BACKENDS, "npu", declared)
        assert cli(*rig.sweep("--backend=npu", "--overwrite", "--json")).json["verdict"] == verdict


def test_a_back_ends_knobs_are_its_own(monkeypatch):
    monkeypatch.setitem(BACKENDS, "npu", Registration("", knob_prefixes=("-npu:",)))
    assert native_route({"-npu:tile": "4", "-copy_ppg": "off", "-ort:threads": "1"}) == "-copy_ppg=off"
    with pytest.raises(TunerError, match="Add --backend npu"):
        choose_backend(Settings(set_build_route="-npu:tile=4"))


@pytest.mark.parametrize(
    ("name", "start", "backend"),
    [
        ("a.bin", b"NPU1", "npu"),
        ("a.engine", b"NPU1", "npu"),
        ("a.bin", b"ftrt", "tensorrt"),
        ("a.plan", b"next", "tensorrt"),
        ("a.plan", b"vtrt", "tensorrt-rtx"),
        ("a.plan", b"\x08\x09", "onnxruntime"),
    ],
)
def test_an_engine_goes_to_the_back_end_that_knows_it(name, start, backend, tmp_path, monkeypatch):
    monkeypatch.setitem(BACKENDS, "npu", Registration("", is_engine=lambda path: path.read_bytes() == b"NPU1"))
    (tmp_path / name).write_bytes(start)
    assert backend_of(tmp_path / name) == backend


def test_an_unknown_engine_is_nobodys(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"NPU1")
    with pytest.raises(TunerError, match="not an engine of any back end"):
        backend_of(tmp_path / "a.bin")
