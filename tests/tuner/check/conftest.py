import shutil

import pytest

from tests.standins.rig import on

FAST_A = on("-a", time=0.5)


@pytest.fixture(autouse=True)
def _quiet_machine(monkeypatch):
    """Real load does not touch scripted timings."""
    monkeypatch.setattr("tuner.measure.service.busy_share", lambda spells: None)


@pytest.fixture(scope="session")
def _saved():
    return {}


@pytest.fixture
def route(rig, cli, _saved, _quiet_machine):
    """A route file for `-a=on`, twice as fast as the default, and its engine best.onnx. One sweep serves all tests."""
    rig.script(FAST_A)
    if not _saved:
        ran = cli(*rig.sweep("--tuneBuildRoutes=-a=* -b=*", "--saveRoute=route.yaml", "--saveEngine=best.onnx"))
        assert ran.code == 0, ran.err
        _saved.update({name: (rig.folder / name).read_bytes() for name in ("route.yaml", "best.onnx")})
        shutil.rmtree(rig.engines)
        rig.cache.unlink()
        (rig.folder / "builds.log").unlink()
    for name, content in _saved.items():
        (rig.folder / name).write_bytes(content)
    return rig.folder / "route.yaml"


def found(ran):
    """The exit code, the verdict and the reasons' codes of a check run with --json."""
    return ran.code, ran.json["verdict"], [reason["code"] for reason in ran.json["reasons"]]


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
