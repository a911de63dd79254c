"""The kinds of route worth building next, given what is believed."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from routes.surrogate.beliefs import Beliefs
from routes.surrogate.climb import Score, climb
from routes.surrogate.encoding import Flags, Floats, Levels

WORTHWHILE = 0.003  # A change must be expected to save this share of the time to stay in the winner.
_GROUP_SHARE = 0.3
_RISK_AVERSION = 1.0
_OPEN_SHARE = 0.1
_SCREEN_STEPS = 4
_LOSS_AVERSION = 0.3


class Proposals:
    """`is_new` says which routes are neither told nor out."""

    def __init__(self, beliefs: Beliefs, is_new: Callable[[Levels], Flags], rng: np.random.Generator) -> None:
        self._beliefs, self._encoding, self._is_new, self._rng = beliefs, beliefs.encoding, is_new, rng

    def safest(self) -> Levels | None:
        """While nothing has worked: the route likeliest to, among random ones near to and far from the baseline."""
        density = self._rng.uniform(0.05, 0.6, (200, 1))
        rows = self._encoding.random_rows(len(density), density, self._rng)
        rows = rows[self._is_new(rows)]
        return rows[self._beliefs.failure.hazard(rows).argmin()] if len(rows) else None

    @cached_property
    def _ranked(self) -> tuple[Levels, Floats]:
        """The routes that passed (else those that came nearest), best first, and their likely log times."""
        beliefs = self._beliefs
        if not beliefs.passed.any():
            rows = beliefs.rows[beliefs.sound][np.argsort(beliefs.losses[beliefs.sound], kind="stable")]
            return rows, np.full(len(rows), np.log(beliefs.times[beliefs.ran].max()) + 1)
        rows = beliefs.rows[beliefs.passed]
        means = beliefs.predict(rows)[0]
        order = np.argsort(means, kind="stable")
        return rows[order], means[order]

    def _expected_saving(self, rows: Levels) -> Floats:
        mean, _, works, accurate = self._beliefs.predict(rows)
        saving = self._ranked[1][0] + 0.05 - mean
        return np.minimum(saving, saving * np.exp(works + accurate)) - WORTHWHILE * np.count_nonzero(rows, axis=1)

    @cached_property
    def favourite(self) -> Levels:
        """The route believed best, holding only changes that are believed to help."""
        return climb(self._encoding, self._ranked[0][0], self._expected_saving, self._rng, steps=12)[0]

    @cached_property
    def favourite_s_lead(self) -> float:
        """How much faster than the best route built the favourite is believed to be."""
        return float(
            np.subtract(*self._expected_saving(np.stack([self.favourite, self._ranked[0][0]])))
        ) - WORTHWHILE * (np.count_nonzero(self._ranked[0][0]) - np.count_nonzero(self.favourite))

    def trimmed_winner(self) -> Levels:
        """The fastest route measured, less the changes that are not believed to help."""
        beliefs = self._beliefs
        winner = beliefs.rows[np.where(beliefs.passed, beliefs.times, np.inf).argmin()]
        nothing = np.zeros(len(self._encoding.features), dtype=bool)
        return climb(self._encoding, winner, self._expected_saving, self._rng, steps=12, allowed=nothing)[0]

    @cached_property
    def hidden_gains(self) -> Floats:
        """Per feature, the saving expected from learning whether the favourite is right about it."""
        fit = self._beliefs.time.fit
        spread = np.sqrt(fit.variances[:, 1:])
        sign = np.where(fit.mean < 0, 1, -1)[:, None]
        wrong = spread * _ramp(sign * fit.means[:, 1:] / spread)
        gains: Floats = (fit.membership[:, 1:] * wrong).sum(axis=1) * (1 - self._beliefs.failure.blame)
        return gains

    def group_test(self) -> Levels | None:
        """The favourite with many doubtful values at once, chosen so that the result is the hardest to foresee."""
        encoding, anchor = self._encoding, self.favourite
        doubtful = self.hidden_gains >= _OPEN_SHARE * np.quantile(self.hidden_gains, 0.7)
        largest = max(4.0, _GROUP_SHARE * len(anchor))

        def surprise(rows: Levels) -> Floats:
            _, deviation, works, accurate = self._beliefs.predict(rows)
            excess = np.maximum(np.count_nonzero(rows != anchor, axis=1) - largest, 0)
            return np.log(deviation) + _RISK_AVERSION * works + _LOSS_AVERSION * accurate - excess

        density = self._rng.uniform(0.2, 1, (16, 1)) * largest / len(anchor)
        rows = encoding.random_rows(len(density), density, self._rng)
        rows = np.where((rows > 0) & (anchor == 0) & doubtful[encoding.first + rows - 1], rows, anchor)
        score = self._only_new(surprise)
        row, best = climb(encoding, rows[score(rows).argmax()], score, self._rng, _SCREEN_STEPS, doubtful)
        return row if best > -np.inf else None

    def most_promising(self, change_cost: float = 0.0) -> tuple[Levels | None, float]:
        """The new route with the greatest expected improvement on the best so far, and that improvement."""
        built, best_time = self._ranked[0], self._ranked[1][0]
        best_time += change_cost * np.count_nonzero(built[0])

        def improvement(rows: Levels) -> Floats:
            mean, deviation, works, accurate = self._beliefs.predict(rows)
            lead = best_time - mean - change_cost * np.count_nonzero(rows, axis=1)
            return np.log(deviation * _ramp(lead / deviation)) + works + accurate

        score, rng = self._only_new(improvement), self._rng
        parents = built[rng.integers(min(len(built), 8), size=120)]
        density = rng.uniform(1, 6, (len(parents), 1)) / parents.shape[1]
        rows = np.where(
            rng.random(parents.shape) < density, rng.integers(self._encoding.sizes, size=parents.shape), parents
        )
        starts = built[0], rows[score(rows).argmax()]
        row, best = max((climb(self._encoding, start, score, rng, steps=5) for start in starts), key=lambda end: end[1])
        return (row if best > -np.inf else None), float(np.exp(best))

    def _only_new(self, score: Score) -> Score:
        return lambda rows: np.where(self._is_new(rows), score(rows), -np.inf)


def _ramp(z: Floats) -> Floats:
    """About E[max(0, z + N(0, 1))], with the heavier tails that an imperfect model calls for."""
    ramp: Floats = np.logaddexp(0, 1.7 * np.maximum(z, -300)) / 1.7
    return ramp
