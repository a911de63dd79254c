"""Rules under which a wrong engine would pass, as only the references can show. They are refused before any build."""

import math
from collections import Counter

from tuner.core.errors import TunerError
from tuner.core.tensors import Tensors
from tuner.data.accuracy.comparison import Comparer
from tuner.data.accuracy.detections import confident_score, match_boxes
from tuner.data.accuracy.gate import Gate
from tuner.data.accuracy.judged import Judged
from tuner.data.accuracy.layout import Layout
from tuner.data.accuracy.result import Accuracy
from tuner.data.accuracy.table import RELATIVE
from tuner.data.accuracy.task_losses import Pair
from tuner.data.elements import Array, family

_ABSOLUTE = ("l1", "l2", "lInf", "spectral")
"""The losses in the output's own units, for which only its values tell whether an ε is large."""
_MIN_ANSWERS = 50
"""Fewer answers may all be alike because the samples are few."""
_MIN_MAP = 1000
"""Answers in one sample. So many are a map, where a small object can hide behind the background."""
_RARE = 0.05
"""Of the answers. Under a looser ε than this, the user expects many to change."""
_CHANCE_KAPPA = 0.1
"""Cohen's kappa is 0 for labels in a random order and 1 for a perfect model. Below this, they hardly agree."""
_WEAK_KAPPA, _CLEARLY_ABOVE_CHANCE = 0.25, 3
"""A few labels can reach that kappa by luck, so it must also be this many standard errors above chance."""


def flawless(layout: Layout) -> Accuracy:
    """What an engine would record whose outputs equal the references."""
    losses = {name: dict.fromkeys(output.algorithms, 0.0) for name, output in layout.outputs.items()}
    return Accuracy(losses, 0.0, samples=1, indices=layout.indices, kinds=layout.kinds)


class Slips:
    """Watches the references go by."""

    def __init__(self, comparer: Comparer, gate: Gate) -> None:
        self._comparer = comparer
        self._limits = []
        for limit in gate.judged(flawless(comparer.layout)):
            if not limit.is_guard and limit.epsilon < math.inf:
                self._limits.append(limit)
        self._loss_of_zeros: dict[str, float] = {}
        self._answers: dict[str, Counter[object]] = {}
        """How often each answer is given, for the outputs whose answers might hardly vary."""
        self._confident_boxes = 0
        self._labels: dict[str, _LabelCounts] = {}

    @property
    def needs_references(self) -> bool:
        has_labels = any("labels" in output.reads for output in self._comparer.layout.outputs.values())
        return has_labels or any(limit.algorithm not in ("l0", *RELATIVE) for limit in self._limits)

    def add(self, inputs: Tensors, references: Tensors, labels: dict[str, Array]) -> None:
        for limit in self._limits:
            if limit.name in references:
                self._try_a_blank_engine(limit, inputs, references[limit.name])
        detector = self._comparer.layout.detector
        if detector is not None and not self._confident_boxes:
            self._confident_boxes = match_boxes(references, references, detector).count
        for name, own in labels.items():
            pair = self._comparer.pair(name, inputs, references[name], references[name], own)
            assert pair is not None
            self._labels.setdefault(name, _LabelCounts()).add(pair)

    def _try_a_blank_engine(self, limit: Judged, inputs: Tensors, reference: Array) -> None:
        name, algorithm = limit.name, limit.algorithm
        is_logits = self._comparer.layout.outputs[name].is_logits
        if algorithm == "top1":
            pair = self._comparer.pair(name, inputs, reference, reference)
            assert pair is not None
            _, answers, _ = pair.classes()
            # A row of independent labels has more answers than its best one.
            has_many_labels = pair.form == "sigmoids" and pair.reference.shape[-1] > 1
            if not has_many_labels and (not is_logits or len(answers) >= _MIN_MAP):
                self._answers.setdefault(name, Counter()).update(answers.tolist())
            return
        # Values that are no logits may lie so close together that every softmax of them is alike.
        may_be_flat = algorithm == "kl" and not is_logits
        if (algorithm in _ABSOLUTE or may_be_flat) and family(reference.dtype) == "float":
            loss = self._comparer.loss_of_zeros(name, algorithm, inputs, reference)
            self._loss_of_zeros[name] = max(self._loss_of_zeros.get(name, 0.0), loss)

    def check(self) -> None:
        self._check_absolute_epsilon()
        self._check_answers_vary()
        detector = self._comparer.layout.detector
        is_by_boxes = any(each.algorithm == "detection" for each in self._limits)
        if detector is not None and is_by_boxes and not self._confident_boxes:
            raise TunerError(
                f"The model finds no box with a score of {confident_score(detector):g} or more in any sample, so the "
                "detection loss has nothing to match. Give pictures that hold objects with --loadInputs."
            )
        for name, counts in self._labels.items():
            if counts.are_about_chance():
                raise TunerError(
                    f"The unchanged model gets {counts.right:,} of {counts.total:,} labels right in {name!r}, which is "
                    f"about chance ({counts.chance:.0%}), so no drop could show. Give --loadLabels in the order of the "
                    "samples (2.npz comes before 10.npz), with the model's own class numbers."
                )

    def _check_absolute_epsilon(self) -> None:
        """An ε may be meant for the largest of several outputs, so it is refused only if it holds none of them."""
        if not self._limits or any(each.name not in self._loss_of_zeros for each in self._limits):
            return
        if all(0 < self._loss_of_zeros[each.name] <= each.epsilon for each in self._limits):
            first = self._limits[0]
            raise TunerError(
                f"An engine that gave only zeros would pass {first.algorithm} ≤ {first.epsilon:g}: on {first.name!r} "
                f"it would score {self._loss_of_zeros[first.name]:.3g}. Give a smaller --accuracyThreshold, inf "
                "for no limit, or --accuracyAlgorithm relL2."
            )

    def _check_answers_vary(self) -> None:
        """Refuses top1 where an engine that always gave the commonest answer would pass."""
        problems = []
        for limit in self._limits:
            answers = self._answers.get(limit.name, Counter())
            if answers.total() < _MIN_ANSWERS:
                return
            share = max(answers.values()) / answers.total()
            if 1 - share > min(limit.epsilon, _RARE):
                return
            problems.append(
                f"{share:.1%} of the answers in {limit.name!r} are the same, so an engine that never gave another "
                f"would pass top1 ≤ {limit.epsilon:g}. Give samples whose answers differ, a smaller "
                "--accuracyThreshold, or --accuracyAlgorithm relL2."
            )
        if problems:
            raise TunerError(problems[0])


class _LabelCounts:
    """How the unchanged model's answers agree with the labels."""

    def __init__(self) -> None:
        self.right = 0
        self._labels: Counter[object] = Counter()
        self._answers: Counter[object] = Counter()

    def add(self, pair: Pair) -> None:
        labels = pair.kept_labels()
        _, answers, _ = pair.classes()
        self.right += pair.answers.right_in_reference
        self._labels.update(labels[labels >= 0].tolist())
        self._answers.update(answers[labels >= 0].tolist())

    @property
    def total(self) -> int:
        return self._labels.total()

    @property
    def chance(self) -> float:
        """The accuracy to expect with the same labels in a random order."""
        return sum(count * self._answers[label] for label, count in self._labels.items()) / self.total**2

    def are_about_chance(self) -> bool:
        if len(self._labels) < 2:
            # No order is wrong for labels that are all alike, but their number may be.
            return self.total > 0 and not self.right
        above_chance = self.right / self.total - self.chance
        kappa = above_chance / (1 - self.chance)
        standard_error = math.sqrt(self.chance * (1 - self.chance) / self.total)
        return kappa < _CHANCE_KAPPA or (kappa < _WEAK_KAPPA and above_chance < _CLEARLY_ABOVE_CHANCE * standard_error)
