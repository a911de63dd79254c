"""One loss beside its limit, and the words for why it fails."""

import math
from typing import NamedTuple

from tuner.data.accuracy.result import Accuracy, Answers
from tuner.data.accuracy.table import LOSSES, MEAN, SLICE_LOSS, usual_over

CUSTOM = "custom"
"""The algorithm's name where the user's function is the loss."""


class Judged(NamedTuple):
    """One loss, and what it is held to."""

    name: str
    algorithm: str
    over: str
    loss: float | None
    """None where it was not recorded."""
    epsilon: float
    is_guard: bool = False
    """The sweep's loss cannot judge this output, so it is held to a fixed limit of its own."""
    is_batched: bool = False
    """The loss is from `Accuracy.batched`."""

    @property
    def loss_or_nan(self) -> float:
        return math.nan if self.loss is None else self.loss

    @property
    def share(self) -> float:
        """Of its ε: at most 1 exactly when it passes."""
        loss = self.loss_or_nan
        if loss <= self.epsilon:
            if loss <= 0 or self.epsilon == math.inf:
                return 0.0
            return loss / self.epsilon
        if math.isnan(loss) or self.epsilon == 0:
            return math.inf
        return max(loss / self.epsilon, math.nextafter(1, 2))

    def is_worse_than(self, other: "Judged") -> bool:
        """Under an ε of 0 or inf the shares tie, though the losses differ."""
        if self.share == other.share and self.algorithm == other.algorithm:
            return self.loss_or_nan > other.loss_or_nan
        return self.share > other.share


def why_it_fails(judged: Judged, accuracy: Accuracy, general_algorithm: str) -> str:
    if judged.is_batched and accuracy.batched is not None:
        reason = _reason(judged, accuracy.batched, general_algorithm)
        return f"in a batch of several samples, which share an int8 scale, {reason}"
    reason = _reason(judged, accuracy, general_algorithm)
    if accuracy.kinds.get(judged.name) == "detections" and judged.algorithm != "detection":
        reason += "; --accuracyAlgorithm detection would count the boxes that change"
    return reason


def _reason(judged: Judged, accuracy: Accuracy, general_algorithm: str) -> str:
    what, loss = _loss_in_words(judged), judged.loss
    if loss is None:
        return f"{what} was not recorded"
    if math.isnan(loss):
        return f"{what} is not a number, which fails under any ε"
    shown = f"{loss:.3g}"
    if float(shown) <= float(f"{judged.epsilon:g}"):
        shown = repr(loss)
    if judged.is_guard:
        reason = f"{what} is {shown}, above the {judged.epsilon:g} allowed where {general_algorithm} does not apply"
        if judged.algorithm != SLICE_LOSS:
            reason += " (a rule under `outputs` in --config changes that)"
        return reason
    answers = accuracy.answers.get(judged.name)
    is_rate = judged.algorithm in LOSSES and LOSSES[judged.algorithm].is_rate
    if answers is None or not is_rate:
        return f"{what} is {shown}, above ε = {judged.epsilon:g}"
    is_share_of_all = math.isclose(loss * answers.count, answers.changed)
    if judged.over == MEAN and judged.algorithm != "drop" and not is_share_of_all:
        what += ", averaged over samples,"
    return f"{_changes_in_words(judged.algorithm, answers)} ({what} is {shown}, above ε = {judged.epsilon:g})"


def _loss_in_words(judged: Judged) -> str:
    what = f"{judged.algorithm} loss of {judged.name!r}"
    if judged.algorithm == CUSTOM:
        what = "accuracy function's loss"
    if judged.over == usual_over(judged.algorithm):
        return f"the {what}"
    return f"the {judged.over} {what}"


def _changes_in_words(algorithm: str, answers: Answers) -> str:
    named = [str(index) for index in answers.first_samples]
    if answers.changed_samples > len(named):
        named.append(f"{answers.changed_samples - len(named)} more")
    where = f"sample {''.join(named)}"
    if len(named) > 1:
        where = f"samples {', '.join(named[:-1])} and {named[-1]}"
    if algorithm == "detection":
        return f"{answers.changed} of {answers.count} confident boxes have no match: {where}"
    changes = f"{answers.changed} of {answers.count} answers changed: {where}"
    if algorithm == "drop":
        before, after = answers.right_in_reference, answers.right
        return f"right answers went from {before} to {after} of {answers.labelled}; {changes}"
    return changes
