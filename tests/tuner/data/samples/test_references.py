import numpy as np
import pytest

from tests.tuner.data.samples.cases import node, prepare, ramp, refusal, save_model, save_samples, two_outputs, unary
from tuner.backends.reference import reference_runner
from tuner.data.samples import skeleton
from tuner.data.samples.findings import Findings
from tuner.graph.noise import fix_noise
from tuner.settings import Settings


def non_zero(folder, operator="NonZero", dims=(1, None)):
    step = node(operator, ["x"], ["y"], domain="plugins" if operator == "Plugin" else None)
    return save_model(folder, [step], {"x": [4]}, {"y": ("int64", list(dims))})


def test_references_come_from_onnx_runtime_and_are_plain_files(tmp_path):
    prepared = prepare(unary(tmp_path, [2, 4]))
    assert (prepared.plan.reference, prepared.notes) == ("onnxruntime", "")
    assert np.array_equal(prepared.references()["y"], -prepared.inputs()["x"])
    assert all(path.is_file() and not path.is_symlink() for path in prepared.folder.iterdir())


def test_what_the_files_omit_is_still_checked(tmp_path):
    np.savez(tmp_path / "in.npz", a=ramp(1, 4) * 3, b=ramp(1, 4))
    np.save(tmp_path / "sum.npy", ramp(1, 4).astype(np.float64) * 4)
    prepared = prepare(two_outputs(tmp_path), loadInputs=["in.npz", "in.npz"], loadRefOutputs="sum:sum.npy")
    assert prepared.plan.reference == "files + onnxruntime"
    assert [prepared.references(index)["sum"].dtype for index in (0, 1)] == [np.float64, np.float32]
    losses = prepared.check(lambda inputs: {"sum": ramp(1, 4) * 4, "gap": ramp(1, 4) * 2 + 1}).overall.losses
    assert (losses["sum"]["lInf"], losses["gap"]["lInf"]) == (0, 1)


def test_a_plugin_model_is_compared_with_the_default_route(tmp_path):
    prepared = prepare(unary(tmp_path, operator="Plugin"))
    assert prepared.plan.reference == "default-route"
    assert "compared with the default route" in prepared.notes
    checked = prepared.check(lambda inputs: {"y": ramp(1, 4) + 2}, default=lambda inputs: {"y": ramp(1, 4)})
    assert (checked.overall.losses["y"]["lInf"], checked.notes) == (2, ())


def test_the_default_route_is_compared_with_its_own_second_run(tmp_path):
    prepared = prepare(unary(tmp_path, operator="Plugin"))
    runs = iter([ramp(1, 4), ramp(1, 4) + 0.5])
    checked = prepared.check(lambda inputs: {"y": next(runs)})
    assert checked.overall.losses["y"]["lInf"] == 0.5
    assert "differs between two runs" in checked.notes[0]
    assert "NaN" in prepared.check(lambda inputs: {"y": ramp(1, 4) * np.nan}).notes[0]


def test_a_workload_supplies_both_and_holds_none_out(tmp_path):
    pairs = [({"x": ramp(4, start=start)}, {"y": -ramp(4, start=start).astype(np.float64)}) for start in range(4)]
    prepared = prepare(unary(tmp_path, [4]), supplied=pairs)
    assert (prepared.plan.reference, prepared.plan.generated, len(prepared.shapes)) == ("numpy", False, 4)
    checked = prepared.check()
    assert (checked.overall.losses["y"]["lInf"], checked.searched) == (0, None)


def test_skip_inference_makes_no_references(tmp_path):
    prepared = prepare(unary(tmp_path), skipInference=True)
    assert [path.name for path in prepared.folder.iterdir()] == ["0.inputs"]


def test_references_that_do_not_pair_with_the_samples_are_refused(tmp_path):
    model = unary(tmp_path)
    for name, count in (("in", 3), ("few", 2), ("many", 4)):
        save_samples(tmp_path / name, [ramp(1, 4)] * count, "x" if name == "in" else "y")
    save_samples(tmp_path / "wide", [ramp(2, 4)] * 3, "y")
    assert "3 samples but 2 references" in refusal(model, loadInputs="in", loadRefOutputs="few")
    assert "more references than the 3 samples" in refusal(model, loadInputs="in", loadRefOutputs="many")
    assert "the shape 2x4, but the model gives 1x4" in refusal(model, loadInputs="in", loadRefOutputs="wide")
    assert "not an output" in refusal(model, loadInputs="in", loadRefOutputs="in")
    assert "Add --loadInputs" in refusal(model, loadRefOutputs="few")


def test_a_run_overrules_a_wrongly_declared_output_shape(tmp_path):
    model = save_model(tmp_path, [node("Concat", ["x", "x"], ["y"], axis=0)], {"x": ["n"]}, {"y": ["n"]})
    np.save(tmp_path / "x.npy", ramp(2))
    np.tile(ramp(2), 2).tofile(tmp_path / "y.bin")
    assert prepare(model, loadInputs="x.npy", loadRefOutputs="y.bin").check().overall.fault is None


@pytest.mark.parametrize(
    ("operator", "dims"), [("NonZero", (1, None)), ("Plugin", (1, None)), ("Plugin", (None, None))]
)
def test_raw_references_fit_outputs_whose_shape_depends_on_the_data(tmp_path, operator, dims):
    for index, values in enumerate(([0, 5, 0, 7], [0, 0, 0, 0])):
        np.array(values, np.float32).tofile(tmp_path / f"x{index}.bin")
        np.flatnonzero(values).tofile(tmp_path / f"y{index}.bin")
    files = {"loadInputs": ["x:x0.bin", "x:x1.bin"], "loadRefOutputs": ["y:y0.bin", "y:y1.bin"]}
    prepared = prepare(non_zero(tmp_path, operator, dims), **files)
    right = prepared.check(lambda inputs: {"y": np.flatnonzero(inputs["x"])[None]}).overall
    assert (right.fault, set(right.losses["y"].values())) == (None, {0})
    assert "where the reference is" in prepared.check(lambda inputs: {"y": np.array([[1, 2, 3]])}).overall.fault
    assert "is empty on 1 of 2 samples" in prepared.notes


@pytest.mark.parametrize(("sizes", "is_noted"), [((3, 0, 0), False), ((0, 0, 0), True)])
def test_an_output_that_only_some_steps_give_is_noted_only_if_none_does(sizes, is_noted):
    findings = Findings(Settings())
    for step, size in enumerate(sizes):
        ramp_of_step = np.arange(4.0) + step
        findings.add({"x": ramp_of_step}, {"logits": ramp_of_step, "present.encoder": ramp_of_step[:size]})
    assert ["is empty on every sample" in note for note in findings.notes()] == [True] * is_noted


def test_a_reference_that_is_not_finite_is_reported_once(tmp_path):
    save_samples(tmp_path / "in", [ramp(1, 4, start=start) for start in (-2, 1, -3)])
    prepared = prepare(unary(tmp_path, operator="Log"), loadInputs="in")
    (note,) = prepared.plan.notes
    assert "'y' holds NaN or infinity on 2 of 3 samples" in note
    assert prepared.check().overall.fault is None


def test_constant_references_are_reported(tmp_path):
    save_samples(tmp_path / "in", [ramp(1, 4), ramp(1, 4) + 1])
    assert "is constant on 2 of 2" in prepare(unary(tmp_path, operator="Sign"), loadInputs="in").notes
    model = save_model(tmp_path, [node("Shape", ["x"], ["y"])], {"x": [1, 4]}, {"y": ("int64", [2])})
    assert "constant from sample to sample" in prepare(model, loadInputs="in").notes


@pytest.mark.parametrize("flag", ["dryRun", "skipInference"])
def test_all_that_needs_no_run_is_checked_without_one(tmp_path, monkeypatch, flag):
    monkeypatch.setattr(skeleton, "reference_runner", pytest.fail)
    model = unary(tmp_path)
    save_samples(tmp_path / "in", [ramp(1, 4)] * 2)
    save_samples(tmp_path / "wide", [ramp(1, 5)] * 2, "y")
    (tmp_path / "labels.txt").write_text("1")
    (tmp_path / "mine.py").write_text("def loss(outputs, references):\n    return outputs['z']\n")
    save_samples(tmp_path / "out", [ramp(1, 4)] * 2, "y")
    base = {flag: True, "loadInputs": "in", "accuracyThreshold": 0.1}
    assert prepare(model, **base, accuracyAlgorithm="top1").plan.reference == "none"
    for flags, words in [
        ({"loadRefOutputs": "wide"}, "the shape 1x5"),
        ({"loadRefOutputs": "out", "accuracyFunction": "mine:loss"}, "KeyError"),
        ({"accuracyAlgorithm": "spectral"}, "no output is audio"),
        ({"accuracyMask": "mask"}, "not an input"),
        ({"loadLabels": "labels.txt"}, "1 labels, but 'y' has 2 answers"),
    ]:
        assert words in refusal(model, **base, **flags)


def test_each_reference_run_is_announced_before_it_starts(tmp_path, monkeypatch):
    steps = []
    monkeypatch.setattr(skeleton, "reference_runner", lambda model: lambda inputs: pytest.fail(steps[-1]))
    with pytest.raises(pytest.fail.Exception, match="running the reference on sample 0"):
        prepare(unary(tmp_path), begin=steps.append)


def test_a_model_that_varies_by_more_than_epsilon_is_refused(tmp_path, monkeypatch):
    draw = np.random.default_rng(0)
    monkeypatch.setattr(skeleton, "reference_runner", lambda model: lambda inputs: {"y": 9 + draw.random((1, 4))})
    model = unary(tmp_path)
    assert "Two runs of the unchanged model differ" in refusal(model)
    assert "differs between two runs" in prepare(model, accuracyAlgorithm="lInf", accuracyThreshold=1).notes


def noisy(folder):
    nodes = [node("RandomNormalLike", ["x"], ["n"]), node("Mul", ["n", "x"], ["m"]), node("Exp", ["m"], ["y"])]
    return save_model(folder, nodes, {"x": [1, 64]}, {"y": [1, 64]})


def test_a_random_model_is_checked_under_fixed_noise(tmp_path):
    prepared = prepare(noisy(tmp_path))
    assert prepared.plan.is_random and "still random" in prepared.notes
    twin = fix_noise(prepared.model, tmp_path, prepared.plan.random_nodes)
    assert prepared.check(reference_runner(twin)).overall.losses["y"]["lInf"] == 0
    assert prepared.check().overall.losses["y"]["lInf"] > 0.1
    assert sorted(path.name for path in prepared.folder.iterdir()) == ["0.inputs", "0.references"]


def test_references_for_a_random_model_are_refused_unless_its_noise_is_off(tmp_path):
    save_samples(tmp_path / "on", [np.ones((1, 64), np.float32)])
    save_samples(tmp_path / "off", [np.zeros((1, 64), np.float32)])
    save_samples(tmp_path / "out", [np.ones((1, 64), np.float32)], "y")
    assert "no route can repeat the given references" in refusal(noisy(tmp_path), loadInputs="on", loadRefOutputs="out")
    assert prepare(noisy(tmp_path), loadInputs="off", loadRefOutputs="out").plan.reference == "files"


def test_a_sample_that_the_model_rejects_is_named(tmp_path):
    save_samples(tmp_path / "in", [np.array([1]), np.array([9])], "at")
    step = node("Gather", ["table", "at"], ["y"])
    model = save_model(tmp_path, [step], {"at": ("int64", [1])}, {"y": [1]}, {"table": ramp(3)})
    assert "sample1.npz" in refusal(model, loadInputs="in")
