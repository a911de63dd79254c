import numpy as np
import pytest

from tests.tuner.data.samples.cases import decoder, node, prepare, ramp, save_model
from tuner.core.shapes import parse_shapes
from tuner.data.samples.mix import MAX_MIX, traffic_mix
from tuner.graph.model import read_interface

EXPORTED = ("sequence_length", "past_sequence_length", "total_sequence_length")


def lengths(prepared, end):
    profile = prepared.plan.profiles[0]
    return tuple(getattr(profile[name], end)[1] for name in ("x", "past.0.key", "mask"))


def test_a_few_shapes_are_timed_as_often_as_they_occur(tmp_path):
    plan = prepare(decoder(tmp_path, [(9, 0), (1, 9), (1, 9), (1, 9)]), loadInputs="in").plan
    assert (plan.mix, plan.timed) == (((1, 0.75), (0, 0.25)), 1)


@pytest.mark.parametrize("seed", range(5))
def test_the_mix_estimates_the_mean_time_of_mixed_lengths(seed):
    sizes = np.random.default_rng(seed).lognormal(3, 0.7, 300).astype(int) + 1
    times = 3 + 0.3 * sizes + 0.001 * sizes**2
    mix = traffic_mix({at: {"ids": (1, int(size))} for at, size in enumerate(sizes)})
    assert (len(mix), sum(weight for _, weight in mix)) == (MAX_MIX, pytest.approx(1))
    assert sum(times[at] * weight for at, weight in mix) == pytest.approx(times.mean(), rel=0.03)
    assert np.percentile(sizes, 20) <= sizes[mix[0][0]] <= np.percentile(sizes, 80)


def test_one_prefill_is_not_lost_among_many_decode_steps():
    calls = [(200, 0), *((1, past) for past in range(200, 700))]
    mix = dict(traffic_mix({at: {"x": (1, s), "past": (1, 12, p, 64)} for at, (s, p) in enumerate(calls)}))
    assert mix[0] == pytest.approx(1 / len(calls))
    assert len(mix) == MAX_MIX


@pytest.mark.parametrize("flag", ["shapes", "optShapes"])
def test_a_flag_that_names_a_shape_replaces_the_mix(tmp_path, flag):
    prepared = prepare(decoder(tmp_path, [(1, 4), (1, 5), (1, 6), (4, 0)]), loadInputs="in", **{flag: "x:1x4x8"})
    assert (prepared.plan.mix, lengths(prepared, "opt")) == (((3, 1.0),), (4, 0, 4))


def test_inferred_bounds_are_calls_that_can_be_made(tmp_path):
    model = decoder(tmp_path, [(1, 4), (4, 0)])
    prepared = prepare(model, loadInputs="in")
    assert (lengths(prepared, "min"), lengths(prepared, "max")) == ((1, 0, 1), (4, 4, 8))
    assert lengths(prepare(model, loadInputs="in", maxShapes="past.*:1x100x8"), "max") == (4, 100, 104)
    assert lengths(prepare(model, loadInputs="in", maxShapes="mask:1x64x1"), "max") == (4, 60, 64)
    made = prepare(model, loadInputs="in", shapes="x:1x2x8,past.*:1x7x8")
    assert (made.inputs(made.plan.timed)["mask"].shape, lengths(made, "max")) == ((1, 9, 1), (4, 7, 11))


@pytest.mark.parametrize("names", [EXPORTED, (*EXPORTED[:2], "past_sequence_length + 1"), ("s", "p", "p + s")])
def test_a_total_length_follows_from_its_name(tmp_path, names):
    model = decoder(tmp_path, [], lengths=names)
    prepared = prepare(model, optShapes="x:1x2x8,past.*:1x5x8", maxShapes="x:1x16x8", minShapes="past.*:1x0x8")
    assert [lengths(prepared, end) for end in ("min", "opt", "max")] == [(2, 0, 2), (2, 5, 7), (16, 5, 21)]


def test_a_size_that_is_a_product_is_bounded_by_the_product(tmp_path):
    nodes = [node("Flatten", ["image"], ["flat"], axis=0), node("Mul", ["flat", "weights"], ["y"])]
    model = save_model(tmp_path, nodes, {"image": ["h", "w"], "weights": [1, "n"]}, {"y": [1, "n"]})
    for name, (h, w) in {"a": (2, 5), "b": (4, 3)}.items():
        np.savez(tmp_path / name, image=ramp(h, w), weights=ramp(1, h * w))
    bounds = prepare(model, loadInputs=["a.npz", "b.npz"]).plan.profiles[0]["weights"]
    assert (bounds.min, bounds.max) == ((1, 6), (1, 20))


def test_notes_and_shapes_stay_short_with_sixty_cache_inputs(tmp_path):
    prepared = prepare(decoder(tmp_path, [(1, 4), (4, 0)], layers=30), loadInputs="in")
    assert "--maxShapes is taken as x:1x4x8,mask:1x8x1,past.*:1x4x8." in prepared.plan.notes
    assert len(prepared.notes) < 250
    parsed = parse_shapes(prepared.shapes[0], "--shapes", read_interface(prepared.model).inputs)
    assert parsed == {name: array.shape for name, array in prepared.inputs(0).items()}
