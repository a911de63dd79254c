from itertools import cycle

import onnx
import pytest

from tests.tuner.backends.ort import models
from tests.tuner.backends.ort.conftest import backend, build, new_folder  # noqa: F401
from tests.tuner.precision.steps import ORT, listed, prepare
from tuner.precision.conversion import write_model
from tuner.precision.region import CALIBRATION


@pytest.fixture
def convert(new_folder):  # noqa: F811
    """Gives the regions their values in turn, and checks that the result is valid and has the same interface."""

    def converted(model, traits=ORT, values=("int8",), samples=None, calibration="minmax"):
        folder = new_folder()
        prepared = prepare(model, traits, models.samples(model) if samples is None else samples, folder, values)
        converted.notes = " ".join(prepared.notes)
        route = dict(zip(listed(model, traits), cycle(values))) | {CALIBRATION.name: calibration}
        result = write_model(model, folder, traits, route, new_folder())
        onnx.checker.check_model(result, full_check=True)
        before, after = (onnx.load(path, load_external_data=False).graph for path in (model, result))
        weights = {tensor.name for tensor in before.initializer}
        assert list(after.input) == [value for value in before.input if value.name not in weights]
        assert list(after.output) == list(before.output)
        return result

    return converted
