"""Smoothing for TensorRT's Q/DQ, the sizes that attention is judged by, and hints for what the CPU cannot run."""

import numpy as np
import onnx
import pytest

from tests.tuner.backends.trt import networks
from tests.tuner.precision.steps import evaluated, parsed
from tuner.backends.reference import reference_runner
from tuner.core.tensors import Bounds
from tuner.precision.attention import stretch
from tuner.precision.region import ATTENTION, KEEP

WIDTH = 64
GAINS = np.where(np.arange(WIDTH) % 29, 1.0, 40.0)
# Each makes `a`, with a few large channels. The number is how many multiplications smoothing must add.
BEFORE = {
    "layer norm": ("a = LayerNormalization(x, gains, bias)", 0),
    "spelled-out norm": ("n = Mul(x, gains)  a = Add(bias, n)", 0),
    "product and relu": ("p = MatMul(x, large)  b = Add(p, bias)  a = Relu(b)", 0),
    "gemm": ("a = Gemm<transB = 1>(x, turned, bias)", 0),
    "gated product": ("p = MatMul(x, large)  s = Sigmoid(x)  a = Mul(p, s)", 0),
    "read by a residual too": ("a = LayerNormalization(x, gains, bias)  z = Neg(a)", 1),
    "not linear": ("p = MatMul(x, large)  a = Abs(p)", 1),
}


def loss(model, run, sample):
    expected, found = reference_runner(model)(sample), run(sample)
    return max(np.linalg.norm(found[name] - value) / np.linalg.norm(value) for name, value in expected.items())


def with_outliers(folder, before):
    random = np.random.default_rng(2)
    large = random.normal(size=(WIDTH, WIDTH)) / 8 * GAINS
    small = random.normal(size=(WIDTH, WIDTH)) / 8 / GAINS[:, None]
    outputs = ", ".join(f"float[32,{WIDTH}] {name}" for name in "yz" if name == "y" or "z =" in before)
    text = f"g (float[32,{WIDTH}] x) => ({outputs}) {{ {before}  [last] y = MatMul(a, small) }}"
    return parsed(folder, text, gains=GAINS, bias=(WIDTH,), large=large, turned=large.T, small=small)


def added_multiplications(model):
    return sum(node.op_type == "Mul" and "/tuner" in node.name for node in onnx.load(model).graph.node)


@pytest.mark.parametrize("case", BEFORE)
def test_outlying_channels_are_smoothed_in_the_layer_before_where_that_can_be(case, tmp_path):
    before, multiplications = BEFORE[case]
    model = with_outliers(tmp_path, before)
    unseen, *samples = networks.samples(model, count=9)
    converted = networks.converted(model, ["int8"], samples)
    # Unsmoothed, these lose about 0.3.
    assert loss(model, evaluated(converted), unseen) < 0.05
    assert added_multiplications(converted) == multiplications


@pytest.mark.parametrize("value", [KEEP, "fp16", "w8"])
def test_a_product_in_another_format_is_not_folded_into(value, tmp_path):
    model = with_outliers(tmp_path, BEFORE["product and relu"][0])
    unseen, *samples = networks.samples(model, count=9)
    converter = networks.Converter(model, [value, "int8"], samples)
    converted = converter.write(converter.in_turn([value]) | {converter.region_of("last"): "int8"})
    assert loss(model, evaluated(converted), unseen) < 0.05
    assert added_multiplications(converted) == 1


def test_even_channels_are_left_alone(tmp_path):
    model = parsed(tmp_path, "g (float[32,64] x) => (float[32,64] y) { y = MatMul(x, w) }", w=(64, 64))
    assert not added_multiplications(networks.converted(model, ["int8"], networks.samples(model)))


@pytest.mark.parametrize(
    ("seen", "least", "most", "expected"),
    [
        ((1, 128), (1, 8), (64, 512), (1 / 16, 4)),
        ((1, 3, 224, 224), (1, 3, 224, 224), (8, 3, 448, 448), (1, 4)),
        ((100, 1, 80), (50, 1, 80), (800, 1, 80), (0.5, 8)),
        ((1, 0), (1, 0), (1, 512), None),
    ],
)
def test_a_length_grows_with_every_axis_but_the_batch(seen, least, most, expected):
    assert stretch({"x": seen}, [{"x": Bounds(least, seen, most)}], batch=1) == expected


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    model = networks.encoder(tmp_path_factory.mktemp("encoder") / "m.onnx", length=32)
    return networks.Converter(model, ["fp16", "bf16", "int8", "fp8", "fp4", "w8", "w4"], networks.samples(model))


@pytest.mark.parametrize("value", ["fp16", "bf16", "int8", "fp8", "fp4", "w8", "w4"])
def test_a_hint_loses_what_computing_in_the_format_does(value, encoder):
    route = encoder.in_turn([value])
    sample = networks.samples(encoder.model)[0]
    hinted = loss(encoder.model, reference_runner(encoder.write_for_hint(route)), sample)
    # ONNX's evaluator also sums in the short type, which a GPU does not.
    assert hinted == pytest.approx(loss(encoder.model, evaluated(encoder.write(route)), sample), rel=0.3)


def test_a_product_that_is_only_cast_is_credited_with_what_fp16_saves(tmp_path):
    model = parsed(tmp_path, "g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=(64, 64))
    (region,) = networks.Converter(model, ["fp16", "int8"], networks.samples(model)).calibrated.regions
    assert region.times["int8"] == region.times["fp16"] != region.times[KEEP]


def test_attentions_result_is_smoothed_in_the_value(tmp_path):
    model = networks.encoder(tmp_path / "m.onnx", length=32, outlier=40)
    unseen, *samples = networks.samples(model, count=9)
    converter = networks.Converter(model, ["int8"], samples)
    route = {converter.region_of(f"/layer.0/{role}/MatMul"): "int8" for role in ("value", "output")}
    converted = converter.write(route)
    assert loss(model, reference_runner(converted), unseen) < 0.005
    # The one that is left is before the value's own product.
    assert added_multiplications(converted) == 1


def test_attention_that_fp16_cannot_hold_is_smoothed_as_if_it_were_not_to_be_quantised(tmp_path):
    model = onnx.load(networks.encoder(tmp_path / "m.onnx", length=32, outlier=40))
    scaling = next(node for node in model.graph.node if node.op_type == "Div")
    (divisor,) = [tensor for tensor in model.graph.initializer if tensor.name == scaling.input[1]]
    divisor.raw_data = np.float32(1e-3).tobytes()
    onnx.save(model, path := tmp_path / "m.onnx")
    converter = networks.Converter(path, ["int8"], networks.samples(path, count=1))
    route = converter.in_turn(["int8"])
    left, asked = (onnx.load(converter.write(route | {ATTENTION.name: value})).graph for value in ATTENTION.values)
    is_same = left == asked
    assert is_same


def test_a_narrow_weight_beside_a_product_in_another_format_gives_the_same_result(encoder):
    route = encoder.in_turn(["fp16"]) | {encoder.region_of("/layer.0/query/MatMul"): "w8"}
    assert loss(encoder.model, evaluated(encoder.write(route)), networks.samples(encoder.model)[0]) < 0.005
