"""Weights use all eight bits where the CPU sums them exactly, and the files are still right on one that does not."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic

from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import ORT, as_run, error, listed, parsed
from tests.tuner.precision.test_enclosed import with_runtime_operators
from tuner.backends.ort import saturation
from tuner.backends.ort.options import OPTIMISED
from tuner.backends.ort.session import open_session
from tuner.backends.reference import reference_runner

WIDE = replace(ORT, has_wide_sums=lambda: True)


def largest_weight(model):
    tensors = [tensor for tensor in onnx.load(model).graph.initializer if tensor.data_type == onnx.TensorProto.INT8]
    return max(np.abs(numpy_helper.to_array(tensor).astype(int)).max() for tensor in tensors)


def plain_session(model):
    return lambda sample: {"y": open_session(model, OPTIMISED).run(["y"], sample)[0]}


def test_convolutions_take_the_eighth_bit_only_where_it_is_exact(convert, tmp_path):
    model = models.residual(tmp_path / "m.onnx")
    narrow, wide = convert(model), convert(model, WIDE)
    assert not saturation.nodes_at_risk(narrow)
    assert len(saturation.nodes_at_risk(wide)) >= 13 and largest_weight(wide) == 127


def test_a_product_loses_less_with_it(convert, tmp_path):
    model = models.chain(tmp_path / "m.onnx", (256, 256))
    assert error(model, convert(model, WIDE)) < 0.95 * error(model, convert(model))


@pytest.mark.parametrize("make", [models.residual, models.chain])
def test_the_engine_and_the_saved_model_are_exact_in_a_plain_session_on_this_cpu(make, convert, build, tmp_path):
    model = make(tmp_path / "m.onnx")
    converted = convert(model, WIDE)
    sample = {name: np.abs(value) + 1 for name, value in models.samples(model)[0].items()}
    exact = reference_runner(converted)(sample)["y"]
    engine = build(converted).engine
    WIDE.guard_model(converted)
    assert not saturation.nodes_at_risk(converted) and list(converted.parent.iterdir()) == [converted]
    for path in (engine, converted):
        found = plain_session(path)(sample)["y"]
        assert np.linalg.norm(found - exact) < 0.01 * np.linalg.norm(exact)
    kernels, usual = as_run(engine), as_run(build(convert(model)).engine)
    for kind in ("QLinearConv", "DynamicQuantizeMatMul", "If"):
        assert kernels[kind] == usual[kind]


def test_a_guarded_model_that_is_tuned_again_has_its_new_weights_guarded(convert, tmp_path):
    once = convert(models.chain(tmp_path / "m.onnx"), WIDE, ("int8", "keep"))
    WIDE.guard_model(once)
    assert listed(once)
    twice = convert(once, WIDE)
    assert saturation.nodes_at_risk(twice)
    WIDE.guard_model(twice)
    onnx.checker.check_model(twice)
    assert not saturation.nodes_at_risk(twice)
    assert error(tmp_path / "m.onnx", twice, plain_session(twice)) < 0.05


def lstm(folder):
    text = """g (float[3,1,64] x) => (float[1,1,16] y) { "", y = LSTM<hidden_size=16>(x, w, r) }"""
    random = np.random.default_rng(0)
    return parsed(folder, text, w=random.uniform(0, 0.02, (1, 64, 64)), r=random.uniform(0, 0.02, (1, 64, 16)))


def fused_attention(folder):
    text = "g (float[1,4,64] x) => (float[1,4,64] y) { y = com.microsoft.Attention<num_heads=4>(x, w, b) }"
    weight = np.random.default_rng(0).uniform(0, 0.02, (64, 192))
    return with_runtime_operators(parsed(folder, text, w=weight, b=np.zeros(192)))


@pytest.mark.parametrize("make", [lstm, fused_attention])
@pytest.mark.parametrize("traits", [ORT, WIDE], ids=["narrow", "wide"])
def test_a_larger_kernel_is_exact_and_has_the_slower_form_only_with_the_eighth_bit(
    make, traits, convert, build, tmp_path
):
    model = make(tmp_path)
    converted = convert(model, traits)
    engine = build(converted).engine
    assert largest_weight(converted) > 64
    assert ("If" in models.operators(engine)) == traits.has_wide_sums()
    loudest = {"x": np.ones_like(models.samples(model)[0]["x"])}
    expected = reference_runner(model)(loudest)["y"]
    np.testing.assert_allclose(plain_session(engine)(loudest)["y"], expected, rtol=0.02)


@pytest.mark.parametrize("level", ["all", "none"])
def test_a_stock_lstm_that_leaves_out_a_result_is_guarded(level, backend, build, tmp_path):
    model, stock = lstm(tmp_path), tmp_path / "stock.onnx"
    quantize_dynamic(model, stock)
    engine = backend.load(build(stock, {"-ort:level": level}).engine)
    loudest = {"x": np.ones((3, 1, 64), np.float32)}
    np.testing.assert_allclose(engine.run(loudest)["y"], reference_runner(model)(loudest)["y"], rtol=0.02)
