"""Where Q/DQ goes for TensorRT, and that real TensorRT-RTX builds each format. Nothing here runs on a GPU."""

import math

import numpy as np
import onnx
import pytest

from routes.expression import parse, read_terms
from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import TRT, error, evaluated, listed, parsed, prepare
from tuner.backends.trt.precision import precision_traits, set_target
from tuner.core.errors import BuildError, TunerError
from tuner.precision.conversion import write_model
from tuner.precision.region import original_node
from tuner.precision.request import PrecisionRequest
from tuner.precision.space import PrecisionSpace
from tuner.settings.table import Settings

TARGETS = {"fp16": "7.5", "bf16": "8.0", "int8": "7.5", "fp8": "8.9", "fp4": "12.0", "w8": "7.5", "w4": "8.0"}
MAX_ERRORS = {"fp16": 3e-3, "bf16": 0.03, "int8": 0.06, "fp8": 0.15, "fp4": 0.4, "w8": 0.02, "w4": 0.3}
RESIDUAL = """g (float[2,3,8,8] x) => (float[2,32] y) {
    [stem] a = Conv<pads=[1,1,1,1]>(x, first)  b = Relu(a)  [inner] c = Conv(b, w)  d = Relu(c)  [outer] e = Conv(d, w)
    [shortcut] f = Conv(b, v)  [join] g = Add(e, f)  h = Relu(g)  [last] i = Conv(h, w)  [again] j = Add(h, i)
    k = GlobalAveragePool(j)  l = Flatten(k)  [head] y = Gemm(l, head) }"""
ATTENTION = """g (float[1,8,32] x) => (float[1,8,32] y) { q = MatMul(x, w)  k = MatMul(x, v)
    a = Attention<q_num_heads=2, kv_num_heads=2>(q, k, x, mask)  y = MatMul(a, w) }"""


def residual(folder):
    return parsed(folder, RESIDUAL, first=(32, 3, 3, 3), w=(32, 32, 1, 1), v=(32, 32, 1, 1), head=(32, 32))


def encoder(folder):
    return models.transformer(folder / "m.onnx", layers=1)


def quantised_inputs(model):
    nodes = onnx.load(model).graph.node
    rounded = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    found = {
        original_node(node.name): [at for at, name in enumerate(node.input) if name in rounded]
        for node in nodes
        if "/tuner" not in node.name
    }
    return {name: inputs for name, inputs in found.items() if inputs}


def builds(model, capability):
    trt = pytest.importorskip("tensorrt_rtx")
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser, profile = trt.OnnxParser(network, logger), builder.create_optimization_profile()
    assert parser.parse_from_file(str(model)), parser.get_error(0)
    profile.set_shape("x", *[models.samples(model)[0]["x"].shape] * 3)
    config.add_optimization_profile(profile)
    set_target(trt, config, Settings(compute_capability=capability))
    return builder.build_serialized_network(network, config) is not None


@pytest.mark.parametrize("value", TARGETS)
@pytest.mark.parametrize("make", [residual, encoder])
def test_every_format_is_close_to_the_original_and_builds_for_the_oldest_gpu_that_has_it(
    make, value, convert, tmp_path
):
    model = make(tmp_path)
    converted = convert(model, TRT, (value,))
    assert MAX_ERRORS[value] / 50 < error(model, None, evaluated(converted)) < MAX_ERRORS[value]
    assert builds(converted, TARGETS[value])


def test_formats_mix_in_one_model(convert, tmp_path):
    model = models.transformer(tmp_path / "m.onnx")
    converted = convert(model, TRT, tuple(TARGETS))
    assert error(model, None, evaluated(converted)) < 0.3 and builds(converted, "12.0")


def test_the_builder_refuses_a_format_that_the_named_gpu_lacks(convert, tmp_path):
    assert not builds(convert(encoder(tmp_path), TRT, ("fp8",)), "8.6")


@pytest.mark.parametrize(
    ("backend", "capability", "lacking"),
    [
        ("tensorrt-rtx", "7.5", {"BFLOAT16", "INT4", "FLOAT8E4M3FN", "FLOAT4E2M1"}),
        ("tensorrt-rtx", "8.9", {"FLOAT4E2M1"}),
        ("tensorrt-rtx", "12.0", set()),
        ("tensorrt", "10.0", set()),
    ],
)
def test_a_gpu_is_offered_only_its_own_types(backend, capability, lacking):
    settings = Settings(backend=backend, compute_capability=capability, dry_run=True)
    assert set(precision_traits(settings).device().lacks) == lacking


def test_engines_that_are_run_cannot_be_built_for_another_gpu():
    with pytest.raises(TunerError, match="--skipInference"):
        precision_traits(Settings(compute_capability="8.9"))


def test_only_the_skip_input_of_a_residual_is_quantised(convert, tmp_path):
    found = quantised_inputs(convert(residual(tmp_path), TRT))
    heavy = {name: [0, 1] for name in ("stem", "inner", "outer", "shortcut", "last", "head")}
    assert found == heavy | {"join": [1], "again": [0]}


def test_attention_is_left_in_fp16_and_every_scale_is_fp16(convert, tmp_path):
    converted = convert(encoder(tmp_path), TRT)
    assert list(quantised_inputs(converted).values()) == [[0, 1]] * 6
    graph = onnx.load(converted).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    assert {types[node.input[1]] for node in graph.node if node.op_type.endswith("Linear")} == {
        onnx.TensorProto.FLOAT16
    }


@pytest.mark.parametrize(("rows", "outputs", "value"), [(1, 32, "int8"), (4, 8, "int8"), (4, 1, "fp8")])
def test_a_product_too_narrow_to_gain_is_only_cast(rows, outputs, value, convert, tmp_path):
    text = f"g (float[{rows},32] x) => (float[{rows},{outputs}] y) {{ y = MatMul(x, w) }}"
    assert models.operators(convert(parsed(tmp_path, text, w=(32, outputs)), TRT, (value,))) == [
        "Cast",
        "MatMul",
        "Cast",
    ]


def test_fp8_leaves_out_a_first_layer_of_three_channels(convert, tmp_path):
    assert "stem" not in quantised_inputs(convert(residual(tmp_path), TRT, ("fp8",)))


@pytest.mark.parametrize("value", ["fp16", "bf16", "int8"])
def test_the_attention_operator_goes_with_its_projections(value, convert, tmp_path):
    mask = np.where(np.tri(8), 0, np.finfo(np.float32).min)
    model = parsed(tmp_path, ATTENTION, opset=23, w=(32, 32), v=(32, 32), mask=mask)
    converted = convert(model, TRT, (value,))
    # TensorRT-RTX has this operator in no wider type.
    assert error(model, None, evaluated(converted)) < MAX_ERRORS[value] and builds(converted, "8.9")


def test_w4_makes_the_weights_five_times_smaller(convert, tmp_path):
    model = models.chain(tmp_path / "m.onnx", (256,) * 3)
    assert convert(model, TRT, ("w4",)).stat().st_size < math.ceil(model.stat().st_size / 5)


@pytest.mark.parametrize("value", ["fp16", "bf16", "w8", "w4"])
def test_a_model_with_a_plugin_gets_every_format_that_does_not_clip(value, new_folder, tmp_path):
    model = parsed(tmp_path, "g (float[2,32] x) => (float[2,32] y) { a = MyPlugin(x)  y = MatMul(a, w) }", w=(32, 32))
    folder, (name,) = new_folder(), listed(model, TRT)
    prepare(model, TRT, models.samples(model), folder, (value, "int8"))
    graph = onnx.load(write_model(model, folder, TRT, {name: value}, new_folder())).graph
    assert (graph.node[0].op_type, graph.node[0].domain, graph.node[-1].op_type) == ("MyPlugin", "", "Cast")
    with pytest.raises(BuildError, match="MyPlugin"):
        write_model(model, folder, TRT, {name: "int8"}, new_folder())


@pytest.mark.parametrize("flags", [(), ("--fp16",), ("--int4",)])
def test_every_listed_knob_can_be_named_beside_a_format_that_leaves_it_idle(flags, new_folder, tmp_path):
    model = encoder(tmp_path)
    everything = PrecisionSpace(model, TRT, PrecisionRequest(search=True)).knobs().knobs
    assert {"-precision:calibration", "-precision:attention_products"} < set(everything)
    expression = " ".join(f"{name}={knob.values[1]}" for name, knob in everything.items())
    space = PrecisionSpace(model, TRT, PrecisionRequest(read_terms(expression), search=bool(flags), format_flags=flags))
    space.prepare(models.samples(model).copy, new_folder(), None)
    assert set(parse(expression, space.knobs().knobs).baseline) == set(everything)
    assert "-precision:calibration" not in space.knobs().searched
