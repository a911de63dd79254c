"""Which samples are held out, and when they are too few."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from tests.tuner.data.samples.cases import parse_model, prepare, save_samples
from tuner.core.errors import TunerError
from tuner.data.accuracy.bound import limits_by_output
from tuner.data.samples.split import hold_out, run_length, scattered

COS = {"accuracyAlgorithm": "cos", "accuracyThreshold": 1e-3}
KL = {"accuracyAlgorithm": "kl", "accuracyThreshold": 0.01}
TOP1 = {"accuracyAlgorithm": "top1", "accuracyThreshold": 0.02}
FUNCTIONS = """
def smooth(outputs, references):
    return abs(outputs["logits"] - references["logits"]).mean()

def counting(outputs, references):
    return (abs(outputs["logits"] - references["logits"]) > 1).mean()
"""


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f")


@pytest.fixture
def split(tmp_path):
    model = parse_model(
        tmp_path, "g (float[n,16] x) => (float[n,20] logits) { logits = MatMul(x, w) }", w=normal(16, 20)
    )
    (tmp_path / "losses.py").write_text(FUNCTIONS)

    def prepared(samples, **flags):
        shutil.rmtree(tmp_path / "in", ignore_errors=True)
        save_samples(tmp_path / "in", samples)
        found = prepare(model, loadInputs="in", **flags)
        return replace(found, plan=hold_out(found.plan, found.settings, found.folder, searches_precision=True))

    return prepared


def held_out_of(prepared):
    return [index for index, sample in enumerate(prepared.plan.samples) if sample.is_tested]


@pytest.mark.parametrize("total", [8, 16, 64, 328])
def test_both_sides_see_all_of_a_sorted_set_and_neighbours_stay_together(total):
    count = total - max(3, total // 3)
    held = scattered(range(total), count)
    assert len(set(held)) == count
    for half in (range(total // 2), range(total // 2, total)):
        assert 0 < len(set(half) & set(held)) < len(half)
    crossings = sum((index in held) != (index + 1 in held) for index in range(total - 1))
    assert crossings <= 2 * (total - count) / run_length(total) + 2


@pytest.mark.parametrize(
    ("shape", "flags", "held_out"),
    [
        ((4, 1), COS, 3),
        ((8, 1), COS, 5),
        ((16, 1), KL, 11),
        ((20, 8), TOP1, 19),
        ((62, 1), {"accuracyAlgorithm": "l0", "accuracyThreshold": 0.1}, 59),
        ((8, 1), {"accuracyFunction": "losses.py:smooth", "accuracyThreshold": 0.1}, 5),
        ((12, 1), COS | {"heldOutSamples": 6}, 6),
        ((2, 1), COS | {"accuracyConfidence": 0}, 0),
    ],
)
def test_as_many_are_held_out_as_the_rule_takes(split, shape, flags, held_out):
    assert len(held_out_of(split(normal(*shape, 16), **flags))) == held_out


@pytest.mark.parametrize(
    ("samples", "flags", "words"),
    [
        (normal(3, 1, 16), COS, "takes 4 samples, and there are 3"),
        (np.tile(normal(3, 1, 16), (3, 1, 1)), COS, "there are 3, not counting 6 that repeat another"),
        (normal(4, 1, 16), TOP1, "149 independent answers .* about 150 samples"),
        (200 * normal(16, 1, 16), KL, "takes 60 samples, and there are 16. The model is sure of nearly all"),
        (normal(4, 1000, 16), TOP1, "about 6 samples"),
        (normal(30, 1, 16).repeat(8, axis=1), TOP1, "about 150 samples"),
        (normal(20, 8, 16), TOP1 | {"accuracyOver": "worst"}, "takes 60 samples"),
        (normal(20, 8, 16), TOP1 | {"accuracyThreshold": 0}, "No number of samples"),
        (normal(20, 1, 16), {"accuracyFunction": "losses.py:counting", "accuracyThreshold": 0.1}, "takes 60 samples"),
        (normal(40, 8, 16), TOP1 | {"heldOutSamples": 6}, "about 19 held-out samples, and this sweep holds out 6"),
    ],
)
def test_too_few_are_refused_with_the_number_that_it_takes(split, samples, flags, words):
    with pytest.raises(TunerError, match=words):
        split(samples, **flags)


def test_a_copy_is_on_the_side_of_its_original(split):
    samples = split(np.tile(normal(8, 1, 16), (2, 1, 1)), **COS).plan.samples
    assert [sample.held_out for sample in samples[:8]] == [sample.held_out for sample in samples[8:]]
    assert sum(sample.is_tested for sample in samples) == 5


def test_the_search_is_told_nothing_of_the_held_out_samples(split):
    prepared = split(normal(16, 1, 16), **COS)
    searched = 16 - len(held_out_of(prepared))

    def checked(held_out_error):
        def disturb(outputs, number):
            error = 0.01 if number < searched else held_out_error
            outputs["logits"] += error * np.random.default_rng(number).standard_normal((1, 20), "f")

        return prepared.check_with(disturb)

    mild, wild = checked(0.01), checked(1)
    assert (mild.for_search, mild.bound.forecast) == (wild.for_search, wild.bound.forecast)
    bounds = [limits_by_output(prepared.gate(), each.bound)["logits"] for each in (mild, wild)]
    assert mild.overall.losses["logits"]["cos"] < bounds[0] < 1e-3 < bounds[1]


def test_a_drop_in_accuracy_is_bounded_above_what_was_seen(split, tmp_path):
    samples = normal(40, 8, 16)
    np.savetxt(tmp_path / "labels.txt", (samples @ normal(16, 20)).argmax(-1).ravel(), "%d")
    prepared = split(samples, loadLabels="labels.txt", accuracyThreshold=0.1)

    def spoil_one_in_32(outputs, number):
        if number % 4 == 0:
            outputs["logits"][0] *= -1

    bound = limits_by_output(prepared.gate(), prepared.check_with(spoil_one_in_32).bound)
    assert 1 / 32 < bound["logits"] < 0.1


def test_a_sample_that_is_cut_from_a_held_out_one_neither_calibrates_nor_counts(split):
    sides = set()
    for longest in range(8):
        samples = [normal(8, 3 + (number == longest), 16)[number] + longest for number in range(8)]
        *given, cut = split(samples, shapes="x:5x16", **COS).plan.samples
        assert cut.generated and not cut.is_tested
        assert cut.held_out == given[longest].held_out
        sides.add(cut.held_out)
    assert sides == {True, False}


def test_a_sure_classifier_has_no_bound_on_kl_from_a_sweep_under_another_loss(split):
    prepared = split(200 * normal(16, 1, 16), **COS)
    bound = prepared.check_with(lambda outputs, _: outputs.update(logits=outputs["logits"] + normal(1, 20))).bound
    assert limits_by_output(prepared.gate(accuracy_algorithm="kl"), bound) == {"logits": np.inf}
