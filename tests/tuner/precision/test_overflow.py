"""fp16 and bf16 under `onnx.reference`, which computes in them. ONNX Runtime's CPU provider would widen them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import TRT, evaluated, parsed

LOWEST = np.finfo(np.float32).min
MASKS = {
    "computed": "hidden = Sub(one, seen)  bias = Mul(hidden, lowest)  masked = Add(scores, bias)",
    "chosen": "allowed = Cast<to=9>(seen)  masked = Where(allowed, scores, lowest)",
    "added twice": "a = Sub(one, kept)  b = Mul(a, lowest)  c = Sub(one, causal)  d = Mul(c, lowest)  "
    "e = Add(scores, b)  f = Add(e, d)  masked = Max(f, lowest)",
    "scaled afterwards": "hidden = Sub(one, seen)  bias = Mul(hidden, billion)  a = Sub(scores, bias)  "
    "masked = Div(a, half)",
    "given": "a = Mul(scores, seen)  masked = Add(a, extra)",
}


def run(model, sample):
    return evaluated(model)(sample)["y"]


def narrow_operators(model):
    graph = onnx.shape_inference.infer_shapes(onnx.load(model)).graph
    halves = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    return {node.op_type for node in graph.node if node.output[0] in halves}


def padded(count):
    mask = (np.arange(8) >= count)[None]
    x = np.random.default_rng(0).standard_normal((1, 8, 32), np.float32) / 4
    return {
        "x": x,
        "mask": mask.astype(np.int64),
        "extra": np.where(mask & np.tri(8, dtype=bool), 0, LOWEST).astype("f") * (count > 0),
    }


@pytest.mark.parametrize("value", ["fp16", "bf16", "w8"])
@pytest.mark.parametrize("kind", MASKS)
def test_left_padding_that_no_sample_had_stays_finite(kind, value, convert, tmp_path):
    text = f"""g (float[1,8,32] x, int64[1,8] mask, float[8,8] extra) => (float[1,8,32] y) {{
        q = MatMul(x, w)  t = Transpose<perm=[0,2,1]>(x)  scores = MatMul(q, t)
        kept = Cast<to=1>(mask)  seen = Mul(kept, causal)  {MASKS[kind]}  p = Softmax(masked)  y = MatMul(p, x) }}"""
    model = parsed(tmp_path, text, w=(32, 32), causal=np.tri(8), one=1, half=0.5, lowest=LOWEST, billion=1e9)
    for samples in ([padded(0)], []):
        converted = convert(model, TRT, (value,), samples)
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(run(converted, padded(2)), run(model, padded(2)), atol=0.02)
    assert value != "fp16" or kind == "scaled afterwards" or "Softmax" in narrow_operators(converted)


UNSEEN_MASKS = {
    "given and subtracted": "n = Neg(extra)  masked = Sub(scores, n)  p = Softmax(masked)",
    "given and scaled": "a = Add(scores, extra)  masked = Mul(a, half)  p = Softmax(masked)",
    "into a softmax that is spelled out": "a = Add(scores, extra)  m = ReduceMax<axes=[-1]>(a)  d = Sub(a, m)  "
    "e = Exp(d)  s = ReduceL1<axes=[-1]>(e)  p = Div(e, s)",
    "clipped": "b = Mul(hidden, lowest)  c = Clip(b, lowest)  a = Add(scores, c)  d = Mul(a, half)  p = Softmax(d)",
    "from a division": "b = Div(hidden, tiny)  masked = Sub(scores, b)  p = Softmax(masked)",
    "in integers": "k = Constant<value_int=1000000000>()  i = Mul(mask, k)  j = Sub(k, i)  b = Cast<to=1>(j)  "
    "masked = Sub(scores, b)  p = Softmax(masked)",
    "from a branch, for pooling": "go = Cast<to=9>(one)  b = If(go) <then_branch = t () => (float[1,8] r) "
    "{ r = Mul(hidden, lowest) }, else_branch = e () => (float[1,8] r) { r = Identity(hidden) }>  "
    "c = Add(b, one)  a = Add(scores, c)  p = Div(a, lowest)",
}


@pytest.mark.parametrize("kind", UNSEEN_MASKS)
def test_a_mask_that_was_zero_in_every_sample_stays_finite_however_it_is_made(kind, convert, tmp_path):
    text = f"""g (float[1,8,32] x, int64[1,8] mask, float[8,8] extra) => (float[1,8,32] y) {{
        q = MatMul(x, w)  t = Transpose<perm=[0,2,1]>(x)  scores = MatMul(q, t)
        kept = Cast<to=1>(mask)  hidden = Sub(one, kept)  {UNSEEN_MASKS[kind]}  y = MatMul(p, x) }}"""
    model = parsed(tmp_path, text, w=(32, 32), one=1, half=0.5, lowest=LOWEST, tiny=1e-9)
    for samples in ([padded(0)], []):
        converted = convert(model, TRT, ("fp16",), samples)
        np.testing.assert_allclose(run(converted, padded(8)), run(model, padded(8)), atol=0.02)
        assert "MatMul" in narrow_operators(converted)


@pytest.mark.parametrize(
    "ending", ["p = Softmax(h)  y = Log(p)", "p = Sigmoid(h)  q = Sub(one, p)  r = Reciprocal(q)  y = Log(r)"]
)
def test_what_reaches_a_logarithm_or_a_divisor_does_not_round_to_zero(ending, convert, tmp_path):
    model = parsed(tmp_path, f"g (float[1,2] x) => (float[1,2] y) {{ h = MatMul(x, w) {ending} }}", w=np.eye(2), one=1)
    usual, larger = ({"x": np.float32([[size, -size]])} for size in (1, 10))
    np.testing.assert_allclose(run(convert(model, TRT, ("fp16",), [usual]), larger), run(model, larger), atol=0.01)


def test_an_attention_operator_whose_scores_would_overflow_stays_in_float(convert, tmp_path):
    text = """g (float[1,8,32] x) => (float[1,8,32] y) {
        q = MatMul(x, w)  y = Attention<q_num_heads=2, kv_num_heads=2>(q, q, q) }"""
    model, sample = parsed(tmp_path, text, opset=23, w=(32, 32)), {"x": padded(0)["x"] * 1200}
    assert np.isfinite(run(convert(model, TRT, ("fp16",), [sample]), sample)).all()


NORMS = {
    "by a power": "s = Pow(h, two)  m = ReduceMean<axes=[-1]>(s)  e = Add(m, tiny)  r = Sqrt(e)  y = Div(h, r)",
    "by a product": "s = Mul(h, h)  m = ReduceMean<axes=[-1]>(s)  e = Add(m, tiny)  r = Sqrt(e)  "
    "i = Reciprocal(r)  y = Mul(h, i)",
    "by pooling": "s = Mul(h, h)  m = GlobalAveragePool(s)  e = Add(m, tiny)  r = Sqrt(e)  y = Div(h, r)",
    "as one operator": "y = LayerNormalization(h, ones)",
}


@pytest.mark.parametrize("kind", NORMS)
def test_no_spelling_of_a_norm_overflows_or_divides_by_zero(kind, convert, tmp_path):
    text = f"g (float[1,2,32] x) => (float[1,2,32] y) {{ h = MatMul(x, w)  {NORMS[kind]} }}"
    model = parsed(tmp_path, text, w=(32, 32), two=2, tiny=1e-12, ones=np.ones(32))
    sample = {"x": models.samples(model)[0]["x"] * np.float32([[500], [0]])}
    for samples in ([sample], []):
        np.testing.assert_allclose(run(convert(model, TRT, ("fp16",), samples), sample), run(model, sample), atol=0.01)


def test_a_layer_whose_measured_values_do_not_fit_stays_in_float_and_is_named(convert, tmp_path):
    text = "g (float[2,32] x) => (float[2,32] y) { a = MatMul(x, u)  b = MatMul(a, v)  c = Tanh(b)  y = MatMul(c, u) }"
    model = parsed(tmp_path, text, u=(32, 32), v=np.full((32, 32), 3e4))
    converted, sample = convert(model, TRT, ("fp16",)), models.samples(model)[0]
    assert "may not fit in float16: MatMul_1." in convert.notes
    assert 0 < np.abs(run(converted, sample) - run(model, sample)).max() < 0.01


def test_weights_beyond_the_range_are_not_clipped(convert, tmp_path):
    model = parsed(tmp_path, "g (float[2,32] x) => (float[2,32] y) { y = MatMul(x, w) }", w=np.eye(32) * 1e6)
    sample = {"x": models.samples(model)[0]["x"] * np.float32(1e-4)}
    np.testing.assert_array_equal(run(convert(model, TRT, ("fp16",), [sample]), sample), run(model, sample))


def test_fp16_covers_attention_and_activations_but_not_sums_of_squares(convert, tmp_path):
    narrow = narrow_operators(convert(models.transformer(tmp_path / "m.onnx"), TRT, ("fp16",)))
    assert narrow >= {"MatMul", "Softmax", "Erf"} and narrow.isdisjoint({"ReduceMean", "Pow", "Sqrt"})
