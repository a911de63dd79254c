import numpy as np
import onnx
import pytest

from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import parsed
from tuner.backends.reference import reference_runner

WIDTH = 64


def rows(count, outlier=1, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, WIDTH)).astype(np.float32)
    x[:, 5] *= outlier
    return {"x": x}


def error(model, converted, sample):
    exact, rounded = (reference_runner(path)(sample)["y"] for path in (model, converted))
    return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)


@pytest.fixture(params=[13, 21], ids="opset {}".format)
def model(request, tmp_path):
    """Two products of one input. As in a transformer, the weights of the outlying channel are small."""
    net = models.Net()
    weights = net.random.normal(size=(2, WIDTH, 32))
    weights[:, 5] /= 50
    first = net.node("MatMul", "x", net.constant(weights[0]))
    net.node("Add", first, net.node("Gemm", "x", net.constant(weights[1].T), transB=1, alpha=2.0), output="y")
    return net.save(tmp_path / "m.onnx", {"x": ["n", WIDTH]}, {"y": ["n", 32]}, opset=request.param, ir_version=10)


@pytest.mark.parametrize("values", [("int8",), ("int8", "keep"), ("keep", "int8")])
def test_an_outlying_channel_no_longer_costs_the_others_their_steps(values, model, convert):
    plain, smoothed = (convert(model, values=values, samples=samples) for samples in ([], [rows(64, outlier=50)]))
    unseen = rows(64, outlier=50, seed=1)
    assert error(model, smoothed, unseen) < error(model, plain, unseen) / 4
    assert models.operators(smoothed).count("Mul") == models.operators(plain).count("Mul") + 1


def offset_rows(count, seed=0):
    """As before a decoder's head: many channels sit far from zero, each at its own level."""
    return {"x": rows(count, seed=seed)["x"] + np.float32(np.random.default_rng(9).normal(0, 30, WIDTH))}


@pytest.mark.parametrize("value", ["int8", "int8_token", "w8", "w4"])
def test_channels_far_from_zero_are_rounded_about_their_centre(value, model, convert):
    plain, centred = (convert(model, values=(value,), samples=samples) for samples in ([], [offset_rows(64)]))
    assert error(model, centred, offset_rows(64, seed=1)) < error(model, plain, offset_rows(64, seed=1)) / 10


def test_a_few_rows_do_not_show_a_centre(model, convert):
    assert "Sub" not in models.operators(convert(model, samples=[offset_rows(4)]))


def test_even_channels_are_left_as_they_are(model, convert):
    assert convert(model, samples=[rows(64)]).read_bytes() == convert(model, samples=[]).read_bytes()


def test_inputs_beyond_the_samples_are_not_clipped(model, convert):
    smoothed = convert(model, samples=[rows(64, outlier=50)])
    assert error(model, smoothed, {"x": 1000 * rows(64, seed=1)["x"]}) < 0.03


@pytest.mark.parametrize(
    "odd", [rows(0), rows(2, outlier=np.inf), rows(2, outlier=np.nan)], ids=["empty", "inf", "nan"]
)
def test_a_sample_with_nothing_to_measure_is_passed_over(odd, model, convert):
    smoothed = convert(model, samples=[odd, rows(64, outlier=50)])
    assert error(model, smoothed, rows(64, outlier=50, seed=1)) < 0.03


WIDE = 256
LOUD = [3, 77, 200]


def wide_rows(seed, loudness=1000):
    x = np.random.default_rng(seed).normal(size=(64, WIDE)).astype(np.float32)
    x[:, LOUD] *= loudness
    return {"x": x}


@pytest.fixture
def wide(tmp_path):
    """The loud channels' weights are as large as the others, so scaling them down only moves the error."""
    return parsed(tmp_path, f"g (float[n,{WIDE}] x) => (float[n,{WIDE}] y) {{ y = MatMul(x, w) }}", w=(WIDE, WIDE))


@pytest.mark.parametrize("value", ["int8", "int8_token", "w8", "w4"])
def test_the_loudest_channels_are_multiplied_in_float(value, wide, convert):
    plain, split = (convert(wide, values=(value,), samples=samples) for samples in ([], [wide_rows(0)]))
    assert error(wide, split, wide_rows(1)) < error(wide, plain, wide_rows(1)) / 50
    assert models.operators(split).count("MatMul") == 1


@pytest.mark.parametrize("value", ["int8_fast", "w8_fast", "w4_fast"])
def test_a_fast_format_pays_for_no_step_that_gains_little(value, wide, convert):
    plain, calibrated = (convert(wide, values=(value,), samples=samples) for samples in ([], [wide_rows(0, 4)]))
    assert calibrated.read_bytes() == plain.read_bytes()


def test_a_fast_format_evens_out_a_ruinous_outlier(wide, convert):
    plain, calibrated = (convert(wide, values=("int8_fast",), samples=samples) for samples in ([], [wide_rows(0)]))
    assert error(wide, calibrated, wide_rows(1)) < 0.6 * error(wide, plain, wide_rows(1))


@pytest.mark.parametrize(("inputs", "value", "block"), [(256, "w8", 32), (256, "w8_fast", 128), (192, "w4_fast", 64)])
def test_a_fast_format_takes_the_block_with_fewest_bytes(inputs, value, block, tmp_path, convert):
    model = parsed(tmp_path, f"g (float[1,{inputs}] x) => (float[1,8] y) {{ y = MatMul(x, w) }}", w=(inputs, 8))
    [node] = onnx.load(convert(model, values=(value,), samples=[])).graph.node
    assert onnx.helper.get_node_attr_value(node, "block_size") == block


BIASED = {
    "an Add": ("m = MatMul(x, w)  y = Add(b, m)", 1),
    "a Gemm": ("y = Gemm(x, w, b)", 1),
    "a Gemm that scales it": ("y = Gemm<beta=0.5>(x, w, b)", 2),
    "a bias with another reader": ("m = MatMul(x, w)  s = Add(m, b)  y = Mul(s, b)", 1),
    "a product with another reader": ("m = MatMul(x, w)  s = Add(m, b)  y = Sub(m, s)", 2),
}


@pytest.mark.parametrize("value", ["int8_token", "w8"])
@pytest.mark.parametrize(("body", "additions"), BIASED.values(), ids=BIASED)
def test_the_centres_product_is_added_with_the_bias(body, additions, value, tmp_path, convert):
    model = parsed(tmp_path, f"g (float[n,{WIDTH}] x) => (float[n,32] y) {{ {body} }}", w=(WIDTH, 32), b=(32,))
    converted = convert(model, values=(value,), samples=[offset_rows(64)])
    assert models.operators(converted).count("Add") == additions
    assert error(model, converted, offset_rows(64, seed=1)) < 1e-3


@pytest.mark.parametrize("value", ["int8", "w8"])
def test_layers_that_share_a_matrix_store_it_once(value, tmp_path, convert):
    text = f"""g (float[n,{WIDE}] x) => (float[n,{WIDE}] y) {{
        a = MatMul(x, w)  b = Mul(a, loud)  v = Identity(w)  c = MatMul(b, v)  t = Transpose(w)  y = MatMul(c, t) }}"""
    model = parsed(tmp_path, text, w=(WIDE, WIDE), loud=np.where(np.arange(WIDE) < 3, 1000, 1))
    converted = convert(model, values=(value,), samples=[wide_rows(0)])
    large = [tensor for tensor in onnx.load(converted).graph.initializer if np.prod(tensor.dims) == WIDE * WIDE]
    assert len(large) == 2, "One for each way round."
    assert error(model, converted, wide_rows(1)) < 0.05


def test_a_branch_that_no_sample_takes_is_evened_out_as_its_twin_is(tmp_path, convert):
    text = f"""g (float[n,{WIDE}] x, bool first) => (float[n,{WIDE}] y) {{
        y = If(first) <
            then_branch = a () => (float[n,{WIDE}] ay) {{ p = Neg(x)  ay = MatMul(p, w) }},
            else_branch = b () => (float[n,{WIDE}] by) {{ by = MatMul(x, w) }}> }}"""
    model = parsed(tmp_path, text, w=(WIDE, WIDE))
    converted = convert(model, samples=[wide_rows(0) | {"first": np.array(False)}])
    assert error(model, converted, wide_rows(1) | {"first": np.array(True)}) < 1e-3
