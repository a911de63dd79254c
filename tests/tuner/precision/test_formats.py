import onnx
import onnx.reference
import pytest
from onnx_ir import DataType

from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import ORT, TRT, listed
from tuner.core.errors import BuildError
from tuner.precision.formats import FORMATS
from tuner.precision.rewrites.cast import Cast


@pytest.fixture
def model(monkeypatch, tmp_path):
    monkeypatch.setitem(FORMATS, "brain", (Cast(DataType.BFLOAT16, opset=14),))
    return models.chain(tmp_path / "m.onnx", opset=11)


def test_one_declaration_adds_a_precision_type(model, convert):
    assert all("brain" in knob.formats for knob in listed(model, TRT).values())
    converted = onnx.load(convert(model, TRT, ("brain",)))
    assert {tensor.data_type for tensor in converted.graph.initializer} == {onnx.TensorProto.BFLOAT16}
    sample = models.samples(model)[0]
    exact, found = (onnx.reference.ReferenceEvaluator(each).run(None, sample)[0] for each in (str(model), converted))
    assert 1e-4 < abs(found - exact).max() < 0.05


def test_a_type_that_the_back_end_does_not_run_is_neither_offered_nor_ignored(model, convert):
    assert not any("brain" in knob.formats for knob in listed(model, ORT).values())
    with pytest.raises(BuildError, match="=brain"):
        convert(model, ORT, ("brain",))
