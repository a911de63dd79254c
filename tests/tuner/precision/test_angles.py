"""What computes the angle of a Sin or Cos stays in float32, and a network that only has such activations does not."""

import numpy as np
import onnx
import pytest

from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import ORT, TRT, evaluated, listed, listing, parsed, prepare
from tuner.backends.reference import reference_runner
from tuner.precision.conversion import write_model
from tuner.precision.formats import supported_formats

EVERY_FORMAT = [
    pytest.param(traits, value, id=f"{name}-{value}")
    for name, traits in {"onnxruntime": ORT, "tensorrt": TRT}.items()
    for value in supported_formats(traits)
    if value != "w4_rescored"  # for vocabularies alone
]
FREQUENCIES = 1e4 ** -(np.arange(32) / 32)
WEIGHTS = {
    "row": FREQUENCIES[None],
    "half": FREQUENCIES[None, :16],
    "column": FREQUENCIES[:, None],
    "vector": FREQUENCIES,
    "mix": (32, 32),
    "filters": FREQUENCIES[:, None, None],
    "w": (32, 32),
}
ANGLES = {
    "MatMul": "angle = MatMul(t, row)",
    "weights on the left": "r = Transpose(t)  m = MatMul(column, r)  angle = Transpose(m)",
    "Gemm": "angle = Gemm<transB=1>(t, column)",
    "Einsum": 'angle = Einsum<equation="ti,ij->tj">(t, row)',
    "Conv": "u = Unsqueeze(t, last)  c = Conv(u, filters)  angle = Squeeze(c, last)",
    "casts and a concat": "m = MatMul(t, half)  d = Cast<to=11>(m)  f = Cast<to=1>(d)  angle = Concat<axis=1>(f, f)",
    "two products": "m = MatMul(t, row)  angle = MatMul(m, mix)",
    "two products around Abs": "m = MatMul(t, row)  k = Abs(m)  angle = MatMul(k, mix)",
    "three around CastLike": "m = MatMul(t, row)  n = MatMul(m, mix)  k = CastLike(n, t)  angle = MatMul(k, mix)",
    "Mul, after a layer's offset": "z = Sub(h, h)  s = Add(z, t)  angle = Mul(s, vector)",
    "a predicted position": "z = Sub(h, h)  r = Relu(z)  o = ReduceMax<axes=[1]>(r)  s = Add(o, t)  "
    "angle = MatMul(s, row)",
    "out of a branch": "angle = If(go) <then_branch = a () => (float[16,32] p) { p = MatMul(t, row) }, "
    "else_branch = b () => (float[16,32] q) { q = Mul(t, vector) }>",
    "through a loop": "m = MatMul(t, row)  angle = Loop(turns, go, m) <body = b (int64 i, bool c, float[16,32] s) "
    "=> (bool d, float[16,32] n) { d = Identity(c)  e = MatMul(t, row)  n = Add(s, e) }>",
    "out of a scan": "angle = Scan(t) <num_scan_inputs=1, body = b (float[1] s) => (float[32] n) "
    "{ n = MatMul(s, row) }>",
}


def sample(start):
    x = np.random.default_rng(start).standard_normal((16, 32), np.float32)
    return {"x": x, "positions": start + np.arange(16)[:, None]}


def model_with(folder, angle):
    text = f"""g (float[16,32] x, int64[16,1] positions) => (float[16,32] y, float[16,32] sine, float[16,32] cosine)
        <int64[1] last = {{2}}, bool go = {{1}}, int64 turns = {{2}}> {{
        t = Cast<to=1>(positions)  a0 = MatMul(x, w)  a1 = Relu(a0)  h = MatMul(a1, w)  {angle}
        sine = Sin(angle)  cosine = Cos(angle)  turned = Mul(h, cosine)  y = MatMul(turned, w) }}"""
    return parsed(folder, text, **WEIGHTS)


def runner(model, traits):
    return reference_runner(model) if traits is ORT else evaluated(model)


def check_angles(model, traits, converted):
    exact, found = reference_runner(model)(sample(3000)), runner(converted, traits)(sample(3000))
    for name in ("sine", "cosine"):
        np.testing.assert_allclose(found[name], exact[name], atol=5e-3)
    assert not np.allclose(found["y"], exact["y"], atol=1e-4), "The layers should still be converted."


@pytest.mark.parametrize(("traits", "value"), EVERY_FORMAT)
def test_a_rotary_angle_is_right_far_beyond_the_samples_in_every_format(traits, value, convert, tmp_path):
    model = model_with(tmp_path, ANGLES["two products"])
    check_angles(model, traits, convert(model, traits, (value,), [sample(0)]))


@pytest.mark.parametrize(("traits", "value"), [(ORT, "int8"), (TRT, "fp16")], ids=["int8", "fp16"])
@pytest.mark.parametrize("spelling", ANGLES)
def test_however_the_angle_is_computed(spelling, traits, value, convert, tmp_path):
    model = model_with(tmp_path, ANGLES[spelling])
    converted = convert(model, traits, (value,), [sample(0)])
    # ONNX Runtime rounds each cast as it is written, and onnx's evaluator cannot run this scan.
    check_angles(model, ORT if "scan" in spelling else traits, converted)


def test_an_angle_that_goes_into_a_branch(convert, tmp_path):
    text = """g (float[16,32] x, int64[16,1] positions) => (float[16,32] y, float[16,32] sine, float[16,32] cosine)
        <bool go = {1}> {
        t = Cast<to=1>(positions)  angle = MatMul(t, row)  y = MatMul(x, w)
        sine, cosine = If(go) <
            then_branch = a () => (float[16,32] s, float[16,32] c) { s = Sin(angle)  c = Cos(angle) },
            else_branch = b () => (float[16,32] s, float[16,32] c) { s = Identity(x)  c = Identity(x) }> }"""
    model = parsed(tmp_path, text, row=WEIGHTS["row"], w=(32, 32))
    check_angles(model, TRT, convert(model, TRT, ("fp16",), [sample(0)]))


def test_the_region_of_an_angle_is_not_listed_but_a_stored_route_may_still_name_it(new_folder, tmp_path):
    model, folder = model_with(tmp_path, ANGLES["MatMul"]), new_folder()
    name, found = "-precision:matmul_1x32", listing(model)
    assert name not in listed(model) and found.regions[name].nodes == ()
    assert found.notes == ["These compute angles for Sin or Cos, and stay in float: MatMul_4."]
    prepare(model, ORT, [sample(0)], folder)
    assert "MatMulInteger" not in models.operators(write_model(model, folder, ORT, {name: "int8"}, new_folder()))


def test_a_model_of_angles_alone_says_so(tmp_path):
    text = "g (float[16,1] t) => (float[16,32] y) { a = MatMul(t, row)  y = Sin(a) }"
    model = parsed(tmp_path, text, row=WEIGHTS["row"])
    assert not listed(model) and "compute angles" in listing(model).why_none()


def converted_layers(model, traits):
    return sum(len(region.nodes) for region in listed(model, traits).values())


@pytest.mark.parametrize("traits", [ORT, TRT], ids=["onnxruntime", "tensorrt"])
def test_a_siren_keeps_only_the_layer_that_reads_coordinates_in_float(traits, tmp_path):
    net, x = models.Net(), "x"
    for inputs in (2, 32, 32, 32, 32):
        x = net.node("Sin", net.node("Mul", net.node("MatMul", x, net.weight(inputs, 32)), net.weight(1)))
    assert converted_layers(net.save(tmp_path / "m.onnx", {"x": [8, 2]}, {x: [8, 32]}), traits) == 4


@pytest.mark.parametrize("activation", ["Relu", "square"])
def test_a_sine_at_the_end_of_a_network_freezes_none_of_its_layers(activation, tmp_path):
    net, x = models.Net(), "x"
    for _ in range(5):
        x = net.node("MatMul", x, net.weight(32, 32))
        x = net.node("Relu", x) if activation == "Relu" else net.node("Mul", x, x)
    x = net.node("Sin", x)
    assert converted_layers(net.save(tmp_path / "m.onnx", {"x": [8, 32]}, {x: [8, 32]}), ORT) == 5


@pytest.mark.parametrize(("traits", "value"), [(ORT, "int8"), (TRT, "int8")], ids=["onnxruntime", "tensorrt"])
def test_every_convolution_between_snake_activations_is_converted(traits, value, convert, tmp_path):
    net = models.Net()
    x = net.node("Conv", "x", net.weight(16, 16, 3), pads=[1, 1])
    for _ in range(4):
        sine = net.node("Sin", net.node("Mul", x, net.weight(16, 1)))
        snake = net.node("Add", x, net.node("Mul", sine, sine))
        x = net.node("Add", x, net.node("Conv", snake, net.weight(16, 16, 3), pads=[1, 1]))
    model = net.save(tmp_path / "m.onnx", {"x": [1, 16, 32]}, {x: [1, 16, 32]})
    nodes = onnx.load(convert(model, traits, (value,))).graph.node
    quantised = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    assert [node.input[1] in quantised for node in nodes if node.op_type == "Conv"] == [True] * 5
