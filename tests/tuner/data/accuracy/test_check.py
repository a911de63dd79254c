import json
import math
import re

import numpy as np
import pytest
import yaml

from tests.conftest import ROOT
from tests.tuner.data.samples.cases import node, prepare, ramp, refusal, save_model, save_samples, unary
from tuner.core.errors import EngineError
from tuner.core.plain import from_plain, to_json
from tuner.data.accuracy.gate import check_settings, make_gate
from tuner.data.accuracy.result import Checked
from tuner.data.accuracy.table import ELEMENTWISE


def four_samples(folder, **flags):
    """Sample n starts with the value n, and the last is held out."""
    save_samples(folder / "in", [ramp(1, 4, start=start) for start in range(4)])
    return prepare(unary(folder), loadInputs="in", **flags)


def off_by(errors):
    return lambda inputs: {"y": errors[int(inputs["x"][0, 0])] - inputs["x"]}


def passes(prepared, run):
    return make_gate(prepared.settings, None, False).passes(prepared.check(run).overall)


def with_function(folder, body):
    (folder / "mine.py").write_text(f"def loss(outputs, references):\n    {body}\n")
    return {"accuracyFunction": "mine:loss", "accuracyThreshold": 0.5}


def test_the_worst_sample_counts_and_the_search_sees_no_held_out_one(tmp_path):
    prepared = four_samples(tmp_path)
    checked = prepared.check(off_by([0, 2, 1, 0]))
    assert checked.overall.losses["y"]["lInf"] == 2
    assert tuple(checked.overall.losses["y"]) == (*ELEMENTWISE, "top1", "kl")
    checked = prepared.check(off_by([0, 1, 0, math.nan]))
    assert "sample 3" in checked.overall.fault
    assert (checked.searched.losses["y"]["lInf"], checked.searched.fault) == (1, None)


@pytest.mark.parametrize("algorithm", ELEMENTWISE)
def test_nan_on_the_first_sample_never_passes(tmp_path, algorithm):
    prepared = four_samples(tmp_path, accuracyAlgorithm=algorithm, accuracyThreshold="inf")
    assert passes(prepared, off_by([1e9, 0, 0, 0]))
    assert not passes(prepared, off_by([math.nan, 0, 0, 0]))
    stored = json.loads(to_json(prepared.check(off_by([math.nan, 0, 0, 0]))), parse_constant=pytest.fail)
    accuracy = from_plain(stored, Checked).overall
    assert math.isnan(accuracy.losses["y"][algorithm])
    assert accuracy.fault == "output 'y' has a NaN or an infinity that the reference lacks on sample 0"


@pytest.mark.parametrize(
    ("outputs", "words"), [({"y": ramp(4)}, "is 4 where the reference is 1x4"), ({}, "is missing")]
)
def test_a_wrong_shape_or_a_missing_output_is_a_fault(tmp_path, outputs, words):
    assert words in prepare(unary(tmp_path)).check(lambda inputs: outputs).overall.fault


def test_tolerances_reach_l0(tmp_path):
    prepared = four_samples(tmp_path, atol=0.5, rtol=0, accuracyThreshold=0)
    assert passes(prepared, off_by([0.5] * 4))
    assert not passes(prepared, off_by([0.75] * 4))


def test_an_ignored_output_may_be_anything(tmp_path):
    nodes = [node("Neg", ["x"], ["y"]), node("RandomNormalLike", ["x"], ["noise"])]
    prepared = prepare(save_model(tmp_path, nodes, {"x": [4]}, {"y": [4], "noise": [4]}), outputs={"noise": "ignore"})
    assert prepared.notes == ""
    assert passes(prepared, lambda inputs: {"y": -inputs["x"], "noise": np.full(2, np.nan)})
    assert not passes(prepared, lambda inputs: {"y": inputs["x"], "noise": ramp(4)})


def test_rules_must_name_outputs_and_leave_one(tmp_path):
    assert "Its outputs are: 'y'" in refusal(unary(tmp_path), outputs={"Y": "ignore"})
    assert "Every output is ignored" in refusal(unary(tmp_path), outputs={"y": "ignore"})


def test_a_function_sees_other_shapes_but_nan_still_fails(tmp_path):
    prepared = four_samples(tmp_path, **with_function(tmp_path, "return (outputs['y'].size - 4) / 4"))
    accuracy = prepared.check(lambda inputs: {"y": ramp(5 + int(inputs["x"][0, 0] == 1))}).overall
    assert (accuracy.custom, accuracy.fault) == (0.5, None)
    assert "NaN" in prepared.check(lambda inputs: {"y": np.full(5, np.nan)}).overall.fault


def test_an_outputs_own_rule_keeps_its_shape_checked_under_a_function(tmp_path):
    prepared = prepare(unary(tmp_path), **with_function(tmp_path, "return 0"), outputs={"y": {"accuracyThreshold": 1}})
    assert not passes(prepared, lambda inputs: {"y": ramp(5)})


def test_a_function_that_changes_its_arguments_harms_nothing(tmp_path):
    prepared = prepare(unary(tmp_path), **with_function(tmp_path, "references['y'] += 1; return 0"))
    assert [prepared.check().overall.losses["y"]["lInf"] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return outputs['boxes']", "KeyError: 'boxes' (mine.py, line 2)"),
        ("return None", "returned None"),
        ("return True", "returned True"),
        ("return outputs['y']", "not one number"),
        ("raise SystemExit(1)", "SystemExit"),
        ("return (", "SyntaxError"),
        ("pass\nimport not_installed_anywhere", "No module named"),
        ("pass\nloss_fn = loss; del loss", "Did you mean loss_fn?"),
    ],
)
def test_a_broken_function_is_refused_before_any_build(tmp_path, body, words):
    assert words in refusal(unary(tmp_path), **with_function(tmp_path, body))


def test_a_function_may_come_from_an_installed_module(tmp_path):
    assert "TypeError" in refusal(unary(tmp_path), accuracyFunction="math:hypot")
    assert "No module named" in refusal(unary(tmp_path), accuracyFunction="not_installed_anywhere:loss")


def test_a_score_given_for_a_loss_is_refused(tmp_path):
    assert "lower is better" in refusal(unary(tmp_path), **with_function(tmp_path, "return 1.0"))


def test_a_function_that_raises_on_one_route_is_named(tmp_path):
    prepared = prepare(unary(tmp_path), **with_function(tmp_path, "return 0 / outputs['y'].size"))
    with pytest.raises(EngineError, match=r"mine\.py:loss raised ZeroDivisionError"):
        prepared.check(lambda inputs: {"y": ramp(0)})


def test_the_manuals_own_loss(tmp_path):
    page = (ROOT / "docs" / "accuracy.md").read_text(encoding="utf-8").split("## Your own loss")[1]
    (tmp_path / "depth.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    save_samples(tmp_path / config["loadInputs"], [ramp(4)])
    prepared = prepare(save_model(tmp_path, [node("Abs", ["x"], ["depth"])], {"x": [4]}, {"depth": [4]}), **config)
    check_settings(prepared.settings)
    assert passes(prepared, lambda inputs: {"depth": inputs["x"] * 1.005})
    assert not passes(prepared, lambda inputs: {"depth": inputs["x"] * 1.02})


def test_a_detector_that_ends_in_a_plugin_is_known_by_its_references(tmp_path):
    config = {"loadInputs": "photos", "accuracyAlgorithm": "detection", "accuracyThreshold": 0.05}
    found = {
        "boxes": np.array([[0, 0, 10, 10], [20, 20, 40, 40], [50, 0, 60, 9]], np.float32),
        "scores": np.array([0.9, 0.8, 0.1], np.float32),
        "labels": np.array([1, 2, 1]),
    }
    declared = {name: (array.dtype.name, [None, *array.shape[1:]]) for name, array in found.items()}
    model = save_model(tmp_path, [node("Plugin", ["x"], list(found), domain="plugins")], {"x": [4]}, declared)
    save_samples(tmp_path / config["loadInputs"], [ramp(4)])
    np.savez(tmp_path / "found.npz", **found)
    prepared = prepare(model, **config, loadRefOutputs="found.npz")

    def detector(rows, **changes):
        return lambda inputs: {name: array[rows] + changes.get(name, 0) for name, array in found.items()}

    assert passes(prepared, detector([1, 0], boxes=0.1))
    for wrong in (
        detector([0]),
        detector([]),
        detector([0, 0, 1]),
        detector([0, 1], boxes=3),
        detector([0, 1], labels=1),
    ):
        assert not passes(prepared, wrong)
