"""A fused decoder gives the answers of the exported one, whatever its padding and its positions."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper, parser
from onnxruntime.quantization import quantize_dynamic

from tests.tuner.backends.ort import models

ON = {"-ort:fusions": "on"}
# Four query heads share two caches, and each head has 8 channels.
START = """
    s = Shape<start=1>(ids)  b = Shape<end=1>(ids)  p = Shape<start=2, end=3>(past_k)  t = Add(p, s)
    x = Gather(table, ids)
    flat = Unsqueeze(position_ids, last)  real = Cast<to=1>(flat)  turns = Mul(real, frequencies)
    angles = Concat<axis=-1>(turns, turns)  c = Cos(angles)  si = Sin(angles)
    cos = Unsqueeze(c, one)  sin = Unsqueeze(si, one)
    split = Concat<axis=0>(b, s, last, eight)
    q0 = MatMul(x, wq)  q1 = Reshape(q0, split)  q = Transpose<perm=[0,2,1,3]>(q1)
    k0 = MatMul(x, wk)  k1 = Reshape(k0, split)  k = Transpose<perm=[0,2,1,3]>(k1)
    v0 = MatMul(x, wv)  v1 = Reshape(v0, split)  v = Transpose<perm=[0,2,1,3]>(v1)
"""
ROTATE = """
    X_a = Slice(X, zero, four, three)  X_b = Slice(X, four, end, three)  X_n = Neg(X_b)
    X_r = Concat<axis=-1>(X_n, X_a)  X_c = Mul(X, cos)  X_s = Mul(X_r, sin)  X_rot = Add(X_c, X_s)
"""
CACHES = "present_k = Concat<axis=-2>(past_k, k_rot)  present_v = Concat<axis=-2>(past_v, v)"
TORCHSCRIPT_REPEAT = """
    X_t = Shape<start=2, end=3>(present_X)  X_u = Unsqueeze(present_X, two)
    X_to = Concat<axis=0>(b, two, two, X_t, eight)  X_open = Equal(X_to, last)  X_sizes = Where(X_open, one, X_to)
    X_e = Expand(X_u, X_sizes)  X_as = Concat<axis=0>(b, four, X_t, eight)  X_all = Reshape(X_e, X_as)
"""
DYNAMO_REPEAT = """
    X_p = Shape<start=2, end=3>(past_X)  X_t = Add(s, X_p)  X_u = Unsqueeze(present_X, two)
    X_to = Concat<axis=0>(b, two, two, X_t, eight)  X_e = Expand(X_u, X_to)
    X_as = Concat<axis=0>(b, four, X_t, eight)  X_all = Reshape<allowzero=1>(X_e, X_as)
"""
TORCHSCRIPT_SWAP = "keys = Transpose<perm=[0,1,3,2]>(k_all)"
DYNAMO_SWAP = """
    joined = Concat<axis=0>(last, t, eight)  k3 = Reshape(k_all, joined)  k4 = Transpose<perm=[0,2,1]>(k3)
    apart = Concat<axis=0>(b, four, eight, t)  keys = Reshape(k4, apart)
"""
END = """
    qs = Mul(q_rot, scale)  ks = Mul(keys, scale)  scores = MatMul(qs, ks)
    bias = Where(mask, nothing, never)  biased = Add(scores, bias)  soft = Softmax<axis=-1>(biased)
    unseen = IsNaN(soft)  weights = Where(unseen, nothing, soft)  mixed = MatMul(weights, v_all)
    back = Transpose<perm=[0,2,1,3]>(mixed)  rows = Concat<axis=0>(b, s, last)  merged = Reshape(back, rows)
    o = MatMul(merged, wq)  h = Add(x, o)
    squares = Pow(h, power)  mean = ReduceMean(squares, last)  safe = Add(mean, epsilon)  root = Sqrt(safe)
    inverse = Reciprocal(root)  normed = Mul(h, inverse)  scaled = Mul(gain, normed)  y = Add(scaled, h)
"""
SIGNATURE = """g (int64[b,s] ids, int64[b,s] position_ids, bool[b,1,s,t] mask, float[b,2,p,8] past_k,
    float[b,2,p,8] past_v) => (float[b,s,32] y, float[b,2,t,8] present_k, float[b,2,t,8] present_v)"""


def layer(exporter):
    repeat, swap = (DYNAMO_REPEAT, DYNAMO_SWAP) if exporter == "dynamo" else (TORCHSCRIPT_REPEAT, TORCHSCRIPT_SWAP)
    rotations = [ROTATE.replace("X", name) for name in "qk"]
    repeats = [repeat.replace("X", name) for name in "kv"]
    return "\n".join([START, *rotations, CACHES, *repeats, swap, END])


def decoder(path, body):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {SIGNATURE} {{ {body} }}')
    random = np.random.default_rng(0)
    integers = {"zero": 0, "one": 1, "two": 2, "three": 3, "four": 4, "eight": 8, "last": -1, "end": 1 << 62}
    floats = {
        "scale": 0.6,
        "nothing": 0,
        "never": -np.inf,
        "power": 2,
        "epsilon": 0.1,
        "frequencies": [1, 0.1, 0.5, 2],
    }
    for name, shape in {"table": (50, 32), "wq": (32, 32), "wk": (32, 16), "wv": (32, 16), "gain": (32,)}.items():
        floats[name] = random.normal(0, 0.4, shape)
    arrays = {name: np.array([value]) for name, value in integers.items()}
    arrays |= {name: np.array(value, np.float32) for name, value in floats.items()}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    onnx.save(model, path)
    return path


def calls():
    """Prompts and steps, alone and in batches. The first row is padded on the left, so some tokens see nothing."""
    random = np.random.default_rng(1)
    for batch, tokens, past in [(1, 1, 6), (1, 5, 0), (3, 4, 0), (3, 4, 5), (2, 1, 9)]:
        mask = np.tile(np.tri(tokens, past + tokens, past, bool), (batch, 1, 1, 1))
        mask[0, :, :, :2] = False
        yield {
            "ids": random.integers(50, size=(batch, tokens)),
            "position_ids": random.integers(-5, 100_000, (batch, tokens)),
            "mask": mask,
            "past_k": random.standard_normal((batch, 2, past, 8), np.float32),
            "past_v": random.standard_normal((batch, 2, past, 8), np.float32),
        }


def assert_same_answers(model, engine, tolerance=1e-5):
    onnx.checker.check_model(engine, full_check=True)
    before, after = (onnx.load(path).graph for path in (model, engine))
    assert (list(after.input), list(after.output)) == (list(before.input), list(before.output))
    exported, fused = ort.InferenceSession(model), ort.InferenceSession(engine)
    for call in calls():
        for expected, found in zip(exported.run(None, call), fused.run(None, call), strict=True):
            np.testing.assert_allclose(found, expected, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_decoder_is_fused_and_never_copies_its_cache(exporter, backend, build, tmp_path):
    model = decoder(tmp_path / "m.onnx", layer(exporter))
    knobs = backend.knobs([model])
    assert "-ort:fusions" in knobs.searched and "-ort:fusions" not in knobs.slowdowns
    engine = build(model, ON).engine
    kinds = Counter(models.operators(engine))
    assert (kinds["RotaryEmbedding"], kinds["FusedMatMul"], kinds["SkipSimplifiedLayerNormalization"]) == (2, 1, 1)
    readers = [node.op_type for node in onnx.load(engine).graph.node if {"present_k", "present_v"} & {*node.input}]
    assert sorted(readers) == ["FusedMatMul", "MatMul"]
    assert_same_answers(model, engine)


def test_it_is_fused_around_quantised_products(build, tmp_path):
    model = decoder(tmp_path / "m.onnx", layer("torchscript"))
    quantize_dynamic(model, model, op_types_to_quantize=["MatMul"], reduce_range=True)
    engine = build(model, ON).engine
    kinds = Counter(models.operators(engine))
    assert (kinds["RotaryEmbedding"], kinds["FusedMatMul"], kinds["SkipSimplifiedLayerNormalization"]) == (2, 1, 1)
    # The least difference can round an activation the other way.
    assert_same_answers(model, engine, tolerance=0.05)


def test_positions_may_be_given_once_for_a_batch(build, tmp_path):
    model = decoder(tmp_path / "m.onnx", layer("torchscript"))
    call = list(calls())[3]
    call["position_ids"] = call["position_ids"][:1]
    expected, found = (ort.InferenceSession(path).run(["y"], call) for path in (model, build(model, ON).engine))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("usual", "unusual", "unfused"),
    [
        ("angles = Concat<axis=-1>(turns, turns)", "n = Neg(turns) angles = Concat<axis=-1>(turns, n)", "Rotary"),
        ("four, end, three)", "zero, four, three)", "Rotary"),
        ("ReduceMean(squares, last)", "ReduceMean(squares, one)", "Skip"),
        ("Pow(h, power)", "Pow(x, power)", "Skip"),
        ("Unsqueeze(present_k, two)", "Unsqueeze(present_k, one)", "none"),  # the heads are tiled, and not repeated
        ("Softmax<axis=-1>", "Softmax<axis=2>", "none"),
    ],
)
def test_what_only_looks_like_a_pattern_keeps_its_meaning(usual, unusual, unfused, build, tmp_path):
    assert usual in layer("torchscript")
    model = decoder(tmp_path / "m.onnx", layer("torchscript").replace(usual, unusual))
    engine = build(model, ON).engine
    assert not any(kind.startswith(unfused) for kind in models.operators(engine))
    assert_same_answers(model, engine)
