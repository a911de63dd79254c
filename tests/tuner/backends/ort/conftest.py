from itertools import count

import pytest

from tuner.backends.ort.backend import OnnxRuntimeBackend
from tuner.settings import Settings


@pytest.fixture
def backend():
    return OnnxRuntimeBackend(Settings())


@pytest.fixture
def new_folder(tmp_path):
    numbers = count()

    def make():
        folder = tmp_path / f"folder{next(numbers)}"
        folder.mkdir()
        return folder

    return make


@pytest.fixture
def build(backend, new_folder):
    return lambda model, route=None: backend.build(model, route or {}, [], new_folder())
