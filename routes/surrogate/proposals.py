"""The kinds of route worth building next, given what is believed."""

from functools import cached_property

import numpy as np

from routes.surrogate.beliefs import Beliefs
from routes.surrogate.climb import Score, climb
from routes.surrogate.encoding import Floats, Levels

WORTHWHILE = 0.003  # A change must be expected to save this share of the time to stay in the winner.
_RISKED_GAIN = 0.05  # Taken to be at stake if a route fails, so that a tiny saving justifies no risk.
_GROUP_SHARE = 0.45  # Of all knobs. Larger groups stray too far from any route that would be shipped.
_DOUBTFUL_SHARE = 0.2  # Of the usual hidden gain: a value with less stays out of groups.
_SLOWNESS_COST = 1.0  # Information, in nats, given up per unit of log time, so that good routes come early.
_INACCURACY_COST = 0.3
_GROUP_STEPS = 2
_DROPPED_SHARE = 0.4  # Of the favourite's doubtful values. Values always tested together cannot be told apart.

_OVERLOOKED_GAIN = 0.0005  # Still expected of a value that seems to do nothing, until fast routes have held it.
_CLOUDING_SLOWNESS = 0.1  # A route this far behind the best, in log time, counts as half a test.
_CONVINCING_TESTS = 4
_NEARLY_AS_FAST = 0.05


class Proposals:
    """Proposals avoid the routes in `taken`, unless they say otherwise."""

    def __init__(self, beliefs: Beliefs, taken: Levels, rng: np.random.Generator) -> None:
        self._beliefs, self._encoding, self._rng = beliefs, beliefs.encoding, rng
        self._salt = rng.integers(2**62, size=taken.shape[1])
        self._taken = set((taken @ self._salt).tolist())

    def is_new(self, row: Levels) -> bool:
        return int(row @ self._salt) not in self._taken

    def avoid(self, row: Levels) -> None:
        self._taken.add(int(row @ self._salt))

    def safest(self) -> Levels | None:
        """While nothing has worked: the route likeliest to, among random ones near to and far from the baseline."""
        rows = self._encoding.random_rows(self._rng.uniform(0.05, 0.8, 200), self._rng)
        scores = self._only_new(lambda rows: -self._beliefs.failure.hazard(rows, self._encoding.design(rows)))(rows)
        return rows[scores.argmax()] if scores.max() > -np.inf else None

    @cached_property
    def favourite(self) -> Levels:
        """The route believed best, holding only changes that are believed to help. It may be taken."""
        return climb(self._encoding, self._ranked[0][0], self._saving(WORTHWHILE), self._rng, steps=12)[0]

    def lead_of_favourite(self) -> float:
        """How much faster than the best route built the favourite is believed to be."""
        favourite, built = self._saving(0)(np.stack([self.favourite, self._ranked[0][0]]))
        return float(favourite - built)

    def trimmed_winner(self, least_saving: float) -> Levels:
        """The fastest route measured, less the changes not expected to save that much each. It may be taken."""
        beliefs = self._beliefs
        winner = beliefs.rows[np.where(beliefs.passed, beliefs.times, np.inf).argmin()]
        nothing = np.zeros(len(self._encoding.features), dtype=bool)
        return climb(self._encoding, winner, self._saving(least_saving), self._rng, steps=16, allowed=nothing)[0]

    @cached_property
    def hidden_gains(self) -> Floats:
        """Per feature, the saving expected from learning whether it really helps."""
        fit = self._beliefs.time.fit
        spread = np.sqrt(fit.variances[:, 1:])
        sign = np.where(fit.mean < 0, 1, -1)[:, None]
        regret = spread * _ramp(sign * fit.means[:, 1:] / spread)
        gains: Floats = (fit.membership[:, 1:] * regret).sum(axis=1)
        # The fit can write off a helper that it has only met in slow routes, and would then never test it again.
        clear_tests = 1 / (1 + ((fit.target - fit.target.min()) / _CLOUDING_SLOWNESS) ** 2) @ fit.design
        gains += _OVERLOOKED_GAIN * np.exp(-clear_tests / _CONVINCING_TESTS) * fit.membership[:, 0]
        gains *= 1 - self._beliefs.failure.blame
        return gains

    def group_test(self) -> Levels | None:
        """The favourite with many doubtful values at once, chosen so that the result teaches the most."""
        encoding, anchor, noise = self._encoding, self.favourite, self._beliefs.time.noise
        doubtful = self.hidden_gains >= _DOUBTFUL_SHARE * np.quantile(self.hidden_gains, 0.7)
        largest = max(4.0, _GROUP_SHARE * len(anchor))

        def worth(rows: Levels) -> Floats:
            mean, deviation, works, accurate = self._beliefs.predict(rows)
            chance = np.exp(works)
            of_time = chance * np.log1p((deviation / noise) ** 2) / 2
            of_failure = -chance * works - (1 - chance) * np.log(1.000001 - chance)
            excess = np.maximum(np.count_nonzero(rows != anchor, axis=1) - largest, 0)
            inaccuracy = _INACCURACY_COST * np.maximum(accurate, -4)
            total: Floats = of_time + of_failure + inaccuracy - _SLOWNESS_COST * mean - excess
            return total

        rows = encoding.random_rows(self._rng.uniform(0.2, 1, 16) * largest / len(anchor), self._rng)
        rows = np.where((rows > 0) & (anchor == 0) & doubtful[encoding.first + rows - 1], rows, anchor)
        unsure = np.logical_or.reduceat(doubtful & (anchor[encoding.knob] == encoding.level), encoding.first)
        rows[unsure & (self._rng.random(rows.shape) < _DROPPED_SHARE)] = 0
        score = self._only_new(worth)
        row, best = climb(encoding, rows[score(rows).argmax()], score, self._rng, _GROUP_STEPS, doubtful)
        return row if best > -np.inf else None

    def spend_slack(self) -> Levels | None:
        """The best route plus the lossy values that no route nearly as fast has held, as many as epsilon allows."""
        beliefs, encoding, best = self._beliefs, self._encoding, self._ranked[0][0]
        is_near = beliefs.log_times[beliefs.ran] < self._ranked[1][0] + _NEARLY_AS_FAST
        untried = beliefs.lossy & ~beliefs.time.fit.design[is_near].any(axis=0) & (best[encoding.knob] == 0)
        if not untried.any():
            return None

        def values_gained(rows: Levels) -> Floats:
            design = encoding.design(rows)
            works, accurate = beliefs.chances(rows, design)
            keeps_best = ((rows == best) | (best == 0)).all(axis=1)
            expected: Floats = keeps_best * design[:, untried].sum(axis=1) * np.exp(works + accurate)
            return expected

        row, gained = climb(encoding, best, values_gained, self._rng, steps=4, allowed=untried)
        return row if gained > 0.5 else None

    def most_promising(self, change_cost: float) -> tuple[Levels | None, float]:
        """The route with the greatest expected improvement on the best so far, and that improvement."""
        built, times = self._ranked
        costs = times + change_cost * np.count_nonzero(built, axis=1)
        to_beat = costs.min()
        # Doubt that a route shares with the best is no reason to build it, or inert changes would look promising.
        rival = built[costs.argmin()] if self._beliefs.passed.any() else None

        def improvement(rows: Levels) -> Floats:
            mean, deviation, works, accurate = self._beliefs.predict(rows, rival)
            lead = to_beat - mean - change_cost * np.count_nonzero(rows, axis=1)
            total: Floats = np.log(deviation * _ramp(lead / deviation)) + works + accurate
            return total

        return self._best_near(built[:8], improvement, tries=120)

    def best_combination(self, change_cost: float) -> tuple[Levels | None, float]:
        """As `most_promising`, but by the model that assumes no effect adds up. Some route must have passed."""
        beliefs = self._beliefs
        built = beliefs.rows[beliefs.passed][np.argsort(beliefs.times[beliefs.passed], kind="stable")]
        to_beat = (beliefs.speed.predict(built)[0] - change_cost * np.count_nonzero(built, axis=1)).max()

        def improvement(rows: Levels) -> Floats:
            mean, deviation = beliefs.speed.predict(rows)
            works, accurate = beliefs.chances(rows, self._encoding.design(rows))
            lead = mean - change_cost * np.count_nonzero(rows, axis=1) - to_beat
            total: Floats = np.log(deviation * _ramp(lead / deviation)) + works + accurate
            return total

        return self._best_near(built[:16], improvement, tries=200)

    def _best_near(self, built: Levels, log_improvement: Score, tries: int) -> tuple[Levels | None, float]:
        """Climbs from the first of `built`, and from the best of some mutations of them all."""
        score, rng = self._only_new(log_improvement), self._rng
        parents = built[rng.integers(len(built), size=tries)]
        mutated = rng.random(parents.shape) < rng.uniform(1, 6, (len(parents), 1)) / parents.shape[1]
        rows = np.where(mutated, rng.integers(self._encoding.sizes, size=parents.shape), parents)
        ends = [climb(self._encoding, start, score, rng, steps=5) for start in (built[0], rows[score(rows).argmax()])]
        row, best = max(ends, key=lambda end: end[1])
        return (row if best > -np.inf else None), float(np.exp(best))

    @cached_property
    def _ranked(self) -> tuple[Levels, Floats]:
        """The routes that passed (else those that came nearest), best first, and the log times to beat."""
        beliefs = self._beliefs
        if not beliefs.passed.any():
            rows = beliefs.rows[beliefs.sound][np.argsort(beliefs.losses[beliefs.sound], kind="stable")]
            return rows, np.full(len(rows), beliefs.log_times[beliefs.ran].max() + 1)
        rows = beliefs.rows[beliefs.passed]
        means = beliefs.time.predict(self._encoding.design(rows))[0]
        order = np.argsort(means, kind="stable")
        return rows[order], means[order]

    def _saving(self, change_cost: float) -> Score:
        def saving(rows: Levels) -> Floats:
            mean, _, works, accurate = self._beliefs.predict(rows)
            saved = self._ranked[1][0] + _RISKED_GAIN - mean
            expected: Floats = np.minimum(saved, saved * np.exp(works + accurate))
            expected -= change_cost * np.count_nonzero(rows, axis=1)
            return expected

        return saving

    def _only_new(self, score: Score) -> Score:
        def new_only(rows: Levels) -> Floats:
            return np.where([key in self._taken for key in (rows @ self._salt).tolist()], -np.inf, score(rows))

        return new_only


def _ramp(z: Floats) -> Floats:
    """About E[max(0, z + N(0, 1))], with the heavier tails that an imperfect model calls for."""
    ramp: Floats = np.logaddexp(0, 1.7 * np.maximum(z, -300)) / 1.7
    return ramp
