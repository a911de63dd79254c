import numpy as np
import onnx
import pytest

from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import ORT, TRT, error, parsed, prepare
from tuner.backends.reference import reference_runner
from tuner.graph.onnx_files import model_nodes
from tuner.precision.histogram import Histogram

BOTH_BACK_ENDS = pytest.mark.parametrize("traits", [ORT, TRT], ids=["onnxruntime", "tensorrt"])
SHAPE = (1, 16, 8, 8)


def test_thresholds_leave_out_a_few_outliers_and_keep_the_bulk():
    values, histogram = np.random.default_rng(0).normal(size=1_000_000), Histogram()
    values[:10] = 40
    for part in np.split(values, 4):
        histogram.add(part)
    found = histogram.thresholds(40)
    assert found["percentile"] == pytest.approx(np.percentile(np.abs(values), 99.99), rel=0.03)
    assert 3.5 < found["entropy"] < 8


@BOTH_BACK_ENDS
@pytest.mark.parametrize("method", ["percentile", "entropy"])
def test_clipping_an_outlier_gives_the_other_values_more_steps(method, traits, convert, tmp_path):
    model = parsed(
        tmp_path, "g (float[1,16,64,64] x) => (float[1,16,64,64] y) { y = Conv(x, w) }", w=np.eye(16)[..., None, None]
    )
    samples = models.samples(model)
    samples[-1]["x"].flat[:4] = 40
    clipped, whole = (
        error(model, convert(model, traits, samples=samples, calibration=each)) for each in (method, "minmax")
    )
    assert clipped < whole / 3


@BOTH_BACK_ENDS
def test_what_depends_only_on_an_input_that_is_zero_in_every_sample_stays_in_float(traits, convert, tmp_path):
    text = """g (float[1,16,8,8] x, float[1,16,8,8] state) => (float[1,16,8,8] y) {
        a = Conv(x, w)  b = Conv(state, w, bias)  c = Conv(b, w)  d = Mul(a, c)  y = Conv(d, w) }"""
    model = parsed(tmp_path, text, w=(16, 16, 1, 1), bias=np.ones(16))
    samples = [sample | {"state": np.zeros(SHAPE, np.float32)} for sample in models.samples(model)]
    converted = convert(model, traits, samples=samples)
    assert "'state' is all zero in calibration: Conv_1, Conv_2." in convert.notes
    later = samples[0] | {"state": samples[1]["x"] / 4}
    exact, found = (reference_runner(path)(later)["y"] for path in (model, converted))
    assert np.linalg.norm(found - exact) < 0.1 * np.linalg.norm(exact)


NESTED = """g (float[1,16,8,8] x) => (float[1,16,8,8] y, float[n,1,16,8,8] all) <int64 turns = {3}, bool go = {1}> {
    y, all = Loop(turns, go, x) <body = b (int64 i, bool c, float[1,16,8,8] s)
        => (bool d, float[1,16,8,8] t, float[1,16,8,8] u) {
        d = Identity(c)  u = Identity(s)
        t = If(c) <then_branch = taken () => (float[1,16,8,8] r) { r = Conv(s, w) },
                   else_branch = other () => (float[1,16,8,8] r) { a = Relu(s)  r = Conv(a, v) }>
    }> }"""


@BOTH_BACK_ENDS
def test_tensors_in_loops_and_branches_are_calibrated_on_every_pass(traits, convert, new_folder, tmp_path):
    model = parsed(tmp_path, NESTED, w=2 * np.eye(16)[..., None, None], v=(16, 16, 1, 1))
    samples = models.samples(model)
    measured = prepare(model, traits, samples, new_folder()).plan.measured
    assert measured["s"].high == 4 * max(sample["x"].max() for sample in samples)
    converted = convert(model, traits)
    assert 1e-3 < error(model, converted) < 0.1


@pytest.mark.parametrize(("traits", "value"), [(ORT, "int8"), (TRT, "int8"), (TRT, "fp16")])
def test_a_branch_that_no_sample_takes_stays_in_float(traits, value, convert, tmp_path):
    converted = onnx.load(convert(parsed(tmp_path, NESTED, w=(16, 16, 1, 1), v=(16, 16, 1, 1)), traits, (value,)))
    assert "no sample reaches them" in convert.notes
    assert [node.input[1] == "v" for node in model_nodes(converted) if node.op_type == "Conv"] == [False, True]


@pytest.mark.parametrize("value", ["int8", "w4"])
def test_a_format_that_needs_no_range_names_what_the_samples_do_not_check(value, tmp_path):
    text = """g (float[2,32] x, float[2,32] state) => (float[2,32] y) {
        a = MatMul(x, w)  b = MatMul(state, w)  y = Add(a, b) }"""
    model = parsed(tmp_path, text, w=(32, 32))
    samples = [sample | {"state": 0 * sample["x"]} for sample in models.samples(model)]
    (tmp_path / "prepared").mkdir()
    prepared = prepare(model, ORT, samples, tmp_path / "prepared", (value,))
    assert prepared.unchecked == {"MatMul_1": "the tensor 'state' is all zero in calibration"}


@pytest.mark.parametrize(("traits", "value"), [(ORT, "int8"), (TRT, "int8"), (TRT, "fp16")])
def test_a_tensor_that_the_opset_upgrade_makes_anew_keeps_its_range(traits, value, convert, tmp_path):
    text = """g (float[1,16,4,4] x) => (float[1,16,8,8] y) {
        a = Conv(x, w)  b = Upsample<scales=[1.0, 1.0, 2.0, 2.0]>(a)  y = Conv(b, w) }"""
    model = parsed(tmp_path, text, opset=7, w=(16, 16, 1, 1))
    assert error(model, convert(model, traits, (value,))) < 0.05 and not convert.notes


@pytest.mark.parametrize(
    ("given", "step", "shape"),
    [
        ("seq(float[1,2,1,1])", "a = ConcatFromSequence<axis=0>(x)", (1, 1, 2, 1, 1)),
        ("optional(float[1,2,1,1])", "a = OptionalGetElement(x)", (1, 2, 1, 1)),
        (
            "map(string, float[])",
            'b = ai.onnx.ml.DictVectorizer<string_vocabulary=["b", "a"]>(x)  '
            "s = Constant<value_ints=[1,2,1,1]>()  a = Reshape(b, s)",
            (2,),
        ),
    ],
)
def test_a_model_whose_input_is_no_tensor_is_calibrated(given, step, shape, new_folder, tmp_path):
    text = f"g ({given} x) => (float[1,1,1,1] y) <float[1,2,1,1] w = {{1, 2}}> {{ {step}  y = Conv(a, w) }}"
    sample = {"x": np.float32([-1, 3]).reshape(shape)}
    measured = prepare(models.parsed(tmp_path / "m.onnx", text), ORT, [sample], new_folder()).plan.measured
    assert (measured["a"].low, measured["a"].high) == (-1, 3)
