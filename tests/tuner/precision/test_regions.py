import re

import onnx
import pytest

import routes
from tests.tuner.backends.ort import models
from tests.tuner.precision.traits import ORT, TRT
from tuner import precision
from tuner.core.errors import TunerError


def names(model, traits=ORT):
    return [name.removeprefix("-precision:") for name in precision.knobs(model, traits)]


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
    knobs = precision.knobs(models.residual(tmp_path / "m.onnx"), ORT)
    assert [name.removeprefix("-precision:") for name in knobs] == [*(f"conv:{n}" for n in range(7)), "matmul_16x10"]
    assert [knob.help.split(",")[0] for knob in knobs.values()] == ["1 Conv", *["2 Conv"] * 6, "1 Gemm"]


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_a_small_model_has_a_region_for_each_operator(count, tmp_path):
    assert len(names(models.chain(tmp_path / "m.onnx", widths=(8,) * (count + 1)))) == count


def test_products_of_one_input_are_parted_where_regions_would_be_too_few(tmp_path):
    net = models.Net()
    net.node("Sum", *(net.node("MatMul", "x", net.weight(8, 8)) for _ in range(4)), output="y")
    assert len(names(net.save(tmp_path / "m.onnx", {"x": [1, 8]}, {"y": [1, 8]}))) == 4


def check_split(model):
    knobs = precision.knobs(model, ORT)
    assert 4 <= len(knobs) <= 16
    assert all(re.fullmatch(r"-precision:[A-Za-z0-9_.:]+", name) for name in knobs)
    routes.parse(" ".join(f"{name}=[keep|int8]" for name in knobs), knobs)
    return sum(
        int(number) for knob in knobs.values() for number in re.findall(r"(\d+) (?:Conv|Gemm|MatMul)", knob.help)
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


def test_values_depend_on_the_back_end(tmp_path):
    model = models.chain(tmp_path / "m.onnx")
    for traits, values in [(ORT, ("keep", "int8")), (TRT, ("keep", "fp16", "int8"))]:
        assert {(knob.values, knob.default) for knob in precision.knobs(model, traits).values()} == {(values, "keep")}


@pytest.mark.parametrize("traits", [ORT, TRT], ids=["onnxruntime", "tensorrt"])
def test_what_is_already_quantised_is_left_out(traits, convert, tmp_path):
    model = models.residual(tmp_path / "m.onnx")
    assert not names(convert(model, traits), traits)
    half_done = convert(model, traits, ("int8", "keep"))
    assert not names(convert(half_done, traits), traits)


def test_a_product_of_two_inputs_has_nothing_to_convert(tmp_path):
    net = models.Net()
    net.node("MatMul", "x", "x", output="y")
    assert not names(net.save(tmp_path / "m.onnx", {"x": [2, 2]}, {"y": [2, 2]}))


def test_a_corrupt_model(tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"\xff" * 20)
    with pytest.raises(TunerError, match="Cannot read the model"):
        names(tmp_path / "m.onnx")
