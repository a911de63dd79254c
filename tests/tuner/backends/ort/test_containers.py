"""Sequences, maps and optional values: plain tensors inside the tuner, and the model's own types outside."""

import numpy as np
import onnxruntime as ort
import pytest

import tuner
from tests.tuner.backends.ort import models
from tuner.backends.reference import reference_runner
from tuner.core.errors import EngineError
from tuner.graph.model import read_interface

CLASSIFIER = """g (float[N,3] x) => (seq(map(%s, float[])) y) { p = Softmax(x)  y = ai.onnx.ml.ZipMap<%s>(p) }"""
SPLIT = "g (float[5] x) => (seq(float[?]) y) <int64[2] sizes = {%s}> { y = SplitToSequence(x, sizes) }"
JOIN = "g (seq(float[?,2]) x) => (float[?,2] y) { y = ConcatFromSequence<axis=0>(x) }"
WORDS = """g (map(string, float[]) x) => (float[1,2] y) {
    y = ai.onnx.ml.DictVectorizer<string_vocabulary=["b", "a"]>(x) }"""
OPTIONAL = "g (optional(float[2]) x) => (optional(float[2]) y) { y = Identity(x) }"
BY_NUMBER = CLASSIFIER % ("int64", "classlabels_int64s=[7, 1, 3]")
ROWS = np.log(np.array([[0.5, 0.25, 0.25], [0.125, 0.125, 0.75]], np.float32))


@pytest.fixture
def run(tmp_path):
    def plainly(text, **inputs):
        model = models.parsed(tmp_path / "m.onnx", text)
        outputs = reference_runner(model)(inputs)
        assert list(outputs) == [spec.name for spec in read_interface(model).outputs]
        return outputs

    return plainly


@pytest.mark.parametrize(
    ("text", "keys"),
    [(BY_NUMBER, "[1, 3, 7]"), (CLASSIFIER % ("string", 'classlabels_strings=["z", "a", "b"]'), '["a", "b", "z"]')],
)
def test_a_zipmap_is_rows_by_classes_in_the_order_of_its_keys(text, keys, run):
    outputs = run(text, x=ROWS)
    np.testing.assert_allclose(outputs["y"], np.exp(ROWS)[:, [1, 2, 0]], rtol=1e-5)
    assert (outputs["y"].dtype, outputs["y.keys"].item()) == (np.float32, keys)


def test_a_sequence_split_elsewhere_differs_in_its_shapes(run):
    x = np.arange(5, dtype=np.float32)
    first, second = run(SPLIT % "2, 3", x=x), run(SPLIT % "3, 2", x=x)
    assert first["y"].tolist() == second["y"].tolist() == x.tolist()
    assert (first["y.shapes"].item(), second["y.shapes"].item()) == ("[[2], [3]]", "[[3], [2]]")


def test_a_sequence_input_is_its_items_stacked_and_padded_with_nan(run):
    x = np.array([[[1, 2], [3, 4]], [[5, np.nan], [np.nan, np.nan]]], np.float32)
    np.testing.assert_array_equal(run(JOIN, x=x)["y"], [[1, 2], [3, 4], [5, np.nan]])


def test_a_map_input_is_its_values_in_the_order_of_the_vocabulary(run):
    assert run(WORDS, x=np.array([1, 2], np.float32))["y"].tolist() == [[1, 2]]
    with pytest.raises(EngineError):
        run(WORDS, x=np.ones(3, np.float32))


def test_an_absent_optional_output_is_empty(run):
    assert run(OPTIONAL, x=np.ones(2, np.float32))["y"].tolist() == [1, 1]
    assert run("g () => (optional(float[2]) y) { y = Optional<type=float[2]>() }")["y"].shape == (0,)


def test_a_type_that_the_runtime_cannot_return_beside_a_sequence_is_named(run):
    with pytest.raises(EngineError, match=r"'y' as a tensor\(bfloat16\)"):
        run("g (seq(float[2]) x) => (bfloat16[?] y) { a = ConcatFromSequence<axis=0>(x)  y = Cast<to=16>(a) }")


@pytest.mark.usefixtures("warm_workers")
@pytest.mark.parametrize(
    ("text", "shapes", "value"),
    [
        (BY_NUMBER, None, ROWS),
        (SPLIT % "2, 3", None, np.arange(5, dtype=np.float32)),
        (JOIN, "x:3x4x2", [np.ones((1, 2), np.float32), np.zeros((3, 2), np.float32)]),
        (WORDS, None, {"a": 2.0}),
        (OPTIONAL, None, None),
    ],
    ids=["zipmap", "sequence out", "sequence in", "map in", "optional"],
)
def test_a_tuned_engine_keeps_the_models_own_types(text, shapes, value, tmp_path):
    model, engine = models.parsed(tmp_path / "m.onnx", text), tmp_path / "e.onnx"
    quick = {"backend": "onnxruntime", "duration": 0, "warm_up": 0, "iterations": 1}
    tuner.tune(model, set_build_route="-ort:threads=1", shapes=shapes, save_engine=engine, **quick)
    expected = ort.InferenceSession(model).run(None, {"x": value})
    np.testing.assert_equal(ort.InferenceSession(engine).run(None, {"x": value}), expected)
    np.testing.assert_equal(tuner.load_engine(engine)({"x": value}), {"y": expected[0]})
