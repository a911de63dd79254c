import pytest

from tuner.backends.protocol import Layer
from tuner.measure.layers import compare
from tuner.subject.sections import shares_by_section


def block(number, *groups):
    return [Layer(tuple(f"{node}{number}" for node in nodes), kind, "", ms) for nodes, kind, ms in groups]


def test_places_that_changed_alike_are_one_change_and_the_largest_comes_first():
    default = [layer for at in range(3) for layer in block(at, ("m", "MatMul", 2), ("a", "Add", 1), ("r", "Relu", 1))]
    winner = [layer for at in range(3) for layer in block(at, ("ma", "Gemm", 2), ("r", "Relu", 5))]
    fused, added = compare(default, [Layer((), "Reformat", "", 0.5), *winner])
    assert (fused.before, fused.after, fused.places, fused.before_ms, fused.after_ms) == (
        "Add + MatMul",
        "Gemm",
        3,
        9,
        6,
    )
    assert (added.before, added.after, added.nodes) == ("nothing", "Reformat", ())


def test_an_engine_without_times_is_still_compared():
    [change] = compare([Layer(("c",), "Conv", "a")], [Layer(("c",), "Conv", "b")])
    assert (change.before, change.after, change.after_ms) == ("Conv (a)", "Conv (b)", None)


def test_a_layer_that_the_compiler_added_counts_with_the_part_that_it_serves():
    layers = [Layer((), "Quantize", "", 1), Layer(("m",), "MatMul", "", 2), Layer(("n",), "Gemm", "", 4)]
    shares = shares_by_section([*layers, Layer((), "Cast", "", 3)], {"m": "first", "n": "second"})
    assert shares == pytest.approx({"first": 0.3, "second": 0.7})
