"""The losses that follow a task: changed answers, diverging distributions and audible differences."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tuner.data.elements import Array

_CHUNK = 1 << 16
_LARGE = 1e30
_MIN_PROBABILITY = 1e-12
_FRAME, _FRAMES_PER_WINDOW = 1024, 4
_QUIETEST_POWER = 1e-8
_SMALLEST_SLICE = 0.01


@dataclass(frozen=True)
class Pair:
    """One output of one sample, beside its reference."""

    actual: Array
    reference: Array
    has_scores: bool = True
    """False where each element is an answer in itself."""
    keep: Array | None = None
    """Which positions count, over the leading axes."""
    labels: Array | None = None
    """One for each answer, kept or not. Negative where there is none."""

    def elements(self) -> tuple[Array, Array]:
        if self.keep is None:
            return self.actual, self.reference
        return self.actual[self.keep], self.reference[self.keep]

    def rows(self, fill: float) -> tuple[Array, Array]:
        """The rows that count. `fill` replaces what is masked within a row."""
        actual, reference = self.elements()
        if self.keep is not None and self.keep.ndim == self.reference.ndim:
            actual, reference = (
                np.where(self.keep, each.astype(np.float64), fill)[self.keep.any(-1)]
                for each in (self.actual, self.reference)
            )
        shape = math.prod(reference.shape[:-1]), math.prod(reference.shape[-1:])
        return actual.reshape(shape), reference.reshape(shape)

    @cached_property
    def answers(self) -> tuple[Array, Array]:
        if not self.has_scores:
            actual, reference = self.elements()
            return actual.reshape(-1), reference.reshape(-1)
        actual, reference = self.rows(-math.inf)
        if not reference.size:
            return np.zeros(0, int), np.zeros(0, int)
        ours, theirs, rows = actual.argmax(-1), reference.argmax(-1), np.arange(len(reference))
        # Where the reference has a tie, either answer is the reference's.
        return np.where(reference[rows, ours] == reference[rows, theirs], theirs, ours), theirs

    @cached_property
    def changed(self) -> int:
        return int(np.count_nonzero(self.answers[0] != self.answers[1]))

    @cached_property
    def marks(self) -> tuple[int, int, int]:
        """How many answers have labels, how many of those are right, and how many are right in the reference."""
        if self.labels is None:
            return 0, 0, 0
        labels: Array = self.labels.reshape(self.reference.shape[:-1] if self.has_scores else self.reference.shape)
        if self.keep is not None:
            labels = labels[self.keep.any(-1) if self.keep.ndim > labels.ndim else self.keep]
        labels = labels.reshape(-1)
        ours, theirs = (int(np.count_nonzero((answers == labels) & (labels >= 0))) for answers in self.answers)
        return int(np.count_nonzero(labels >= 0)), ours, theirs


def changed_share(pair: Pair) -> float:
    return pair.changed / max(1, len(pair.answers[1]))


def accuracy_drop(pair: Pair) -> float:
    """A sample with no labels, such as one that was made for timing, loses every answer that changes."""
    labelled, right, right_in_reference = pair.marks
    return changed_share(pair) if pair.labels is None else (right_in_reference - right) / max(1, labelled)


def are_probabilities(rows: Array) -> bool:
    """Judged from the first rows, with room for half precision."""
    first = np.nan_to_num(rows[:8].astype(np.float64), neginf=0)
    return bool(first.size and (first >= 0).all() and (np.abs(first.sum(-1) - 1) < 1e-2).all())


def divergence(pair: Pair) -> float:
    """The mean over rows of KL(reference ‖ actual), in nats (Kullback and Leibler, 1951)."""
    actual, reference = pair.rows(-math.inf)
    if not reference.size:
        return 0.0
    # A second softmax would flatten probabilities, and hide most of a change.
    is_normalised = are_probabilities(reference)
    total, step = 0.0, max(1, _CHUNK // reference.shape[1])
    for start in range(0, len(reference), step):
        ours, theirs = (_log_softmax(rows[start : start + step], is_normalised) for rows in (actual, reference))
        total += float(np.einsum("ij,ij->", np.exp(theirs), theirs - ours))
    return max(0.0, total / len(reference))


def _log_softmax(rows: Array, is_normalised: bool) -> Array:
    values = np.fmin(np.fmax(rows.astype(np.float64), -_LARGE), _LARGE)
    if is_normalised:
        values = np.log(np.maximum(values, _MIN_PROBABILITY))
    values -= values.max(-1, keepdims=True)
    values -= np.log(np.exp(values).sum(-1, keepdims=True))
    logarithms: Array = values
    return logarithms


def spectral_distance(pair: Pair) -> float:
    """Log-spectral distance in dB (Gray and Markel, 1976): each frame's RMS over frequencies, averaged over frames."""
    if pair.reference.ndim > 1 and pair.reference.shape[-1] == 1:
        keep = pair.keep[..., 0] if pair.keep is not None and pair.keep.ndim == pair.reference.ndim else pair.keep
        return spectral_distance(Pair(pair.actual[..., 0], pair.reference[..., 0], keep=keep))
    actual, reference = pair.rows(0.0)
    if not reference.size:
        return 0.0
    distances = []
    for channels in zip(actual, reference, strict=True):
        ours, theirs = map(_power, channels)
        # Without a floor, the rounding errors in silence would outweigh everything that can be heard.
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


def worst_slice(pair: Pair) -> float:
    """The largest relL2 of any one position, head or batch entry.

    A decoder's cache is mostly a copy of its input, so the relL2 of the whole would hide a ruined new position.
    """
    actual, reference = (np.atleast_2d(each.astype(np.float32, copy=False)) for each in pair.elements())
    if not reference.size:
        return 0.0
    if not np.isfinite(reference).all():
        actual, reference = (np.where(np.isfinite(reference), each, 0) for each in (actual, reference))
    errors, energies = (np.einsum("...i,...i->...", each, each) for each in (actual - reference, reference))
    worst = 0.0
    for axis in range(errors.ndim):
        others = tuple(other for other in range(errors.ndim) if other != axis)
        error, energy = errors.sum(others, np.float64), energies.sum(others, np.float64)
        least = max(_SMALLEST_SLICE * float(energy.mean()), 1 / _LARGE)
        worst = max(worst, float(np.nan_to_num(error / np.maximum(energy, least), nan=math.inf).max()))
    return math.sqrt(worst)


def unmatched_entries(actual: Array, reference: Array) -> tuple[int, int]:
    """For a selection whose order and length may vary: how many entries lack a partner, and how many there are."""
    ours, theirs = (Counter(map(repr, np.atleast_1d(each).tolist())) for each in (actual, reference))
    count = max(ours.total(), theirs.total())
    return count - (ours & theirs).total(), count
