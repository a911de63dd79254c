import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session", autouse=True)
def _own_device_locks(tmp_path_factory):
    """Or parallel test processes would take turns with each other, and with real sweeps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNER_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test data is not in ../shared/data")
    return folder


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session")
def _warm_host(_own_device_locks):
    from tests.standins.warm_host import Launcher, WarmLauncher

    host = WarmLauncher({"PYTHONPATH": str(ROOT)})
    yield host
    Launcher.close(host)


@pytest.fixture
def warm_workers(_warm_host, monkeypatch):
    """Sweeps in this process share one preloaded helper."""
    monkeypatch.setattr("tuner.execution.local.Launcher", lambda: _warm_host)


@pytest.fixture
def cli(capfd, warm_workers):
    """Runs the `tuner` command in this process. Its workers are real."""
    from tuner.cli.main import execute

    def run(*words):
        capfd.readouterr()
        code = execute([str(word) for word in words])
        return Ran(code, *capfd.readouterr())

    return run


@pytest.fixture
def rig(tmp_path, monkeypatch, warm_workers):
    """The current folder holds a model, and the scripted back end stands in for ONNX Runtime."""
    from tests.standins.rig import Rig
    from tests.standins.scripted import REGISTRATION
    from tuner.backends import BACKENDS

    rig = Rig(tmp_path / "rig")
    monkeypatch.setitem(BACKENDS, "onnxruntime", REGISTRATION)
    monkeypatch.setattr("tuner.backends.choice.is_tensorrt_installed", lambda: False)
    monkeypatch.chdir(rig.folder)
    for name, value in rig.environment.items():
        monkeypatch.setenv(name, value)
    return rig
