"""Where the search of TensorRT's knobs looks first."""

from routes import Knobs
from tests.tuner.backends.trt import models, networks
from tuner.backends.trt.knobs import bundled_knobs, list_knobs
from tuner.settings.table import Settings

SPLITS_A_SOFTMAX = "-kgen:fuse_reduction=off"


def listed(model, native=None):
    return list_knobs(Settings(), bundled_knobs() if native is None else native, (), [model])


def test_hints_follow_the_operators_of_the_model(tmp_path):
    encoder = listed(networks.encoder(tmp_path / "encoder.onnx")).odds
    convolution = listed(models.single(tmp_path / "m.onnx", "Conv")).odds
    assert encoder[SPLITS_A_SOFTMAX] > 1
    assert any("mha" in setting for setting in encoder)
    assert convolution and not any("mha" in setting for setting in convolution)
    assert not listed(models.single(tmp_path / "m.onnx", "Relu")).odds


def test_a_classifiers_last_gemm_does_not_bring_a_transformers_hints(tmp_path):
    classifier = listed(networks.residual_cnn(tmp_path / "cnn.onnx", blocks=1)).odds
    assert classifier == listed(models.single(tmp_path / "a.onnx", "Conv")).odds
    assert SPLITS_A_SOFTMAX in listed(models.single(tmp_path / "b.onnx", "Gemm")).odds


def test_a_hint_removes_no_knob(tmp_path):
    hinted = listed(models.single(tmp_path / "a.onnx", "MatMul"))
    assert hinted.odds and hinted.searched == listed(models.single(tmp_path / "b.onnx", "Relu")).searched


def test_only_knobs_of_the_installed_release_are_hinted(tmp_path):
    name = SPLITS_A_SOFTMAX.partition("=")[0]
    model = networks.encoder(tmp_path / "m.onnx")
    assert list(listed(model, Knobs([bundled_knobs()[name]])).odds) == [SPLITS_A_SOFTMAX]
    assert not listed(model, Knobs()).odds
