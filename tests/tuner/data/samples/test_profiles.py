import pytest

from tests.tuner.data.samples.cases import node, prepare, ramp, refusal, save_model, save_samples, two_outputs, unary
from tuner.core.tensors import Bounds


def batches(prepared, profile=0):
    bounds = prepared.plan.profiles[profile]["x"]
    return bounds.min[0], bounds.opt[0], bounds.max[0]


def flags(**sizes):
    return {name: f"x:{size}x4" for name, size in sizes.items()}


@pytest.mark.parametrize(
    ("given", "bounds", "timed"),
    [
        ({"shapes": 3}, (3, 3, 3), 3),
        ({"minShapes": 2}, (2, 2, 2), 2),
        ({"optShapes": 4}, (4, 4, 4), 4),
        ({"maxShapes": 8}, (8, 8, 8), 8),
        ({"minShapes": 2, "maxShapes": 8}, (2, 8, 8), 8),
        ({"minShapes": 2, "optShapes": 4}, (2, 4, 4), 4),
        ({"optShapes": 4, "maxShapes": 8}, (4, 4, 8), 4),
        ({"minShapes": 2, "optShapes": 4, "maxShapes": 8, "shapes": 3}, (2, 4, 8), 3),
        ({"maxShapes": 8, "shapes": 3}, (3, 8, 8), 3),
    ],
    ids=str,
)
def test_missing_bounds_are_filled_and_every_corner_is_generated(tmp_path, given, bounds, timed):
    prepared = prepare(unary(tmp_path), **flags(**given))
    assert batches(prepared) == bounds
    assert prepared.shapes[prepared.plan.timed] == f"x:{timed}x4"
    assert sorted(prepared.shapes) == sorted({f"x:{size}x4" for size in (*bounds, timed)})
    assert prepared.plan.generated
    assert not any(sample.held_out for sample in prepared.plan.samples)


def test_filled_bounds_are_noted(tmp_path):
    notes = prepare(unary(tmp_path), **flags(minShapes=2, maxShapes=8)).plan.notes
    assert notes == ("--optShapes is taken as x:8x4.",)


def test_a_static_model_has_no_profile(tmp_path):
    prepared = prepare(unary(tmp_path, [2, 4]), shapes="x:2x4")
    assert (prepared.plan.profiles, prepared.shapes, prepared.notes) == ((), ["x:2x4"], "")


def test_an_unknown_batch_is_one_with_a_note(tmp_path):
    prepared = prepare(unary(tmp_path))
    assert batches(prepared) == (1, 1, 1)
    assert "batch size of 'x' is taken as 1" in prepared.notes


@pytest.mark.parametrize(("dims", "flag"), [(["N", 3, "H", "W"], "x:1x3x128x128"), (["seq", "batch"], "x:128x1")])
def test_no_other_size_is_guessed(tmp_path, dims, flag):
    model = unary(tmp_path, dims)
    assert refusal(model).endswith(f"--shapes={flag}")
    assert prepare(model, shapes=flag).shapes == [flag]


def test_inputs_that_share_symbols_follow_each_other(tmp_path):
    prepared = prepare(two_outputs(tmp_path, ["batch", "seq"]), minShapes="a:1x2", maxShapes="b:3x5")
    assert prepared.plan.profiles == (dict.fromkeys("ab", Bounds((1, 2), (3, 5), (3, 5))),)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"minShapes": 4, "optShapes": 2}, "--minShapes x:4x4 does not fit within --optShapes x:2x4"),
        ({"minShapes": 4, "maxShapes": 2}, "does not fit within --maxShapes"),
        ({"maxShapes": 4, "shapes": 5}, "outside its profile"),
    ],
)
def test_bounds_out_of_order_are_refused(tmp_path, given, words):
    assert words in refusal(unary(tmp_path), **flags(**given))


def test_samples_set_the_missing_bounds_and_the_median_is_timed(tmp_path):
    save_samples(tmp_path / "in", [ramp(3, 4), ramp(1, 4), ramp(6, 4)])
    model = unary(tmp_path)
    prepared = prepare(model, loadInputs="in")
    assert (batches(prepared), prepared.plan.timed, prepared.plan.generated) == ((1, 3, 6), 0, False)
    assert batches(prepare(model, loadInputs="in", **flags(maxShapes=9))) == (1, 3, 9)
    assert prepare(model, loadInputs="in", **flags(optShapes=6)).plan.timed == 2
    assert "Sample 2 gives 'x' the shape 6x4" in refusal(model, loadInputs="in", **flags(maxShapes=5))


def test_inferred_bounds_are_named_only_where_an_engine_is_built_for_them(tmp_path):
    save_samples(tmp_path / "in", [ramp(3, 4), ramp(1, 4)])
    model = unary(tmp_path)
    assert "--maxShapes is taken as x:3x4" in prepare(model, loadInputs="in", backend="tensorrt").notes
    assert "is taken as" not in prepare(model, loadInputs="in", backend="onnxruntime").notes


def test_a_shape_that_no_sample_has_is_made_from_one_and_checked(tmp_path):
    save_samples(tmp_path / "in", [ramp(1, 4), ramp(2, 4)])
    prepared = prepare(unary(tmp_path), loadInputs="in", shapes="x:5x4")
    assert prepared.plan.mix == ((2, 1.0),)
    assert prepared.inputs(2)["x"][:, 0].tolist() == [1, 5, 1, 5, 1]
    wrong_at_five = prepared.check(lambda inputs: {"y": -inputs["x"] + (len(inputs["x"]) == 5)})
    assert wrong_at_five.overall.losses["y"]["lInf"] == 1


def test_samples_of_different_ranks_are_refused(tmp_path):
    model = save_model(tmp_path, [node("Neg", ["x"], ["y"])], {"x": None}, {"y": None})
    save_samples(tmp_path / "in", [ramp(2), ramp(2, 2)])
    assert "different ranks" in refusal(model, loadInputs="in")


def test_each_profile_is_generated_and_the_used_one_is_timed(tmp_path):
    profiles = [flags(minShapes=1, maxShapes=2), flags(minShapes=5, optShapes=6, maxShapes=7)]
    model = unary(tmp_path)
    prepared = prepare(model, profile=profiles, useProfile=1)
    assert (batches(prepared, 0), batches(prepared, 1)) == ((1, 2, 2), (5, 6, 7))
    assert prepared.shapes[prepared.plan.timed] == "x:6x4"
    assert len(prepared.shapes) == 5
    assert "names no profile" in refusal(model, profile=profiles, useProfile=2)


def test_a_shape_input_is_bounded_by_its_values(tmp_path):
    inputs = {"x": [1], "to": ("int64", [2])}
    model = save_model(tmp_path, [node("Expand", ["x", "to"], ["y"])], inputs, {"y": [None, None]})
    prepared = prepare(model, minShapes="to:1x2", maxShapes="to:3x5")
    assert [prepared.references(index)["y"].shape for index in (0, 1)] == [(3, 5), (1, 2)]
    assert refusal(model).endswith("--shapes=to:1x1")


@pytest.mark.parametrize(("count", "timed", "held"), [(3, 1, []), (4, 1, [3]), (9, 1, [7, 8]), (4, 4, [2])])
def test_the_last_quarter_is_held_out_but_never_the_timed_sample(tmp_path, count, timed, held):
    save_samples(tmp_path / "in", [ramp(size + 1, 4) for size in range(count)])
    plan = prepare(unary(tmp_path), loadInputs="in", **flags(shapes=timed)).plan
    assert [index for index, sample in enumerate(plan.samples) if sample.held_out] == held
