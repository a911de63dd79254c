import contextlib
import itertools

import pytest

from tests.standins.trt_setup import simulated, variables
from tests.tuner.backends.trt import models
from tests.tuner.backends.trt.commands import QUICK
from tests.tuner.backends.trt.hardware import require_gpu
from tuner.backends import BACKENDS
from tuner.settings.forms import read_settings


@pytest.fixture
def device():
    with simulated() as device:
        yield device


@pytest.fixture
def backend(device, tmp_path):
    """Opens a back end on the stand-in, from flags."""
    return lambda name="tensorrt", **flags: BACKENDS[name].open(read_settings(flags, tmp_path))


@pytest.fixture
def build(backend, tmp_path):
    """Builds a route, given as text, of the dense model or of a Case."""
    folders = (tmp_path / f"build{index}" for index in itertools.count())

    def build(route="", case=None, name="tensorrt", **flags):
        case = case or models.Case(models.dense(tmp_path / "model.onnx"), [])
        folder = next(folders)
        folder.mkdir()
        tokens = dict(token.split("=") for token in route.split())
        return backend(name, **flags).build(case.model, tokens, case.profiles, folder)

    return build


@pytest.fixture
def load(backend, build, device):
    """Builds and loads an engine. Afterwards nothing may be left on the device."""
    with contextlib.ExitStack() as engines:

        def load(route="", case=None, name="tensorrt", **flags):
            engine = backend(name, **flags).load(build(route, case, name, **flags).engine)
            return engines.enter_context(contextlib.closing(engine))

        yield load
    assert device.faulted or not device.leaks()


@pytest.fixture
def simulate(monkeypatch):
    """Puts this process and its workers on a simulated machine, for the rest of the test."""
    with contextlib.ExitStack() as stack:

        def simulate(**scenario):
            for name, value in variables(**scenario).items():
                monkeypatch.setenv(name, value)
            return stack.enter_context(simulated(**scenario))

        yield simulate


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request, simulate):
    """Call it first. It gives the simulated device, or None on real hardware, where the scenario means nothing."""

    def machine(backend="tensorrt", **scenario):
        return require_gpu(backend) if request.param == "gpu" else simulate(**scenario)

    return machine


@pytest.fixture
def tune(cli, tmp_path, monkeypatch):
    """The JSON summary of a quick `tuner run` in `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def tune(*flags, code=0):
        ran = cli("run", "--json", *QUICK, *flags)
        assert ran.code == code, ran.err
        return ran.json

    return tune


@pytest.fixture
def real_compiler():
    pytest.importorskip("tensorrt_rtx", reason="the `rtx` extra is not installed")
