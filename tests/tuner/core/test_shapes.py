import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.core.errors import TunerError
from tuner.core.shapes import allows, example_flag, format_shapes, parse_shapes
from tuner.core.tensors import TensorSpec

SEEDED = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def spec(name, *dims, **options):
    return TensorSpec(name, "int32", dims, **options)


def parse(text, *inputs):
    return parse_shapes(text, "--shapes", inputs or [spec("x", "n", 4)])


@pytest.mark.parametrize(
    "text", ["x:2x4", "x:[2,4]", "x: [2, 4] ", "x:2X4", "x:2×4", "'x':2x4", "2x4", "*:2x4", "x:2x4,"]
)
def test_every_spelling_of_a_shape_is_read(text):
    assert parse(text) == {"x": (2, 4)}


@pytest.mark.parametrize("text", ["x:1x", "x:-1x4", "x:1x4x1", "x:1x5", "x:", "x:1.5x4", "x:[1,4", "x:scalar", "x:Nx4"])
def test_a_bad_shape_is_quoted_beside_a_right_one(text):
    with pytest.raises(TunerError) as caught:
        parse(text)
    assert text in str(caught.value)
    assert "--shapes=x:1x4" in str(caught.value)


def test_a_static_input_takes_its_own_shape_only():
    assert parse("x:1x4", spec("x", 1, 4)) == {}
    with pytest.raises(TunerError, match=r"is \[1, 4\]"):
        parse("x:2x4", spec("x", 1, 4))


def test_an_unknown_name_is_refused_with_the_real_ones():
    with pytest.raises(TunerError, match=r"'input'.*Its inputs are: 'x'"):
        parse("input:1x4")


@pytest.mark.parametrize("text", ["onnx::Conv_1:2x4", "'onnx::Conv_1':2x4", '"onnx::Conv_1":[2,4]'])
def test_names_may_hold_colons(text):
    assert parse(text, spec("onnx::Conv_1", "n", 4)) == {"onnx::Conv_1": (2, 4)}


def test_an_exact_name_overrides_a_wildcard_which_skips_static_inputs():
    inputs = [spec("past.0.key", "n"), spec("past.1.key", "n"), spec("past.2.key", 7), spec("other", "n")]
    assert parse("past.1.key:3,past.*.key:2", *inputs) == {"past.0.key": (2,), "past.1.key": (3,)}


@pytest.mark.parametrize(("text", "words"), [("x:1x4,x:2x4", "twice"), ("y*:1x4", "not an input"), ("'x:1", "quote")])
def test_senseless_lists_are_refused(text, words):
    with pytest.raises(TunerError, match=words):
        parse(text)


def test_a_shape_input_takes_its_values():
    target = spec("to", 3, is_shape=True)
    assert parse("to:-1x5x6", target) == {"to": (-1, 5, 6)}
    for text, words in [("to:3", "its 3 values"), ("to:1x1x9999999999", "int32")]:
        with pytest.raises(TunerError, match=words):
            parse(text, target)


def test_the_example_flag_survives_a_shell():
    inputs = [spec("a,b $x", "batch", "seq"), spec("it's", "seq_len", 3)]
    (flag,) = shlex.split(example_flag("--shapes", inputs))
    assert parse(flag.removeprefix("--shapes="), *inputs) == {"a,b $x": (1, 128), "it's": (128, 3)}


@SEEDED
@given(st.dictionaries(st.text("ab:,*[] 'é/.", min_size=1), st.lists(st.integers(0, 10**9), max_size=5).map(tuple)))
def test_written_shapes_read_back(shapes):
    inputs = [TensorSpec(name, "float32", None) for name in shapes]
    assert parse_shapes(format_shapes(shapes), "--shapes", inputs) == shapes


@SEEDED
@given(st.one_of(st.text(), st.lists(st.sampled_from([*"x:,*[]'- 14²", "x:", "x4", "9" * 30, "scalar"])).map("".join)))
def test_any_text_gives_valid_shapes_or_our_error(text):
    try:
        shapes = parse(text)
    except TunerError as error:
        assert len(str(error)) < 2000
    else:
        assert all(allows(spec("x", "n", 4), shape) and min(shape) >= 0 for shape in shapes.values())
