"""One declaration is all that a new back end needs."""

from tests.standins.rig import on
from tuner.backends import BACKENDS, Registration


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
