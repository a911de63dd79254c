import re

import onnx
import pytest

import routes
from routes.expression import literal_names
from tests.tuner.backends.ort import models
from tests.tuner.precision.steps import ORT, TRT, listed, listing, parsed, prepare
from tuner.core.errors import TunerError
from tuner.precision.conversion import write_model
from tuner.precision.region import original_node, with_named


def names(model, traits=ORT):
    return [name.removeprefix("-precision:") for name in listed(model, traits)]


def first(model, traits):
    return next(iter(listed(model, traits).values()))


def test_a_transformer_is_split_by_role_and_depth(tmp_path):
    assert names(models.transformer(tmp_path / "m.onnx", layers=6)) == [
        "attention.self:0_2",
        "attention.self:3_5",
        "attention.output.dense:0_5",
        "intermediate.dense:0_2",
        "intermediate.dense:3_5",
        "output.dense:0_2",
        "output.dense:3_5",
    ]


def test_without_node_names_a_role_is_called_by_its_shape(tmp_path):
    found = names(models.transformer(tmp_path / "m.onnx", layers=1, named=False))
    assert found == ["matmul_32x96", "matmul_32x32", "matmul_32x128", "matmul_128x32"]


def test_convolutions_are_split_between_blocks(tmp_path):
    knobs = listed(models.residual(tmp_path / "m.onnx"), ORT)
    assert [name.removeprefix("-precision:") for name in knobs] == [
        *(f"convs:{n}" for n in ("0", *(f"{at}_{at + 1}" for at in range(1, 13, 2)))),
        "matmul_16x10",
    ]
    assert [knob.summary.split(",")[0] for knob in knobs.values()] == ["1 Conv", *["2 Conv"] * 6, "1 Gemm"]


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_a_small_model_has_a_region_for_each_operator(count, tmp_path):
    assert len(names(models.chain(tmp_path / "m.onnx", widths=(8,) * (count + 1)))) == count


def test_products_of_one_input_are_parted_where_regions_would_be_too_few(tmp_path):
    net = models.Net()
    net.node("Sum", *(net.node("MatMul", "x", net.weight(8, 8)) for _ in range(4)), output="y")
    assert len(names(net.save(tmp_path / "m.onnx", {"x": [1, 8]}, {"y": [1, 8]}))) == 4


def check_split(model):
    knobs = listed(model, ORT)
    assert 4 <= len(knobs) <= 16
    assert all(re.fullmatch(r"-precision:[A-Za-z0-9_.:]+", name) for name in knobs)
    routes.parse(" ".join(f"{name}=[keep|int8]" for name in knobs), routes.Knobs(each.knob for each in knobs.values()))
    return sum(
        int(number) for knob in knobs.values() for number in re.findall(r"(\d+) (?:Conv|Gemm|MatMul)", knob.summary)
    )


@pytest.mark.parametrize("model", sorted(models.LIGHT.glob("*.onnx")), ids=lambda path: path.stem)
def test_the_light_cnns(model):
    assert check_split(model) >= models.operators(model).count("Conv")


def test_every_operator_of_a_deep_or_irregular_model_is_in_one_region(tmp_path):
    assert check_split(models.transformer(tmp_path / "deep.onnx", layers=24)) == 24 * 6
    assert check_split(models.chain(tmp_path / "irregular.onnx", widths=range(2, 43))) == 40


@pytest.mark.parametrize("name", ["/a b=[c|d]/é\x1b/{}/MatMul", "/same/{}/MatMul", "/conv/x", "same", "/0/1/x"])
def test_awkward_node_names(name, tmp_path):
    model = onnx.load(models.chain(tmp_path / "m.onnx", widths=(2, 3, 4, 5, 6)))
    for number, node in enumerate(model.graph.node):
        node.name = name.format(number)
    onnx.save(model, tmp_path / "m.onnx")
    assert check_split(tmp_path / "m.onnx") == 4


def test_a_region_offers_the_formats_that_its_back_end_has_for_its_operators(tmp_path):
    product, convolution = models.chain(tmp_path / "m.onnx"), models.residual(tmp_path / "c.onnx")
    assert first(product, ORT).formats == ("int8", "int8_fast", "int8_token", "w8", "w8_fast", "w4", "w4_fast")
    assert first(product, TRT).formats == ("fp16", "bf16", "int8", "fp8", "fp4", "w8", "w4")
    assert first(convolution, ORT).formats == ("int8",)
    assert first(convolution, TRT).formats == ("fp16", "bf16", "int8", "fp8")


@pytest.mark.parametrize("traits", [ORT, TRT], ids=["onnxruntime", "tensorrt"])
def test_what_is_already_quantised_is_left_out_and_said_to_be(traits, convert, tmp_path):
    converted = listing(convert(models.chain(tmp_path / "m.onnx"), traits), traits)
    assert not converted.regions and "4 MatMul" in converted.why_none() and "already quantised" in converted.why_none()


def test_a_half_converted_model_converts_again(convert, tmp_path):
    assert not names(convert(convert(models.residual(tmp_path / "m.onnx"), values=("int8", "keep"))))


def test_a_product_of_two_inputs_has_nothing_to_convert(tmp_path):
    net = models.Net()
    net.node("MatMul", "x", "x", output="y")
    found = listing(net.save(tmp_path / "m.onnx", {"x": [2, 2]}, {"y": [2, 2]}))
    assert not found.regions and "it has only 1 MatMul whose weights depend on the inputs" in found.why_none()


def test_a_recurrent_layer_beside_regions_is_said_to_stay_in_float(tmp_path):
    net = models.Net()
    hidden = net.node("GRU", "x", net.weight(1, 96, 32), net.weight(1, 96, 32), hidden_size=32, name="memory")
    net.node("MatMul", hidden, net.weight(32, 32), output="y")
    found = listing(net.save(tmp_path / "m.onnx", {"x": [5, 1, 32]}, {"y": [5, 1, 1, 32]}))
    assert found.regions and found.notes == ["No format converts a recurrent layer, so these stay in float: memory."]


def test_convolutions_are_cut_by_work_and_not_by_weights(tmp_path):
    """As in a vocoder, the last layers have few weights and most of the positions."""
    net, x = models.Net(), "x"
    for _ in range(24):
        x = net.node("Conv", x, net.weight(32, 32, 3), pads=[1, 1])
    x = net.node("ConvTranspose", x, net.weight(32, 8, 256), strides=[256])
    for _ in range(12):
        x = net.node("Conv", x, net.weight(8, 8, 3), pads=[1, 1])
    regions = listed(net.save(tmp_path / "m.onnx", {"x": [1, 32, "t"]}, {x: [1, 8, "s"]})).values()
    assert max(region.share for region in regions) < 0.17 and sum(len(region.nodes) for region in regions) == 37
    assert sum(region.nodes[0] in {f"Conv_{number}" for number in range(24)} for region in regions) <= 2


def test_every_operator_has_a_region_of_its_own_that_is_a_knob_once_named(tmp_path):
    regions = listing(models.transformer(tmp_path / "m.onnx", layers=6)).regions
    assert len({region.nodes for region in regions.values() if len(region.nodes) == 1}) == 36
    knobs = routes.Knobs(region.knob for region in regions.values() if region.is_listed)
    for expression, added in {
        "-precision:.*=int8": [],
        "-precision:.*=int8 -precision:output.dense:4=keep": ["-precision:output.dense:4"],
        r"-precision:attention.self:0\..=w8": [f"-precision:attention.self:0.{index}" for index in range(3)],
    }.items():
        assert list(with_named(knobs, regions.values(), literal_names(expression))) == [*knobs, *added]


def test_a_part_overrules_the_region_that_holds_it(new_folder, tmp_path):
    model, folder = models.transformer(tmp_path / "m.onnx", layers=6), new_folder()
    prepare(model, ORT, [], folder)
    route = {"-precision:output.dense:4": "keep", "-precision:output.dense:3_5": "int8"}
    nodes = onnx.load(write_model(model, folder, ORT, route, new_folder())).graph.node
    converted = [original_node(node.name) for node in nodes if node.op_type == "MatMulInteger"]
    assert converted == [f"/encoder/layer.{layer}/output/dense/MatMul" for layer in (3, 5)]


DECIDERS = {
    "length": "b = Abs(a)  c = Ceil(b)  n = ReduceSum<keepdims=0>(c)  z = Range(zero, n, one)",
    "selection": "b = Greater(a, one)  i = NonZero(b)  c = Cast<to=1>(i)  z = Reshape(c, flat)",
    "slice": "b = ReduceMax<keepdims=0>(a)  c = Cast<to=7>(b)  n = Reshape(c, flat)  f = Reshape(x, flat)  "
    "z = Slice(f, n, flat)",
    "branch": "b = ReduceSum<keepdims=0>(a)  c = Greater(b, one)  z = If(c) <then_branch = t () => (float[n] p) "
    "{ p = Reshape(x, flat) }, else_branch = e () => (float[n] q) { q = Reshape(one, flat) }>",
}


@pytest.mark.parametrize("kind", DECIDERS)
def test_a_layer_that_decides_a_shape_stays_in_float(kind, tmp_path):
    text = f"""g (float[8,64] x) => (float[t] z, float[8,64] y)
        <float zero = {{0}}, float one = {{1}}, int64[1] flat = {{-1}}> {{
        a = MatMul(x, w)  {DECIDERS[kind]}  h = MatMul(a, v)  s = Shape(h)  y = Reshape(h, s) }}"""
    found = listing(parsed(tmp_path, text, w=(64, 64), v=(64, 64)))
    assert [len(region.nodes) for region in found.regions.values() if region.is_listed] == [1]
    assert not any("MatMul_0" in region.nodes for region in found.regions.values())
    assert "stay in float: MatMul_0" in found.notes[0]


def test_a_model_in_which_everything_decides_a_shape_keeps_its_regions(tmp_path):
    text = f"""g (float[8,64] x) => (float[t] z) <float one = {{1}}, int64[1] flat = {{-1}}> {{
        a = MatMul(x, w)  {DECIDERS["selection"]} }}"""
    found = listing(parsed(tmp_path, text, w=(64, 64)))
    assert len(found.regions) == 1 and "--accuracyFunction" in found.notes[0]


def test_a_corrupt_model(tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"\xff" * 20)
    with pytest.raises(TunerError, match="Cannot read the model"):
        names(tmp_path / "m.onnx")
