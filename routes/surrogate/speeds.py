"""Models for few knobs that interact strongly: Gaussian processes that assume nothing adds up.

One fits speed, not log time, so that it spends itself on the good routes: all very slow ones look alike to it. The
other learns limits such as a cap on the product of several sizes. See Rasmussen and Williams (2006), chapters 3 and 5.
"""

import numpy as np

from routes.surrogate.encoding import Encoding, Flags, Floats, Levels
from routes.surrogate.sparse import whitener

_USUAL_DECAY = 1.5  # Of the similarity of two routes that differ in every knob.
_USUAL_JITTER = 0.01
_MIN_JITTER = 1e-4
_ROUNDS = 8
_LIMIT_SLOPE = 5.0  # In log odds, over the whole range of a numbered knob.
_LIMIT_SPREAD = 2.0
_LIMIT_DECAY = 3.0
_NEWTON_STEPS = 5


class SpeedModel:
    """Similarity fades at a learnt rate for each way in which a knob's values differ.

    `pending` routes narrow the predictions as if measured.
    """

    def __init__(self, encoding: Encoding, rows: Levels, speeds: Floats, pending: Levels) -> None:
        self._level, self._scale = speeds.mean(), speeds.std() + 1e-9
        target = (speeds - self._level) / self._scale
        ways = [(knob, table) for knob in range(len(encoding.sizes)) for table in encoding.differences(knob)]
        apart = np.stack([table[rows[:, knob]][:, rows[:, knob]] for knob, table in ways])
        rates, self._size, jitter = _likeliest(apart, target)
        known = np.vstack([rows, pending])
        self._from_known = [np.zeros((size, len(known))) for size in encoding.sizes]
        for rate, (knob, table) in zip(rates, ways, strict=True):
            self._from_known[knob] += rate * table[:, known[:, knob]]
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


class LimitModel:
    """Whether a route works, as a trend in the numbered knobs' ranks and a local part, by the Laplace approximation."""

    def __init__(self, encoding: Encoding, rows: Levels, worked: Flags) -> None:
        self._encoding, self._ranks = encoding, encoding.ranks(rows)
        self._from_known = [encoding.distances(knob)[:, levels] for knob, levels in enumerate(rows.T)]
        shared, odds = self._shared(rows), np.zeros(len(rows))
        for _ in range(_NEWTON_STEPS):
            chance = 1 / (1 + np.exp(-odds))
            variance = 1 / (chance * (1 - chance) + 1e-6)
            self._weights = np.linalg.solve(shared + np.diag(variance), odds + (worked - chance) * variance)
            odds = shared @ self._weights

    def log_chance(self, rows: Levels) -> Floats:
        log_chance: Floats = -np.logaddexp(0, -self._shared(rows) @ self._weights)
        return log_chance

    def _shared(self, rows: Levels) -> Floats:
        distance = sum(table[levels] for table, levels in zip(self._from_known, rows.T, strict=True))
        local = 1 + np.exp(-_LIMIT_DECAY / len(self._from_known) * distance)
        shared: Floats = _LIMIT_SLOPE**2 * self._encoding.ranks(rows) @ self._ranks.T + _LIMIT_SPREAD**2 * local
        return shared


def _likeliest(apart: Floats, target: Floats) -> tuple[Floats, float, float]:
    """Each rate, the process's variance and the jitter's, under log-normal priors.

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
