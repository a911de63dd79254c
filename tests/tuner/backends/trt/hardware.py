"""Whether a real TensorRT can run here."""

import pytest

from tests.standins.trt_setup import unbind_polygraphy
from tuner.backends import BACKENDS
from tuner.core.errors import TunerError
from tuner.settings import Settings


def require_gpu(backend):
    unbind_polygraphy()
    try:
        BACKENDS[backend].open(Settings()).describe()
    except TunerError as error:
        pytest.skip(f"needs {backend} on a GPU: {str(error).partition('. ')[0]}")
