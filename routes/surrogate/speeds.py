"""A model of speed for few knobs that interact strongly: a Gaussian process that assumes nothing adds up.

It fits speed, not log time, so that it spends itself on the good routes: all very slow ones look alike to it.
"""

import numpy as np

from routes.surrogate.encoding import Encoding, Floats, Levels
from routes.surrogate.sparse import whitener

_ANY_CHANGE = 0.4  # Between numbered values, the distance that does not depend on how far apart they are.
_USUAL_DECAY = 2.0  # Of the similarity of two routes that differ in every knob.
_USUAL_JITTER = 0.02
_MIN_JITTER = 1e-4
_ROUNDS = 12


class SpeedModel:
    """Similarity fades at a learnt rate for each knob. `pending` routes narrow the predictions as if measured."""

    def __init__(self, encoding: Encoding, rows: Levels, speeds: Floats, pending: Levels) -> None:
        self._level, self._scale = speeds.mean(), speeds.std() + 1e-9
        target = (speeds - self._level) / self._scale
        tables = [encoding.distances(knob, _ANY_CHANGE) for knob in range(len(encoding.sizes))]
        apart = np.stack([table[np.ix_(levels, levels)] for table, levels in zip(tables, rows.T, strict=True)])
        rates, self._size, jitter = _likeliest(apart, target)
        known = np.vstack([rows, pending])
        self._from_known = [rate * table[:, levels] for rate, table, levels in zip(rates, tables, known.T, strict=True)]
        self._white = whitener(self._shared(known) + jitter * np.eye(len(known)))
        measured = self._white[: len(rows), : len(rows)]
        self._weights = measured.T @ (measured @ target)

    def predict(self, rows: Levels) -> tuple[Floats, Floats]:
        """The mean and standard deviation of each route's speed."""
        shared = self._shared(rows)
        explained = shared @ self._white.T
        variance = np.maximum(1 + self._size - np.einsum("ij,ij->i", explained, explained), 1e-10)
        mean = shared[:, : len(self._weights)] @ self._weights
        return self._level + self._scale * mean, self._scale * np.sqrt(variance)

    def _shared(self, rows: Levels) -> Floats:
        distance = sum(table[levels] for table, levels in zip(self._from_known, rows.T, strict=True))
        shared: Floats = 1 + self._size * np.exp(-distance)
        return shared


def _likeliest(apart: Floats, target: Floats) -> tuple[Floats, float, float]:
    """Each knob's rate, the process's variance and the jitter's, under log-normal priors.

    Steps follow the slope's sign and halve when it turns, which needs no line search and no earlier fit.
    """
    usual = np.log(np.r_[np.full(len(apart), _USUAL_DECAY / len(apart)), 1.0, _USUAL_JITTER])
    logs, last, steps = usual, np.zeros(len(usual)), np.full(len(usual), 0.5)
    flat, eye = apart.reshape(len(apart), -1), np.eye(len(target))
    for _ in range(_ROUNDS):
        rates, (size, jitter) = np.exp(logs[:-2]), np.exp(logs[-2:])
        shared = size * np.exp(-(rates @ flat)).reshape(eye.shape)
        white = whitener(1 + shared + (jitter + _MIN_JITTER) * eye)
        inverse = white.T @ white
        weights = inverse @ target
        pull = (np.outer(weights, weights) - inverse) / 2
        slope = np.r_[-rates * (flat @ (pull * shared).ravel()), np.vdot(pull, shared), jitter * np.trace(pull)]
        direction = np.sign(slope - (logs - usual))
        steps = np.where(direction * last < 0, steps / 2, steps)
        logs, last = logs + steps * direction, direction
    return np.exp(logs[:-2]), float(np.exp(logs[-2])), float(np.exp(logs[-1])) + _MIN_JITTER
