import onnx
import pytest

from tests.tuner.backends.ort import models
from tests.tuner.backends.ort.conftest import backend, build, new_folder  # noqa: F401
from tests.tuner.precision.traits import ORT
from tuner import precision


@pytest.fixture
def convert(new_folder):  # noqa: F811
    """Gives the regions their values in turn, and checks that the result is valid and has the same interface."""

    def converted(model, traits=ORT, values=("int8",), samples=None):
        prepared = new_folder()
        precision.prepare(model, traits, iter(models.samples(model) if samples is None else samples), prepared)
        route = {name: values[index % len(values)] for index, name in enumerate(precision.knobs(model, traits))}
        result = precision.rewrite(model, prepared, traits, route, new_folder())
        onnx.checker.check_model(result, full_check=True)
        before, after = (onnx.load(path, load_external_data=False).graph for path in (model, result))
        weights = {tensor.name for tensor in before.initializer}
        assert list(after.input) == [value for value in before.input if value.name not in weights]
        assert list(after.output) == list(before.output)
        return result

    return converted
