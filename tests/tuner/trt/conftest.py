import itertools

import pytest

from tests.standins.trt_setup import simulated
from tests.tuner.trt import models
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
