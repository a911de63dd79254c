"""What the real compiler in TensorRT-RTX makes of our graphs: which layers it fuses, and what types they read."""

from functools import cache, partial

import numpy as np
import onnx
import pytest

from tests.tuner.backends.trt import networks
from tests.tuner.backends.trt.real_compiler import compile_model, types_of
from tests.tuner.precision import steps
from tuner.backends.reference import reference_runner
from tuner.backends.trt import inspector
from tuner.core.errors import EngineError
from tuner.core.tensors import Bounds
from tuner.precision.calibrated_model import CalibratedModel, Target
from tuner.precision.region import ATTENTION

pytestmark = pytest.mark.usefixtures("real_compiler")

READS = {"fp16": "Half", "bf16": "BFloat16", "int8": "Int8", "fp8": "FP8", "fp4": "FP4E2M1", "w8": "Int8", "w4": "Int4"}
QUANTISED = {ATTENTION.name: "quantised"}
NETWORKS = {
    "encoder": partial(networks.encoder, length=32, head_size=64, outlier=20),
    "decoder": networks.decoder,
    "cnn": partial(networks.residual_cnn, blocks=1, has_decoder=True),
}


@pytest.fixture(scope="module")
def converters(tmp_path_factory):
    """Each network is calibrated when it is first asked for, since a worker may get only a few of these tests."""

    @cache
    def converter(name):
        model = NETWORKS[name](tmp_path_factory.mktemp(name) / "m.onnx")
        return networks.Converter(model, READS, networks.samples(model, count=1))

    return converter


def compiled(converter, route, shapes=None):
    return compile_model(converter.write(route), shapes, "12.0" if "fp4" in route.values() else "8.9")


def heavy_layer(engine, node):
    """The product or the convolution itself. Kernels that scale or pad for it name the same node."""
    layers = [layer for layer in engine.layers if node in inspector.nodes_of(layer)]
    (layer,) = [layer for layer in layers if layer["LayerType"] != "kgen"]
    return layer


def attention_type(engine):
    (kernel,) = engine.fused_attentions
    return kernel["Inputs"][0]["Datatype"]


def check_products(engine, converter, route):
    for name, value in route.items():
        for node in converter.regions[name].nodes if name in converter.regions else ():
            # A part overrules the region that holds it.
            wanted = route.get(converter.region_of(node), value)
            if wanted != "keep":
                assert READS[wanted] in types_of(heavy_layer(engine, node), "Inputs", "Constants"), node
            if wanted in ("int8", "fp8"):
                assert heavy_layer(engine, node)["Inputs"][0]["Datatype"] == READS[wanted], node


@pytest.mark.parametrize("value", READS)
@pytest.mark.parametrize("network", ["encoder", "decoder"])
def test_attention_is_fused_and_each_product_reads_its_format(network, value, converters):
    converter = converters(network)
    route = converter.in_turn([value])
    engine = compiled(converter, route)
    assert attention_type(engine) == ("BFloat16" if value == "bf16" else "Half")
    check_products(engine, converter, route)


@pytest.mark.parametrize("value", ["int8", "fp8"])
@pytest.mark.parametrize("network", ["encoder", "decoder"])
def test_quantised_attention_is_fused_in_8_bits(network, value, converters):
    converter = converters(network)
    assert attention_type(compiled(converter, converter.in_turn([value]) | QUANTISED)) == READS[value]


def test_quantised_attention_stays_fused_after_projections_in_fp16(converters):
    converter = converters("encoder")
    route = converter.in_turn(["int8"]) | QUANTISED
    route |= {converter.region_of(f"/layer.0/{role}/MatMul"): "fp16" for role in ("query", "value")}
    assert attention_type(compiled(converter, route)) == "Int8"


@pytest.mark.parametrize("value", ["int8", "fp8"])
def test_masked_attention_from_before_opset_13_is_fused_in_8_bits(value, tmp_path):
    model = networks.old_attention(tmp_path)
    lengths = (32, 32, 128)
    shapes = {"x": [(1, length, 64) for length in lengths], "mask": [(1, length) for length in lengths]}
    profile = {name: Bounds(*bounds) for name, bounds in shapes.items()}
    (sample,) = networks.samples(model, count=1)
    converter = networks.Converter(model, [value], [sample], [profile])
    converted = converter.write(converter.in_turn([value]) | QUANTISED)
    assert "Flatten" in {node.op_type for node in onnx.load(converted).graph.node}
    assert attention_type(compile_model(converted, shapes)) == READS[value]
    # The mask is now added in fp16, where a row of padding must stay finite.
    assert np.isfinite(steps.evaluated(converted)(sample | {"mask": 0 * sample["mask"]})["y"]).all()


@pytest.mark.parametrize(
    ("network", "usual", "parts"),
    [
        ("encoder", "int8", {"output": "fp16"}),
        ("encoder", "int8", {"output": "fp8", "up": "keep"}),
        ("encoder", "fp16", {"output": "int8", "up": "w8"}),
        ("encoder", "fp16", {"key": "int8"}),
        ("encoder", "fp16", {"query": "w8", "output": "w8"}),
        ("decoder", "fp16", {"key": "w4", "value": "w4", "gate": "w8"}),
        ("encoder", "fp16", {"value": "keep", "down": "bf16"}),
        ("decoder", "fp8", {"output": "w4", "gate": "int8"}),
        ("decoder", "int8", {"key": "fp16", "output": "keep"}),
    ],
)
def test_attention_stays_fused_in_a_mixed_route(network, usual, parts, converters):
    converter = converters(network)
    route = converter.in_turn([usual])
    route |= {converter.region_of(f"/layer.0/{role}/MatMul"): value for role, value in parts.items()}
    engine = compiled(converter, route | QUANTISED)
    assert attention_type(engine) == "Half"
    check_products(engine, converter, route)


@pytest.mark.parametrize(
    ("value", "head_size", "lengths", "expected"),
    [
        ("int8", 64, (1, 32, 512), "Int8"),
        ("int8", 64, (1, 32, 513), "Half"),
        ("int8", 48, (32, 32, 32), "Half"),
        ("fp8", 48, (32, 32, 1024), "FP8"),
        ("fp8", 32, (31, 32, 512), "Half"),
    ],
)
def test_attention_is_quantised_only_at_sizes_that_fuse(value, head_size, lengths, expected, tmp_path):
    model = networks.encoder(tmp_path / "m.onnx", head_size=head_size)
    shapes = {"x": [(1, length, 2 * head_size) for length in lengths], "mask": [(1, length) for length in lengths]}
    profile = {name: Bounds(*bounds) for name, bounds in shapes.items()}
    converter = networks.Converter(model, [value], networks.samples(model, length=32, count=1), [profile])
    assert attention_type(compiled(converter, converter.in_turn([value]) | QUANTISED, shapes)) == expected


@pytest.mark.parametrize("values", [["fp16"], ["bf16"], ["int8"], ["fp8"], ["int8", "fp16"], ["fp16", "fp8", "int8"]])
def test_convolutions_read_their_format_and_no_weight_is_widened_on_each_run(values, converters):
    converter = converters("cnn")
    route = converter.in_turn(values)
    engine = compiled(converter, route)
    expected = {node: READS[value] for name, value in route.items() for node in converter.regions[name].nodes}
    for node, only_cast in {"/up/ConvTranspose": ("Int8", "FP8"), "/stem/Conv": ("FP8",)}.items():
        if expected[node] in only_cast:
            expected[node] = "Half"
    if values == ["bf16"]:
        expected["/up/ConvTranspose"] = "Float"
    assert {node: heavy_layer(engine, node)["Inputs"][0]["Datatype"] for node in expected} == expected
    assert all(layer["Inputs"] for layer in engine.layers)


def test_smoothing_and_the_edges_between_half_regions_add_no_layer(converters, tmp_path):
    converter = converters("encoder")
    plain = networks.encoder(tmp_path / "m.onnx", length=32, head_size=64)
    unsmoothed = compile_model(networks.converted(plain, ["int8"], networks.samples(plain, count=1)))
    smoothed = compiled(converter, converter.in_turn(["int8"]))
    assert len(smoothed.layers) == len(unsmoothed.layers) and not smoothed.conversions
    assert not compiled(converter, converter.in_turn(["fp16", "w8"])).conversions


def test_a_layer_that_only_converts_is_counted(tmp_path):
    text = "g (float[32,64] x) => (float[32,64] y) { y = MatMul(x, w) }"
    model = steps.parsed(tmp_path, text, w=(64, 64))
    assert compile_model(networks.converted(model, ["int8"], networks.samples(model, count=1))).conversions


def test_quantisers_from_training_are_kept_with_fp16_around_them(tmp_path):
    model = networks.trained_cnn(tmp_path / "m.onnx")
    samples = networks.samples(model, count=2)
    converted = networks.converted(model, ["fp16"], samples)
    engine = compile_model(converted)
    for node in ("first", "second", "head"):
        assert heavy_layer(engine, node)["Inputs"][0]["Datatype"] == "Int8"
    assert len(engine.layers) <= len(compile_model(model).layers)
    inferred = onnx.shape_inference.infer_shapes(onnx.load(converted), strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in inferred.value_info}
    for node in inferred.node:
        if node.op_type in ("Conv", "MatMul", "Sigmoid", "Mul", "Add", "Relu"):
            assert types[node.output[0]] == onnx.TensorProto.FLOAT16
    expected, found = (reference_runner(path)(samples[0])["y"] for path in (model, converted))
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


def test_the_probes_of_calibration_build(tmp_path, monkeypatch):
    """They go to the back end where ONNX Runtime cannot run a model."""
    model = networks.encoder(tmp_path / "m.onnx")
    built = []

    def refuse(graph):
        raise EngineError("No such operator.")

    def build_and_run(graph):
        built.append(
            compile_model(graph, {"x": [(1, 1, 64), (1, 32, 64), (1, 64, 64)], "mask": [(1, 1), (1, 32), (1, 64)]})
        )
        return reference_runner(graph)

    monkeypatch.setattr("tuner.precision.calibration.reference_runner", refuse)
    (tmp_path / "prepared").mkdir()
    samples = networks.samples(model, count=1)
    calibrated = CalibratedModel(
        steps.listing(model, steps.TRT), ["int8"], samples.copy, tmp_path / "prepared", Target((), build_and_run)
    )
    assert len(built) == 1 and not calibrated.plan.refusals
