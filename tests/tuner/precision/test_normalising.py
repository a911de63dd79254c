"""However an exporter spells a network, it converts as the plain one does."""

import numpy as np
import onnx
import pytest
from onnx import parser

from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import as_run, error, listed, listing, parsed
from tests.tuner.precision.test_enclosed import small, with_runtime_operators
from tuner.graph.ir_model import save
from tuner.precision.folds import fold_scales


def normalised(model):
    network = listing(model).network
    fold_scales(network)
    save(network.model, model.parent, model.with_name("normalised.onnx"))
    return model.with_name("normalised.onnx")


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    ("steps", "shape", "left"),
    [
        ("m = Mul(c, k)  y = Add(k, m)", (1, 4, 1, 1), []),
        ("m = Sub(k, c)  i = Identity(m)  d = Div(i, k)  y = Sub(d, k)", (4, 1, 1), []),
        ("m = Mul(k, c)  y = Add(m, k)", (1,), []),
        ("y = Mul(c, k)", (4,), ["Mul"]),  # along the width, which is as long as there are channels
        ("y = Div(k, c)", (4, 1, 1), ["Div"]),
        ("m = Mul(c, k)  y = Add(m, c)", (4, 1, 1), ["Mul", "Add"]),
    ],
)
def test_only_a_scale_and_shift_by_channel_folds(kind, steps, shape, left, tmp_path):
    text = f"g (float[1,4,4,4] x) => (float[1,4,4,4] y) {{ c = {kind}<group=2>(x, w, b)  {steps} }}"
    model = parsed(tmp_path, text, w=(4, 2, 1, 1), b=(4,), k=shape)
    assert models.operators(normalised(model)) == [kind, *left]
    assert error(model, normalised(model)) < 1e-5


def test_a_scale_that_float16_weights_cannot_hold_stays(tmp_path):
    text = "g (float16[1,1,2,2] x) => (float16[1,1,2,2] y) { c = Conv(x, w)  y = Mul(c, k) }"
    model = with_runtime_operators(parsed(tmp_path, text, w=[[[[300]]]], k=[300]), np.float16)
    assert models.operators(normalised(model)) == ["Conv", "Mul"]


def test_a_channels_last_network_stays_in_int8_from_end_to_end(convert, tmp_path):
    def layer(n, source):
        return f"""t{n} = Transpose<perm=[0,3,1,2]>({source})  c{n} = Conv(t{n}, w{n})
            u{n} = Transpose<perm=[0,2,3,1]>(c{n})  v{n} = Mul(u{n}, k)  a{n} = Add(v{n}, s)  r{n} = Relu(a{n}) """

    text = f"""g (float[1,5,6,8] x) => (float[1,5,6,8] r2) {{ {layer(0, "x")} {layer(1, "r0")}
        sum = Add(r0, r1)  both = Concat<axis=-1>(sum, r1) {layer(2, "both")} }}"""
    model = parsed(tmp_path, text, w0=(8, 8, 1, 1), w1=(8, 8, 1, 1), w2=(8, 16, 1, 1), k=(8,), s=(8,))
    assert models.operators(normalised(model)).count("Transpose") == 2
    assert error(model, normalised(model)) < 1e-5
    kinds = as_run(convert(model))
    assert (kinds["QLinearConv"], kinds["QuantizeLinear"], kinds["DequantizeLinear"], kinds["Mul"]) == (3, 1, 1, 0)


def test_float16_convolutions_run_in_int8(convert, tmp_path):
    text = """g (float16[1,8,6,6] x) => (float16[1,8,6,6] y, float16[1,8,6,6] b) {
        a = Conv(x, w)  b = Clip(a, low, high)  c = Conv(b, v)  d = Add(c, b)
        e = Conv(d, w)  y = ConvTranspose(e, v) }"""
    model = with_runtime_operators(parsed(tmp_path, text, w=(8, 8, 1, 1), v=(8, 8, 1, 1), low=0, high=6), np.float16)
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(model)), model)
    for values, convolutions in ((("int8",), 4), (("keep", "int8"), 2)):
        converted = convert(model, values=values)
        assert as_run(converted)["QLinearConv"] == convolutions
        assert 1e-3 < error(model, converted) < 0.05


FUSED = {
    'FusedConv<activation="Clip", activation_params=[0.0, 0.5]>(x, w)': ("[1,8,4,4]", (8, 8, 1, 1)),
    'FusedConv<activation="LeakyRelu", activation_params=[0.3]>(x, w, b, x)': ("[1,8,4,4]", (8, 8, 1, 1)),
    'FusedGemm<activation="HardSigmoid", activation_alpha=0.5, activation_beta=0.1, transB=1>(x, w, b)': (
        "[3,8]",
        (8, 8),
    ),
    "FusedMatMul<alpha=0.25, transB=1>(x, w)": ("[2,3,8]", (8, 8)),
    'Attention<num_heads=2>(x, w, b3, mask, "", scores)': ("[1,3,8]", (8, 24)),
}


@pytest.mark.parametrize("call", FUSED)
def test_the_runtimes_fused_nodes_are_converted(call, convert, tmp_path):
    shape, weight = FUSED[call]
    text = f"g (float{shape} x) => (float{shape} y) <int32[1,3] mask = {{0,1,1}}> {{ y = com.microsoft.{call} }}"
    model = with_runtime_operators(parsed(tmp_path, text, w=weight, b=(8,), b3=(24,), scores=small(1, 2, 3, 3)))
    assert error(model, normalised(model)) < 1e-5
    assert 1e-4 < error(model, convert(model)) < 0.05


@pytest.mark.parametrize(("version", "last"), [(14, "Relu(p)"), (18, "Relu(p)"), (11, "Softmax(p)")])
def test_a_function_of_another_opset_is_inlined(version, last, convert, tmp_path):
    model = parsed(tmp_path, "g (float[2,8] x) => (float[2,8] y) { y = my.Dense(x, w) }", w=(8, 8))
    proto = onnx.load(model)
    function = f'<domain: "my", opset_import: ["" : {version}]> Dense (a, b) => (c) {{ p = MatMul(a, b)  c = {last} }}'
    proto.functions.append(parser.parse_function(function))
    proto.opset_import.add(domain="my", version=1)
    onnx.save(proto, model)
    converted = convert(model)
    assert "MatMulInteger" in models.operators(converted)
    assert 1e-4 < error(model, converted) < 0.05


def test_what_a_fused_node_reveals_leaves_the_other_regions_as_they_were(tmp_path):
    """Stored routes know regions by these names and signatures."""
    found = []
    for first in ("com.microsoft.FusedMatMul(x, w)", "Relu(x)"):
        text = f"g (float[2,8] x) => (float[2,8] y) {{ a = {first}  [one] b = MatMul(a, w)  [two] y = MatMul(b, w) }}"
        regions = listed(with_runtime_operators(parsed(tmp_path, text, w=(8, 8))))
        found.append({name: region.signature for name, region in regions.items()})
    assert len(found[0]) == 3 and found[1].items() < found[0].items()
