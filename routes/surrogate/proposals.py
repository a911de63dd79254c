"""The kinds of route worth building next, given the models."""

from functools import cached_property

import numpy as np

from routes.surrogate.candidates import sample_routes, within_epsilon
from routes.surrogate.climb import Score, climb
from routes.surrogate.encoding import Flags, Floats, Levels
from routes.surrogate.models import Models

_MAX_MIN_SAVING = 0.003  # A change that saves this much is kept in the closing builds, however noisy the timings.
_RISKED_GAIN = 0.05  # Taken to be at stake if a route fails, so that a tiny saving justifies no risk.
_CANDIDATES = 24
_SLOWNESS_COST = 4.0  # Log information given up per unit of log time, so that good routes come early.
_INACCURACY_COST = 0.3
_FAILURE_WORTH = 0.5  # Of a nat about failures, against settling one doubtful effect.
_MANY_KNOBS = 64  # With more, sampled routes stand in for the climb, which takes longer.
_LARGE_GAIN = 0.03


class Proposals:
    """Proposals avoid the routes in `taken`, unless they say otherwise.

    `progress` is the share of the budget that is spent, and `seconds` the time that is left.
    """

    def __init__(
        self, models: Models, taken: Levels, rng: np.random.Generator, progress: float, seconds: float
    ) -> None:
        self._models, self._encoding, self._rng = models, models.encoding, rng
        self._progress, self._seconds = progress, seconds
        # A region whose saving is too small to measure is still not idle.
        self._change_weights = np.where(models.expected_to_help, 0.1, 1)
        self._salt = rng.integers(2**62, size=taken.shape[1])
        self._built, self._taken = taken, set((taken @ self._salt).tolist())

    def is_allowed(self, row: Levels) -> bool:
        """Whether the route is new, and can be built in the time that is left."""
        return bool(self._allowed(row[None])[0])

    def avoid(self, row: Levels) -> None:
        self._taken.add(int(row @ self._salt))

    def safest(self) -> Levels | None:
        """While nothing has worked: the route likeliest to, among random ones near to and far from the baseline."""
        rows = self._encoding.random_rows(self._rng.uniform(0.05, 0.8, 200), self._rng)
        scores = self._only_allowed(lambda rows: -self._models.failure.hazard(rows, self._encoding.design(rows)))(rows)
        return rows[scores.argmax()] if scores.max() > -np.inf else None

    @cached_property
    def min_saving(self) -> float:
        """What a change must be expected to save to stay in the winner. The less noise, the less can be shown."""
        return min(_MAX_MIN_SAVING, 0.3 * self._models.time.noise)

    @cached_property
    def favourite(self) -> Levels:
        """The route believed best, holding only changes that are believed to help. It may be taken."""
        score = self._saving(self.min_saving)
        starts = np.vstack([self._ranked[0][:1], self._knapsacks])
        return climb(self._encoding, starts[score(starts).argmax()], score, self._rng, steps=8)[0]

    def lead_of_favourite(self) -> float:
        """How much faster than the best route built the favourite is believed to be."""
        favourite, built = self._saving(0)(np.stack([self.favourite, self._ranked[0][0]]))
        return float(favourite - built)

    def halved_favourite(self) -> Levels | None:
        """Values that have only been built together share the credit for a gain. This halves the largest such group."""
        models, (weights, means, spreads) = self._models, self._models.time.components()
        effects = models.time.effects
        scatter = np.sqrt((weights * (spreads**2 + (means - effects[:, None]) ** 2)).sum(axis=1))
        if not (doubtful := (effects < -_LARGE_GAIN) & (scatter > -0.3 * effects) & ~models.lossy).any():
            return None
        design = models.time.fit.design
        alike = np.flatnonzero(doubtful & (design[:, np.argmin(effects * doubtful)] == design.T).all(axis=1))
        if len(alike) < 2:
            return None
        row = self.favourite.copy()
        row[self._encoding.knob[alike[1::2]]] = 0
        return row

    def trimmed_winner(self, min_saving: float) -> Levels:
        """The fastest route measured, less the changes not expected to save that much each. It may be taken."""
        models = self._models
        winner = models.rows[np.where(models.passed, models.times, np.inf).argmin()]
        nothing = np.zeros(len(self._encoding.features), dtype=bool)
        return climb(self._encoding, winner, self._saving(min_saving), self._rng, steps=16, allowed=nothing)[0]

    @cached_property
    def hidden_gains(self) -> Floats:
        """Per feature, the saving expected from learning whether it really helps."""
        return self.gains_beyond(self.min_saving)

    def gains_beyond(self, least: float) -> Floats:
        """As `hidden_gains`, counting only what a value saves beyond `least`."""
        models = self._models
        weights, means, spreads = models.time.components()
        sign = np.where(models.time.effects < 0, 1, -1)[:, None]
        gains: Floats = (weights * spreads * _ramp((sign * means - least) / spreads)).sum(axis=1)
        gains *= 1 - models.failure.blame
        return gains

    def group_test(self) -> Levels | None:
        """A route with many doubtful values at once, chosen to teach the most about those that may hide a gain."""
        models, gains = self._models, self.hidden_gains + 1e-12
        gains /= np.average(gains, weights=gains)

        def worth(rows: Levels) -> Floats:
            design = self._encoding.design(rows)
            mean, settled = models.time.information(design)
            works, accurate = models.chances(rows, design)
            chance = np.exp(works)
            of_failure = -chance * works - (1 - chance) * np.log1p(1e-9 - chance)
            information = np.log(chance * (settled @ gains) + _FAILURE_WORTH * abs(of_failure) + 1e-9)
            total: Floats = information + _INACCURACY_COST * np.maximum(accurate, -4) - _SLOWNESS_COST * mean
            return total - self._log_cost(rows)

        rows = self._samples(np.full(_CANDIDATES, 1 - 0.8 * self._progress))
        scores = self._only_allowed(worth)(rows)
        return rows[scores.argmax()] if scores.max() > -np.inf else None

    def far_route(self) -> Levels:
        """A check on the model that effects add up: a route with most knobs changed, of those likely to work."""
        rows = self._encoding.random_rows(np.full(_CANDIDATES, 0.7), self._rng)
        works = self._models.chances(rows, self._encoding.design(rows))[0] - self._log_cost(rows)
        row: Levels = rows[np.argmax(works >= works.max() - 0.2)]
        return row

    def slow_builds(self) -> Levels | None:
        """The best route plus the values that have been put off for their build time."""
        best, costs = self._ranked[0][0], self._models.cost[0]
        [due] = self._encoding.cheapest(np.where(self._models.put_off, -np.exp(-costs), 0.0)[None])
        return np.where(due > 0, due, best) if due.any() else None

    def with_untried(self, features: Flags, row: Levels) -> Levels | None:
        """`row` plus the first of these values that no route has had."""
        encoding = self._encoding
        untried = np.flatnonzero(features & ~encoding.design(self._built).any(axis=0))
        if not len(untried):
            return None
        row = row.copy()
        row[encoding.knob[untried[0]]] = encoding.level[untried[0]]
        return row

    def near_miss(self, min_gain: float) -> Levels | None:
        """The route that missed epsilon by least, of those that are faster than the best by that much."""
        models = self._models
        missed = models.sound & ~models.passed & (models.fitted < self._ranked[1][0] - min_gain)
        return models.rows[np.where(missed, models.losses, np.inf).argmin()] if missed.any() else None

    def most_promising(self, change_cost: float) -> tuple[Levels | None, float]:
        """The route with the greatest expected improvement (Jones et al. 1998), and that improvement."""
        built, times = self._ranked
        costs = times + change_cost * self._changes(built)
        to_beat = costs.min()
        # Doubt that a route shares with the best is no reason to build it, or inert changes would look promising.
        rival = built[costs.argmin()] if self._models.passed.any() else None

        def improvement(rows: Levels) -> Floats:
            mean, deviation, works, accurate = self._models.predict(rows, rival)
            lead = to_beat - mean - change_cost * self._changes(rows)
            # A value that either hurts or does nothing has a wide posterior, but no gain to offer.
            hidden = abs(self._encoding.design(rows) - self._encoding.design(built[:1])) @ self.hidden_gains
            narrow = np.minimum(deviation, self._models.time.interaction)
            expected = np.minimum(deviation * _ramp(lead / deviation), narrow * _ramp(lead / narrow) + hidden)
            total: Floats = np.log(expected) + works + accurate
            return total

        samples = self._samples(self._rng.uniform(0.1, 0.7, _CANDIDATES))
        return self._best_near(built[:8], improvement, np.vstack([samples, self._knapsacks]))

    def best_combination(self, change_cost: float) -> tuple[Levels | None, float]:
        """As `most_promising`, but by the model that assumes no effect adds up. Some route must have passed."""
        models = self._models
        built = models.rows[models.passed][np.argsort(models.times[models.passed], kind="stable")]
        to_beat = (models.speed.predict(built)[0] - change_cost * self._changes(built)).max()

        def improvement(rows: Levels) -> Floats:
            mean, deviation = models.speed.predict(rows)
            works, accurate = models.chances(rows, self._encoding.design(rows))
            if models.limits:
                works = works / 2 + models.limits.log_chance(rows)
            lead = mean - change_cost * self._changes(rows) - to_beat
            total: Floats = np.log(deviation * _ramp(lead / deviation)) + works + accurate
            return total

        return self._best_near(built[:16], improvement, self._encoding.random_rows(np.full(300, 0.8), self._rng))

    def _best_near(self, built: Levels, log_improvement: Score, others: Levels) -> tuple[Levels | None, float]:
        """Climbs from the best of `others`, and from the best of some mutations of `built`."""
        score, rng = self._only_allowed(lambda rows: log_improvement(rows) - self._log_cost(rows)), self._rng
        steps = 5 if len(built[0]) <= _MANY_KNOBS else 0
        parents = built[rng.integers(len(built), size=40 * steps + 20)]
        mutated = rng.random(parents.shape) < rng.uniform(1, 6, (len(parents), 1)) / parents.shape[1]
        near = np.where(mutated, rng.integers(self._encoding.sizes, size=parents.shape), parents)
        ends = [climb(self._encoding, rows[score(rows).argmax()], score, rng, steps) for rows in (near, others)]
        row, best = max(ends, key=lambda end: end[1])
        return (row, float(np.exp(log_improvement(row[None])[0]))) if best > -np.inf else (None, 0.0)

    def _changes(self, rows: Levels) -> Floats:
        changes: Floats = self._encoding.design(rows) @ self._change_weights
        return changes

    def _samples(self, spreads: Floats) -> Levels:
        """Each spread gives a far route and a bolder near one. Both come closer to the best as the budget runs out."""
        reach = np.repeat([0.5 - 0.2 * self._progress, 0.3 - 0.24 * self._progress], len(spreads))
        spreads, cooling = np.r_[spreads, 1.3 * spreads], 1 - self._progress
        return sample_routes(self._models, self._ranked[0][0], spreads, reach, cooling, self._rng)

    @cached_property
    def _knapsacks(self) -> Levels:
        """The routes believed to save most within epsilon, with more and less of it to spare."""
        effects = (
            self._models.time.effects
            + self.min_saving * self._change_weights
            + _RISKED_GAIN * self._models.failure.blame
        )
        room = np.linspace(0.5, 1.2, 15)
        return within_epsilon(self._models, np.tile(effects, (len(room), 1)), room)

    def _log_cost(self, rows: Levels) -> Floats:
        """Promise is divided by build time, but less so as the budget runs out: cost cooling (Lee et al. 2020)."""
        cooled: Floats = (1 - self._progress) * np.maximum(self._encoding.design(rows) @ self._models.cost[0], -1)
        return cooled

    @cached_property
    def _ranked(self) -> tuple[Levels, Floats]:
        """The routes that passed (else those that came nearest), best first, and the log times to beat."""
        models = self._models
        if not models.passed.any():
            rows = models.rows[models.sound][np.argsort(models.losses[models.sound], kind="stable")]
            return rows, np.full(len(rows), models.log_times[models.ran].max() + 1)
        rows, means = models.rows[models.passed], models.fitted[models.passed]
        order = np.argsort(means, kind="stable")
        return rows[order], means[order]

    def _saving(self, change_cost: float) -> Score:
        def saving(rows: Levels) -> Floats:
            mean, _, works, accurate = self._models.predict(rows)
            saved = self._ranked[1][0] + _RISKED_GAIN - mean
            expected: Floats = np.minimum(saved, saved * np.exp(works + accurate))
            expected -= change_cost * self._changes(rows)
            return expected

        return saving

    def _allowed(self, rows: Levels) -> Flags:
        allowed = np.array([key not in self._taken for key in (rows @ self._salt).tolist()])
        if self._seconds < np.inf:
            effects, usual = self._models.cost
            allowed &= usual * np.exp(self._encoding.design(rows) @ effects) <= self._seconds
        return allowed

    def _only_allowed(self, score: Score) -> Score:
        return lambda rows: np.where(self._allowed(rows), score(rows), -np.inf)


def _ramp(z: Floats) -> Floats:
    """About E[max(0, z + N(0, 1))], with the heavier tails that an imperfect model calls for."""
    ramp: Floats = np.logaddexp(0, 1.7 * np.maximum(z, -300)) / 1.7
    return ramp
