import tracemalloc

import numpy as np
import pytest
from onnx import TensorProto

from tests.tuner.data.samples.cases import (
    TYPES,
    node,
    parse_model,
    prepare,
    ramp,
    refusal,
    save_model,
    two_outputs,
    unary,
)
from tuner.core.errors import TunerError
from tuner.data.samples.prepare import check_shape_flags
from tuner.graph.model import read_interface
from tuner.settings import Settings

INDICES = ("int64", [200])


def test_the_seed_decides_the_values(tmp_path):
    model = unary(tmp_path, [100])
    first, again, other = (prepare(model, seed=seed).inputs()["x"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert -1 <= first.min() < -0.5 < 0.5 < first.max() <= 1


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_is_generated(tmp_path, dtype):
    for dims in ([], [2, 0], [50]):
        values = prepare(unary(tmp_path, dims, "Plugin", dtype=dtype), skipInference=True).inputs()["x"]
        assert (values.dtype.name, values.shape) == (dtype, tuple(dims))
    assert len(set(values.tolist())) > 1


def test_a_text_encoder_gets_whole_tables_and_a_full_mask(tmp_path):
    nodes = [
        node("Identity", ["ids"], ["moved"]),
        node("Gather", ["words", "moved"], ["word"]),
        node("Gather", ["kinds", "types"], ["kind"]),
        node("Cast", ["attention_mask"], ["mask"], to=TensorProto.FLOAT),
        node("Sum", ["word", "kind", "mask"], ["y"]),
    ]
    inputs = dict.fromkeys(["ids", "types", "attention_mask"], INDICES)
    sample = prepare(save_model(tmp_path, nodes, inputs, {"y": [200]}, {"words": ramp(9), "kinds": ramp(2)})).inputs()
    assert [set(values) for values in sample.values()] == [set(range(9)), {0, 1}, {1}]


def test_indices_into_an_input_follow_its_shape(tmp_path):
    model = save_model(tmp_path, [node("Gather", ["x", "at"], ["y"])], {"x": ["n"], "at": INDICES}, {"y": [200]})
    prepared = prepare(model, minShapes="x:1", maxShapes="x:5")
    assert [prepared.inputs(index)["at"].max() for index in (0, 1)] == [4, 0]


def test_an_index_that_is_computed_stays_small(tmp_path):
    nodes = [node("Add", ["at", "two"], ["shifted"]), node("Gather", ["table", "shifted"], ["y"])]
    model = save_model(tmp_path, nodes, {"at": INDICES}, {"y": [200]}, {"two": 2, "table": ramp(4)})
    assert set(prepare(model).inputs()["at"]) == {0, 1}


@pytest.mark.parametrize(
    ("inputs", "nodes", "largest"),
    [
        ("float[3,2,8,8] x, float[60,4] b, int64[60] at", "y = RoiAlign(x, b, at)", 2),
        ("float[1,2,8,8] x, float[60,4] b, int64[60] at", "f = Relu(x)  y = RoiAlign(f, b, at)", 0),
        ("float[1,5] x, int64[60] at", "t = Transpose(x)  y = Gather(t, at)", 4),
        ("float[5,1] x, int64[60] at", "t = Transpose(x)  y = Gather(t, at)", 0),
        ("float[4,3,1] x, int64[60,2] at", "y = GatherND(x, at)", 2),
        ("float[60,1] x, int64[60] at", "y = NegativeLogLikelihoodLoss(x, at)", 0),
        ("float[60,7] x, int64[60] at", "y = SoftmaxCrossEntropyLoss(x, at)", 6),
        ("float[1,60] x, int64[60] at", "y = ReverseSequence(x, at)", 1),
        ("float[1] x, int64[60] at", "twice = Add(at, at)  y = Gather(x, twice)", 0),
        ("float[4] x, int64[60] at", "f = Cast<to=1>(at)  i = Cast<to=7>(f)  y = Gather(x, i)", 0),
        ("float[4] x, int64 at", "y = CumSum(x, at)", 0),
    ],
)
def test_indices_are_valid_for_whatever_reads_them(tmp_path, inputs, nodes, largest):
    model = parse_model(tmp_path, f"g ({inputs}) => (float[] y) {{ {nodes} }}")
    prepared = prepare(model, backend="onnxruntime")
    assert (prepared.inputs()["at"].max(), prepared.plan.reference) == (largest, "onnxruntime")


def test_no_place_is_scattered_to_twice(tmp_path):
    graph = "g (float[20] x, int64[20] at, float[20] new) => (float[20] y) { y = ScatterElements(x, at, new) }"
    assert sorted(prepare(parse_model(tmp_path, graph)).inputs()["at"]) == list(range(20))


@pytest.mark.parametrize(
    ("graph", "shapes", "words"),
    [
        ("(float[n,1] x) => (float[n,9999999] y) { y = Plugin(x) }", "x:9000000x1", "for its inputs and outputs"),
        (
            "(float[n,1] x) => (float y) { t = Transpose(x)  all = Mul(x, t)  y = ReduceSum<keepdims=0>(all) }",
            "x:9000000x1",
            "'all' is 9000000x9000000",
        ),
        ("(float[n] x, float[512] p) => (float[n] y) { y = Add(x, p) }", "x:90000000", "The model cannot take"),
    ],
)
def test_huge_shapes_are_refused_from_arithmetic(tmp_path, graph, shapes, words):
    model = parse_model(tmp_path, f"g {graph}")
    tracemalloc.start()
    try:
        assert words in refusal(model, shapes=shapes, backend="onnxruntime")
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("opset", "unsqueeze"), [(11, "Unsqueeze<axes=[0]>(n)"), (17, "Unsqueeze(n, z)")])
def test_computed_shapes_are_followed_in_any_opset(tmp_path, opset, unsqueeze):
    graph = f"""g (float[n] x, float[99999] p) => (float[n] y) <int64[1] z = {{0}}> {{
        n = Size(x)  end = {unsqueeze}  q = Slice(p, z, end)  y = Add(x, q) }}"""
    model = parse_model(tmp_path, graph, opset)
    assert prepare(model, shapes="x:99999", dryRun=True).shapes == ["x:99999"]
    assert "would be given [100000] and [99999]" in refusal(model, shapes="x:100000", dryRun=True)


def test_huge_flags_are_refused_without_the_model(tmp_path):
    interface = read_interface(unary(tmp_path))
    check_shape_flags(Settings(shapes="x:9x4"), interface)
    with pytest.raises(TunerError, match="limit of 4 GiB"):
        check_shape_flags(Settings(max_shapes="x:9000000000x4"), interface)


def test_divisors_and_counts_are_not_zero(tmp_path):
    nodes = [node("Div", ["a", "b"], ["c"]), node("TopK", ["c", "k"], ["y", "where"])]
    inputs = {"a": ("int64", [2000]), "b": ("int64", [2000]), "k": ("int64", [1])}
    sample = prepare(save_model(tmp_path, nodes, inputs, {"y": ("int64", [None])})).inputs()
    assert (sample["b"].min(), sample["k"].item()) == (1, 1)


def test_lengths_images_and_padding_masks(tmp_path):
    inputs = {
        "image": ("uint8", ["batch", "time"]),
        "input_lengths": ("int64", ["batch"]),
        "key_padding_mask": ("bool", [3]),
    }
    model = save_model(tmp_path, [node("Cast", ["image"], ["y"], to=TensorProto.FLOAT)], inputs, {"y": None})
    sample = prepare(model, shapes="image:2x900").inputs()
    assert (sample["image"].max(), list(sample["input_lengths"])) == (255, [900, 900])
    assert not sample["key_padding_mask"].any()


def test_shapes_that_the_model_cannot_run_are_refused(tmp_path):
    message = refusal(two_outputs(tmp_path, ["batch", "seq"]), shapes="a:1x3,b:1x5")
    assert "a:1x3,b:1x5" in message
    assert "Check the shape flags" in message


@pytest.mark.parametrize("largest", ["x:300000000x4", "x:999999999999999999x4"])
def test_a_tensor_past_the_limit_is_refused_before_any_is_made(tmp_path, largest):
    model = unary(tmp_path)
    tracemalloc.start()
    try:
        assert "limit of 4 GiB" in refusal(model, optShapes="x:10000000x4", maxShapes=largest)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
