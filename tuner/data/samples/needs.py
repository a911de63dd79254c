"""How many held-out samples a rule takes. The references show it, so no build is needed."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tuner.core.errors import EngineError
from tuner.core.tensors import Tensors
from tuner.data.accuracy.bound import bounded, is_rate
from tuner.data.accuracy.comparison import Comparer
from tuner.data.accuracy.detections import match_boxes
from tuner.data.accuracy.doubt import doubt_of
from tuner.data.accuracy.function import load_function
from tuner.data.accuracy.gate import make_gate
from tuner.data.accuracy.held_out import (
    LEAST_DOUBTFUL,
    MAX_ANSWERS_IN_A_SAMPLE,
    distinct_answers,
    is_smooth,
    needs_doubtful_samples,
)
from tuner.data.accuracy.judged import CUSTOM, Judged
from tuner.data.accuracy.limits import LEAST_FOR_TOLERANCE, LEAST_SAMPLES, answers_needed, samples_with_no_assumption
from tuner.data.accuracy.slips import flawless
from tuner.data.accuracy.table import MEAN, usual_over
from tuner.data.accuracy.task_losses import Pair
from tuner.data.elements import Array, family
from tuner.data.options import DataOptions
from tuner.data.samples import store
from tuner.data.samples.plan import SamplePlan

_TRIED_SAMPLES = 8
_SLIGHT_ERROR = 1e-3
"""Relative. It is about float16's rounding, which any smooth loss shows."""
_BEYOND_CHANCE = 0.99
"""Answers count as dependent only where that is this sure, so that independent ones are seldom refused."""
_LEAST_EPSILON = 1e-12


@dataclass(frozen=True)
class Need:
    """What one rule takes, of held-out samples like these."""

    rule: str
    samples: int | None
    """None where no number would do."""
    answers: int = 0
    """Only for a rate."""
    lacks_doubt: bool = False
    """Fewer would do if the model were in doubt on more of them."""


class Needs:
    """Reads what the rules need to know of the samples, once."""

    def __init__(self, plan: SamplePlan, settings: DataOptions, folder: Path, samples: Sequence[int]) -> None:
        self._plan, self._settings, self._folder, self._samples = plan, settings, folder, samples
        gate = make_gate(settings, None, reduced_precision=False)
        self._rules = [rule for rule in bounded(gate, flawless(plan.layout)) if rule.epsilon < math.inf]
        self._has_references = plan.heads is None and plan.reference != "none"
        self.is_function_smooth = self._function_is_smooth()
        self.answers_in_a_sample: dict[str, float] = {}
        """For each output that a rate judges, the most independent answers that one sample counts for."""
        self._answers: dict[Judged, dict[int, float]] = {}
        """For each rate, each sample's independent answers."""
        self._doubtful: dict[Judged, set[int]] = {}
        """For a classifier's kl, the samples on which the model is in doubt."""
        for rule in self._rules:
            if rule.over != MEAN or not self._has_references or not samples:
                continue
            if is_rate(rule):
                self._answers[rule] = self._count_answers(rule)
            elif needs_doubtful_samples(rule.algorithm, plan.layout.kinds.get(rule.name, "")):
                pairs = zip(samples, self._pairs(rule), strict=True)
                self._doubtful[rule] = {index for index, pair in pairs if doubt_of(pair).is_doubtful}

    def unmet(self, tested: Sequence[int]) -> Need | None:
        """The largest need that these held-out samples do not meet."""
        needs = [need for rule in self._rules if (need := self._unmet(rule, tested))]
        return max(needs, key=lambda need: need.samples or math.inf, default=None)

    def _unmet(self, rule: Judged, tested: Sequence[int]) -> Need | None:
        confidence, words = self._settings.accuracy_confidence, self._in_words(rule)
        if is_rate(rule) and rule.over == MEAN:
            if rule.epsilon < _LEAST_EPSILON:
                return Need(words, None)
            if rule in self._answers:
                return self._unmet_rate(rule, tested)
            least = LEAST_SAMPLES  # only a build can tell how many answers they hold
        elif self._lacks_doubt(rule, tested):
            least = samples_with_no_assumption(confidence)
            return Need(words, least, lacks_doubt=True) if len(tested) < least else None
        elif self._is_smooth(rule):
            least = LEAST_SAMPLES if rule.over == MEAN else LEAST_FOR_TOLERANCE
        else:
            least = samples_with_no_assumption(confidence)
        if len(tested) >= least:
            return None
        return Need(words, least)

    def _unmet_rate(self, rule: Judged, tested: Sequence[int]) -> Need | None:
        counts = self._answers[rule]
        needed = answers_needed(rule.epsilon, self._settings.accuracy_confidence)
        held = [counts[index] for index in tested if counts[index]]
        if len(held) >= LEAST_SAMPLES and sum(held) >= needed:
            return None
        usual = statistics.fmean(counts.values())
        if not usual:
            return Need(self._in_words(rule), None)
        with_answers = statistics.fmean(count > 0 for count in counts.values())
        samples = math.ceil(max(needed / usual, LEAST_SAMPLES / with_answers))
        return Need(self._in_words(rule), samples, needed)

    def _lacks_doubt(self, rule: Judged, tested: Sequence[int]) -> bool:
        if rule not in self._doubtful:
            return False
        doubtful = len(self._doubtful[rule].intersection(tested))
        return doubtful < min(LEAST_DOUBTFUL, len(tested))

    def _is_smooth(self, rule: Judged) -> bool:
        if rule.algorithm == CUSTOM:
            return self.is_function_smooth
        return is_smooth(rule.algorithm, self._plan.layout.kinds[rule.name])

    def _in_words(self, rule: Judged) -> str:
        words = f"{rule.algorithm} ≤ {rule.epsilon:g}"
        if rule.algorithm == CUSTOM:
            words = f"ε = {rule.epsilon:g} for the accuracy function"
        elif len(self._rules) > 1:
            words += f" for {rule.name!r}"
        if rule.over != usual_over(rule.algorithm):
            words = f"{rule.over} {words}"
        return words

    def _count_answers(self, rule: Judged) -> dict[int, float]:
        counts, margins = [], []
        for pair in self._pairs(rule):
            answers = pair.answers
            counts.append(
                distinct_answers(answers.labelled if rule.algorithm == "drop" else answers.count, rule.algorithm)
            )
            if pair.form is not None and pair.matched is None:
                margins.append(_margins(pair))
        most = min(MAX_ANSWERS_IN_A_SAMPLE, independent_rows(margins))
        self.answers_in_a_sample[rule.name] = most
        return {index: min(count, most) for index, count in zip(self._samples, counts, strict=True)}

    def _pairs(self, rule: Judged) -> Iterator[Pair]:
        """Each sample's reference beside itself."""
        comparer, detector = Comparer(self._settings, self._plan.layout), self._plan.layout.detector
        for index in self._samples:
            inputs, references = store.read_inputs(self._folder, index), self._references(index)
            labels = store.read_labels(self._folder, index) if self._plan.labelled else {}
            boxes = None if detector is None else match_boxes(references, references, detector)
            reference = references[rule.name]
            pair = comparer.pair(rule.name, inputs, reference, reference, labels.get(rule.name), boxes)
            assert pair is not None
            yield pair

    def _function_is_smooth(self) -> bool:
        """Whether the user's function sees a slight error on every sample. One that counts mismatches does not."""
        if not self._settings.accuracy_function or not self._has_references:
            return False
        function, rng = load_function(self._settings.accuracy_function), np.random.default_rng(0)
        for index in self._samples[:_TRIED_SAMPLES]:
            disturbed = {name: _disturbed(array, rng) for name, array in self._references(index).items()}
            try:
                exact = function(self._references(index), self._references(index))
                loss = function(disturbed, self._references(index))
            except EngineError:
                return False
            if not loss > 0 or loss == exact:
                return False
        return True

    def _references(self, index: int) -> Tensors:
        return store.read_references(self._folder, index).tensors


def more_samples(settings: DataOptions) -> str:
    if getattr(settings, "recording", None):
        return "Record more requests"
    return "Give more with --loadInputs"


def independent_rows(margins: Sequence[Array]) -> float:
    """The most independent answers that one sample is worth, from how alike its rows' margins are.

    An answer changes where its margin is small. If margins go by the sample, with a correlation r between its rows,
    then so do changes, and a sample is worth at most 1 / r answers (Kish, 1965).
    """
    from scipy.special import fdtri

    groups = [group for group in margins if group.size]
    rows = sum(group.size for group in groups)
    if len(groups) < 2 or rows == len(groups):
        return math.inf
    mean = sum(float(group.sum()) for group in groups) / rows
    between = sum(group.size * (float(group.mean()) - mean) ** 2 for group in groups) / (len(groups) - 1)
    within = sum(group.size * float(group.var()) for group in groups) / (rows - len(groups))
    between /= float(fdtri(len(groups) - 1, rows - len(groups), _BEYOND_CHANCE))
    if between <= within:
        return math.inf
    return 1 + rows / len(groups) * within / (between - within)


def _margins(pair: Pair) -> Array:
    """How far each row's answer is from changing, as a logarithm, since the small margins are those that matter."""
    _, rows = pair.rows(-math.inf)
    if not rows.size:
        return np.zeros(0)
    with np.errstate(all="ignore"):
        if pair.form == "sigmoids":
            gaps = np.abs(rows.astype(np.float64) - 0.5).min(-1)
        else:
            best = np.sort(np.partition(rows, -min(2, rows.shape[1]), axis=-1)[:, -2:].astype(np.float64))
            gaps = best[:, -1] - best[:, 0]
        logs: Array = np.log(gaps)
    finite: Array = logs[np.isfinite(logs)]
    return finite


def _disturbed(array: Array, rng: np.random.Generator) -> Array:
    if family(array.dtype) != "float":
        return array
    return np.asarray(array * (1 + _SLIGHT_ERROR * rng.standard_normal(array.shape)), array.dtype)
