"""The losses that follow a task: changed answers, diverging distributions and audible differences."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tuner.data.accuracy.layout import ScoreForm, Scores
from tuner.data.accuracy.result import Answers
from tuner.data.elements import Array

_CHUNK = 1 << 16
_LARGE = 1e30
_MIN_PROBABILITY = 1e-12
"""A probability that has rounded to 0 would make the divergence infinite."""
_MIN_COMPLEMENT = 1e-7
"""A float32 sigmoid rounds to 1 from here on."""
_FRAME, _FRAMES_PER_WINDOW = 1024, 4
_QUIETEST_POWER = 1e-8
"""80 dB below the peak. Without a floor, the rounding errors in silence would outweigh all that can be heard."""


@dataclass(frozen=True)
class Pair:
    """One output of one sample, beside its reference. Any classes are on the last axis."""

    actual: Array
    reference: Array
    form: ScoreForm | None = "logits"
    """None where each element is an answer in itself."""
    keep: Array | None = None
    """Which positions count, over the leading axes."""
    labels: Array | None = None
    """One for each answer, kept or not. Negative where there is none."""
    matched: Answers | None = None
    """The answers, where they are matched up in any order, as a detector's boxes are."""

    def elements(self) -> tuple[Array, Array]:
        if self.keep is None:
            return self.actual, self.reference
        return self.actual[self.keep], self.reference[self.keep]

    def rows(self, fill: float) -> tuple[Array, Array]:
        """The rows that count. `fill` replaces what is masked within a row."""
        if self.keep is not None and self.keep.ndim == self.reference.ndim:
            is_used = self.keep.any(-1)
            actual = np.where(self.keep, self.actual.astype(np.float64), fill)[is_used]
            reference = np.where(self.keep, self.reference.astype(np.float64), fill)[is_used]
        else:
            actual, reference = self.elements()
        shape = math.prod(reference.shape[:-1]), math.prod(reference.shape[-1:])
        return actual.reshape(shape), reference.reshape(shape)

    @cached_property
    def answers(self) -> Answers:
        if self.matched is not None:
            return self.matched
        ours, theirs, is_changed = self.classes()
        count, changed = len(theirs), int(np.count_nonzero(is_changed))
        if self.labels is None:
            return Answers(count, changed)
        labels = self.kept_labels()
        is_labelled = labels >= 0
        return Answers(
            count,
            changed,
            labelled=int(np.count_nonzero(is_labelled)),
            right=int(np.count_nonzero(is_labelled & (ours == labels))),
            right_in_reference=int(np.count_nonzero(is_labelled & (theirs == labels))),
        )

    def classes(self) -> tuple[Array, Array, Array]:
        """The engine's answers, the reference's, and which have changed."""
        if self.form is None:
            actual, reference = self.elements()
            ours, theirs = actual.reshape(-1), reference.reshape(-1)
            return ours, theirs, ours != theirs
        actual, reference = self.rows(-math.inf)
        if not reference.size:
            return np.zeros(0, int), np.zeros(0, int), np.zeros(0, bool)
        if self.form == "sigmoids" and reference.shape[1] == 1:
            ours, theirs = actual[:, 0] > 0.5, reference[:, 0] > 0.5
            return ours.astype(int), theirs.astype(int), ours != theirs
        ours, theirs, rows = actual.argmax(-1), reference.argmax(-1), np.arange(len(reference))
        # Where the reference has a tie, either answer is the reference's.
        ours = np.where(reference[rows, ours] == reference[rows, theirs], theirs, ours)
        is_changed = ours != theirs
        if self.form == "sigmoids":
            is_changed |= ((actual > 0.5) != (reference > 0.5)).any(-1)
        return ours, theirs, is_changed

    def kept_labels(self) -> Array:
        assert self.labels is not None
        shape = self.reference.shape if self.form is None else self.reference.shape[:-1]
        labels: Array = self.labels.reshape(shape)
        if self.keep is None:
            return labels.reshape(-1)
        keep = self.keep.any(-1) if self.keep.ndim > labels.ndim else self.keep
        kept: Array = labels[keep].reshape(-1)
        return kept


def classes_last(array: Array, scores: Scores | None) -> Array:
    """The form in which a `Pair` holds scores."""
    if scores is None:
        return array
    if scores.axis is None:
        return array[..., None]
    return np.moveaxis(array, scores.axis, -1)


def changed_share(pair: Pair) -> float:
    return pair.answers.changed / max(1, pair.answers.count)


def accuracy_drop(pair: Pair) -> float:
    """A sample with no labels, such as one that was made for timing, loses every answer that changes."""
    if pair.labels is None:
        return changed_share(pair)
    answers = pair.answers
    return (answers.right_in_reference - answers.right) / max(1, answers.labelled)


def divergence(pair: Pair) -> float:
    """The mean over rows of KL(reference ‖ actual), in nats (Kullback and Leibler, 1951)."""
    actual, reference = pair.rows(-math.inf)
    if not reference.size:
        return 0.0
    total, step = 0.0, max(1, _CHUNK // reference.shape[1])
    for start in range(0, len(reference), step):
        ours, theirs = actual[start : start + step], reference[start : start + step]
        if pair.form == "sigmoids":
            # The worst label of a row, since the many that stay near 0 would hide it in a mean.
            total += float(_divergence_of_each_label(ours, theirs).max(-1).sum())
        else:
            ours, theirs = log_probabilities(ours, pair.form), log_probabilities(theirs, pair.form)
            total += float(np.einsum("ij,ij->", np.exp(theirs), theirs - ours))
    return max(0.0, total / len(reference))


def _divergence_of_each_label(actual: Array, reference: Array) -> Array:
    ours = np.nan_to_num(actual.astype(np.float64)).clip(_MIN_COMPLEMENT, 1 - _MIN_COMPLEMENT)
    theirs = np.nan_to_num(reference.astype(np.float64)).clip(_MIN_COMPLEMENT, 1 - _MIN_COMPLEMENT)
    divergences: Array = theirs * np.log(theirs / ours) + (1 - theirs) * np.log((1 - theirs) / (1 - ours))
    return divergences


def log_probabilities(rows: Array, form: ScoreForm | None) -> Array:
    values: Array = np.fmin(np.fmax(rows.astype(np.float64), -_LARGE), _LARGE)
    # A second softmax would flatten probabilities, and hide most of a change.
    if form == "probabilities":
        values = np.log(np.maximum(values, _MIN_PROBABILITY))
    values -= values.max(-1, keepdims=True)
    values -= np.log(np.exp(values).sum(-1, keepdims=True))
    return values


def spectral_distance(pair: Pair) -> float:
    """Log-spectral distance in dB (Gray and Markel, 1976): each frame's RMS over frequencies, averaged over frames."""
    if pair.reference.ndim > 1 and pair.reference.shape[-1] == 1:
        keep = pair.keep
        if keep is not None and keep.ndim == pair.reference.ndim:
            keep = keep[..., 0]
        return spectral_distance(Pair(pair.actual[..., 0], pair.reference[..., 0], keep=keep))
    actual, reference = pair.rows(0.0)
    if not reference.size:
        return 0.0
    distances = []
    for our_channel, their_channel in zip(actual, reference, strict=True):
        ours, theirs = _power(our_channel), _power(their_channel)
        floor = max(float(theirs.max()) * _QUIETEST_POWER, 1 / _LARGE)
        decibels = 10 * np.log10(np.maximum(ours, floor) / np.maximum(theirs, floor))
        distances.append(np.sqrt(np.mean(decibels**2, -1)).mean())
    return float(np.mean(distances))


def _power(channel: Array) -> Array:
    frame = min(_FRAME, len(channel))
    hop = max(1, frame // _FRAMES_PER_WINDOW)
    # Padded, so that the ends too lie under the middle of a window.
    padded = np.pad(np.nan_to_num(channel.astype(np.float64), posinf=0, neginf=0), frame // 2)
    frames = sliding_window_view(padded, frame)[::hop] * np.hanning(frame + 2)[1:-1]
    power: Array = np.abs(np.fft.rfft(frames)) ** 2
    return power


def match_in_any_order(actual: Array, reference: Array) -> Answers:
    """For indices whose order and number may vary. An entry with no partner has changed."""
    ours = Counter(map(repr, np.atleast_1d(actual).tolist()))
    theirs = Counter(map(repr, np.atleast_1d(reference).tolist()))
    count = max(ours.total(), theirs.total())
    return Answers(count, count - (ours & theirs).total())
