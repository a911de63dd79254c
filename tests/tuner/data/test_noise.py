import numpy as np
import onnx
import pytest

from tests.standins.trt_setup import unbind_polygraphy
from tests.tuner.data.samples.cases import parse_model
from tuner.backends.reference import reference_runner
from tuner.backends.trt.backend import TensorRtRtxBackend
from tuner.core.tensors import Bounds
from tuner.graph.noise import fix_noise, random_nodes
from tuner.settings import Settings

SIGNATURE = "g (float[n,100] x) => (float[] y)"
ON, RATIO = "on = Constant<value=bool{1}>()", "r = Constant<value=float{0.2}>()"
CASES = {
    "y = RandomNormalLike<mean=2.0, scale=3.0>(x)": (2, 3),
    "y = RandomUniformLike<low=1.0, high=2.0>(x)": (1.5, 12**-0.5),
    "y = RandomNormal<shape=[200,100]>()": (0, 1),
    "y = RandomUniform<shape=[200,100]>()": (0.5, 12**-0.5),
    "h = Cast<to=10>(x)  r = RandomNormalLike(h)  s = Add(r, h)  y = Cast<to=1>(s)": (0.25, 1),
    "y = Bernoulli(x)": (0.25, 0.433),
    f"{ON} {RATIO} y = Dropout(x, r, on)": (0.25, 0.125),
    f"{ON} {RATIO} d, kept = Dropout(x, r, on)  y = Cast<to=1>(kept)": (0.8, 0.4),
    "at = Multinomial<sample_size=50>(x)  y = Cast<to=1>(at)": (49.5, 28.9),
    "a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b)": (0, 2**0.5),
}


def fixed_outputs(model, rows=200, order=()):
    """The same from two runs of one session and from another rewrite."""
    inputs = {"x": np.full((rows, 100), 0.25, np.float32)}
    run = reference_runner(fix_noise(model, model.parent, order))
    first, *others = run(inputs), run(inputs), reference_runner(fix_noise(model, model.parent, order))(inputs)
    assert all(np.array_equal(first["y"], other["y"]) for other in others)
    return first["y"]


@pytest.mark.parametrize("nodes", CASES)
def test_noise_is_fixed_and_plausible(tmp_path, nodes):
    noise = fixed_outputs(parse_model(tmp_path, f"{SIGNATURE} {{ {nodes} }}"))
    mean, deviation = CASES[nodes]
    assert (noise.mean(), noise.std()) == pytest.approx((mean, deviation), abs=0.05 * deviation)
    assert not np.array_equal(noise[0], noise[1])


@pytest.mark.parametrize("opset", [9, 11, 13, 17])
def test_any_opset_and_size_works(tmp_path, opset):
    nodes = "t = Transpose(x)  h = Cast<to=11>(t)  r = RandomNormalLike(h)  s = Add(r, h)  y = Cast<to=1>(s)"
    model = parse_model(tmp_path, f"{SIGNATURE} {{ {nodes} }}", opset)
    assert [fixed_outputs(model, rows).shape for rows in (0, 1, 700)] == [(100, 0), (100, 1), (100, 700)]
    assert (
        fixed_outputs(
            parse_model(tmp_path, f"{SIGNATURE} {{ s = ReduceMax<keepdims=0>(x) y = RandomNormalLike(s) }}", opset)
        ).shape
        == ()
    )


def test_a_multinomial_follows_its_scores(tmp_path):
    nodes = "at = Multinomial<sample_size=5000, dtype=7>(scores)  y = Cast<to=1>(at)"
    model = parse_model(tmp_path, f"{SIGNATURE} {{ {nodes} }}", scores=np.log(np.array([[1, 3, 6]], "f")))
    assert np.bincount(fixed_outputs(model)[0].astype(int)) / 5000 == pytest.approx([0.1, 0.3, 0.6], abs=0.03)


def test_each_turn_of_a_loop_and_each_call_of_a_function_has_its_own_noise(tmp_path):
    graph = f"""{SIGNATURE} <int64 turns = {{4}}, bool go = {{1}}> {{
        y = Loop(turns, go, x) <body = b (int64 i, bool c, float[n,100] s) => (bool d, float[n,100] t) {{
            d = Identity(c)  once = local.jitter<size=3.0>(s)  t = local.jitter<size=4.0>(once) }}> }}
        <domain: "local", opset_import: ["" : 17]>
        jitter <size> (v) => (w) {{ noise = RandomNormalLike<scale: float = @size>(v)  w = Add(v, noise) }}"""
    assert fixed_outputs(parse_model(tmp_path, graph)).std() == pytest.approx(10, rel=0.05)


def test_a_rewritten_model_gets_the_originals_noise(tmp_path):
    first, second = "[p] a = RandomNormalLike(x)", "[q] b = RandomNormalLike(x)"
    model = parse_model(tmp_path, f"{SIGNATURE} {{ {first} {second} y = Sub(a, b) }}")
    order, expected = tuple(random_nodes(model)), fixed_outputs(model)
    assert random_nodes(model) == {"p": {"y"}, "q": {"y"}}
    for nodes in (
        f"{second} {first}",
        f"{second} {first}".replace("[p]", "[p2]"),
        f"{first} {second}".replace("]", "2]"),
    ):
        rewritten = parse_model(tmp_path, f"{SIGNATURE} {{ {nodes} y = Sub(a, b) }}")
        assert np.array_equal(fixed_outputs(rewritten, order=order), expected)


def test_dropout_that_is_off_is_not_random(tmp_path):
    model = parse_model(tmp_path, f"{SIGNATURE} {{ {ON.replace('1', '0')} {RATIO} y = Dropout(x, r, on) }}")
    assert (random_nodes(model), fix_noise(model, tmp_path)) == ({}, model)


def test_external_weights_follow_the_rewrite(tmp_path):
    graph = f"{SIGNATURE} {{ a = MatMul(x, w)  b = RandomUniformLike(a)  y = Add(a, b) }}"
    model = parse_model(tmp_path, graph, w=np.ones((100, 100), "f"))
    onnx.save(onnx.load(model), model, save_as_external_data=True)
    (tmp_path / "twin").mkdir()
    outputs = reference_runner(fix_noise(model, tmp_path / "twin"))({"x": np.ones((1, 100), "f")})
    assert outputs["y"].mean() == pytest.approx(100.5, abs=0.1)


@pytest.mark.parametrize("opset", [13, 17])
def test_tensorrt_builds_the_rewrite(tmp_path, opset):
    pytest.importorskip("tensorrt_rtx")
    nodes = f"""{ON} {RATIO} a = RandomNormalLike(x)  b = RandomUniform<shape=[100]>()  c = Dropout(x, r, on)
        at = Multinomial(x)  d = Cast<to=1>(at)  e = {"Bernoulli" if opset > 14 else "Neg"}(x)
        y = Sum(a, b, c, d, e)"""
    twin = fix_noise(parse_model(tmp_path, f"{SIGNATURE} {{ {nodes} }}", opset), tmp_path)
    unbind_polygraphy()
    profiles = [{"x": Bounds((1, 100), (2, 100), (8, 100))}]
    assert TensorRtRtxBackend(Settings(skip_inference=True)).build(twin, {}, profiles, tmp_path).engine.stat().st_size
