"""Why routes fail: a route fails if it holds a bad value, or a bad pair of values, or now and then for no reason.

Whatever has been in a working route is cleared. Belief propagation (Pearl 1988) shares each failure among the
suspects left in it, so that one culprit common to many failures excuses the rest. Default values are suspects too: the
baseline may fail.
"""

import numpy as np

from routes.surrogate.encoding import Encoding, Flags, Floats, Levels

_ROUNDS = 12
_MAX_PAIRS = 400
_RATE_PRIOR_VALUES = 30.0
_SAFE_SHARE = 0.05  # Of the usual risk, for a value that is known to have run.


class FailureModel:
    """A noisy-OR model of failure. `blame` is the chance that each feature makes a route fail."""

    def __init__(self, encoding: Encoding, rows: Levels, failed: Flags, hints: Floats, safe: Flags) -> None:
        self._offsets = np.cumsum(encoding.sizes) - encoding.sizes
        features = self._offsets[encoding.knob] + encoding.level
        held = self._held(rows, int(encoding.sizes.sum()))
        good, bad = held[~failed], held[failed]
        suspect: Flags = good.sum(axis=0) == 0
        unexplained = bad[~(bad & suspect).any(axis=1)]
        self._pairs, pair_prior = _suspect_pairs(good, bad if len(unexplained) > 1 else unexplained, len(unexplained))
        self._leak = (len(unexplained) + 0.1) / (len(unexplained) + len(good) + 10)
        usual = min(0.04, 3 / len(features))
        tried = held[:, features].any(axis=0)
        prior = np.r_[np.full(held.shape[1], 0.1 / len(self._offsets)), np.full(self._pairs.shape[1], pair_prior)]
        causes = np.hstack([bad & suspect, bad[:, self._pairs[0]] & bad[:, self._pairs[1]]])
        rate = usual
        for _ in range(2):
            prior[features] = np.maximum(rate * np.where(safe, _SAFE_SHARE, 1), hints)
            blame = _blame(causes, prior, self._leak / 2)
            blame[: len(suspect)] *= suspect
            rate = (blame[features][tried].sum() + _RATE_PRIOR_VALUES * usual) / (tried.sum() + _RATE_PRIOR_VALUES)
        self.blame: Floats = blame[features]
        hazards = -np.log1p(-np.minimum(blame, 0.999))
        self._hazards, self._pair_hazards = hazards[features], hazards[len(suspect) :]
        self._knob, self._width = encoding.knob, len(suspect)
        self._default_blame = blame[self._offsets]

    def hazard(self, rows: Levels, design: Floats) -> Floats:
        """Minus the log of each route's chance to work, apart from failures that no choice avoids."""
        total: Floats = design @ self._hazards
        if culprits := self._default_blame.sum():
            # The baseline's failure is certain, so a route that keeps all of its suspects has no chance.
            kept = culprits - design @ self._default_blame[self._knob]
            total -= max(culprits, 1) * np.log1p(-0.999 * kept / max(culprits, 1))
        if len(self._pair_hazards):
            held = self._held(rows, self._width)
            total += (held[:, self._pairs[0]] & held[:, self._pairs[1]]) @ self._pair_hazards
        return total

    def _held(self, rows: Levels, width: int) -> Flags:
        held = np.zeros((len(rows), width), dtype=bool)
        np.put_along_axis(held, rows + self._offsets, True, axis=1)
        return held


def _suspect_pairs(good: Flags, bad: Flags, unexplained: int) -> tuple[Levels, float]:
    """The pairs of values most often in `bad` routes and never in a `good` one, and the prior chance of each.

    Pairs come under suspicion only once there are failures that no single value explains.
    """
    if not unexplained:
        return np.zeros((2, 0), dtype=np.intp), 0.0
    values = np.flatnonzero(bad.any(axis=0))
    worked, broke = good[:, values].astype(np.float32), bad[:, values].astype(np.float32)
    counts = np.triu(broke.T @ broke * (worked.T @ worked == 0), 1)
    pairs = np.array(np.nonzero(counts))
    likeliest = np.argsort(-counts[pairs[0], pairs[1]], kind="stable")[:_MAX_PAIRS]
    return values[pairs[:, likeliest]], min(0.1, unexplained / max(len(likeliest), 1))


def _blame(causes: Flags, prior: Floats, leak: float) -> Floats:
    """The chance that each cause is real, given that every row of `causes` holds a real one or leaked."""
    failure, cause = np.nonzero(causes)
    prior_odds = np.log(prior / (1 - prior))
    support = np.zeros(len(cause))
    for _ in range(_ROUNDS if len(cause) else 0):
        odds = prior_odds + np.bincount(cause, support, len(prior))
        hazard = np.logaddexp(0, odds[cause] - support)
        others = np.maximum(np.bincount(failure, hazard)[failure] - hazard, 0) + leak
        support = (support - np.log(-np.expm1(-others))) / 2
    blame: Floats = np.exp(-np.logaddexp(0, -prior_odds - np.bincount(cause, support, len(prior))))
    return blame
