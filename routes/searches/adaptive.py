"""`adaptive`: test many values in each build, and let models of time, loss, failure and cost choose the next.

It screens with group tests, refines by expected improvement, and closes with routes that hold only what helps. Each
proposal is worked out afresh from the results, so that a resumed search goes on exactly as the original would.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from threadpoolctl import ThreadpoolController

from routes.hints import Hint
from routes.results import Outcome
from routes.route import Route
from routes.searches.base import Search
from routes.space import Space
from routes.surrogate.encoding import Encoding, Levels
from routes.surrogate.models import Models, most_informative
from routes.surrogate.priors import add_earlier_sweep, hinted_priors
from routes.surrogate.proposals import Proposals

_SCREENING_PER_VALUE = 0.5
_SCREENING_SHARE = 0.75
_CLOSING_SHARE = 0.04
_CHECK_EVERY = 8
_MIN_GAIN = 0.004  # With little noise, the least gain that is worth more builds.
# Patience is the number of builds with no gain after which the search may stop. Each value with no hint could hide one.
_MIN_PATIENCE = 4
_MAX_PATIENCE = 32
_SETTLED_PATIENCE = 12  # Enough once the values still in doubt together promise next to nothing.
_PATIENCE_PER_VALUE = 0.25
_MILD_INTERACTION = 0.02
_FEW_KNOBS = 32
_FEW_UNKNOWN = 4
_GAIN_PER_IDLE_BUILD = 0.03  # What must be left to gain, epsilon aside, for each build since the last one that gained.
_FEWEST_IDLE_BUILDS = 2
_REAL_GAIN = 0.01
_ADDITIVE_EVERY = 8  # Where few knobs interact, the model of single effects still chooses one build in this many.
_MAX_PENDING = 64
_THREAD_POOLS = ThreadpoolController()  # Made after NumPy and SciPy have loaded their BLAS, so that it finds both.


class Adaptive(Search):
    """Bayesian optimisation of time, constrained by loss and failure."""

    def __init__(
        self,
        space: Space,
        budget: int | None,
        seed: int,
        prior: Iterable[Outcome],
        hints: Mapping[tuple[str, str], Hint],
    ) -> None:
        self._encoding = Encoding(space.baseline, space.choices)
        # About one build for two values, as each build tests many at once. The cap keeps a huge space affordable.
        usual = min(space.reachable, 32 + round(0.45 * len(self._encoding.features)), 400)
        super().__init__(space, usual if budget is None else budget, seed, prior, hints)
        self._seed = seed % 2**64
        self._priors = hinted_priors(self._encoding, hints)
        # The values that the search has to find out about by itself.
        savings = np.array([hints.get(one, Hint()).saving for one in self._encoding.features], dtype=float)
        self._unhinted, self._unknown = np.isnan(savings), int(np.isnan(savings).sum())
        self._has_leads = bool((savings > 0).any())
        # Such a value, as a way to calibrate, can only be of use by lowering the loss of others.
        self._remedies = (savings == 0) & self._priors.loss.lossy & ~self._priors.loss.measured
        with _THREAD_POOLS.limit(limits=1, user_api="blas"):
            self._earlier_winner = add_earlier_sweep(self._encoding, self._priors, prior)

    @property
    def most_builds(self) -> int:
        return min(self.budget or 0, self._space.reachable)

    def _propose(self) -> Route | None:
        baseline = self._space.baseline
        for opening in (baseline, baseline.with_changes(self._earlier_winner)):
            if self._is_new(opening):
                return opening
        if not self._encoding.features:
            return None
        # More threads are slower on matrices this small, take cores from timings, and round differently.
        with _THREAD_POOLS.limit(limits=1, user_api="blas"):
            return self._modelled_route()

    def _modelled_route(self) -> Route | None:
        encoding, told = self._encoding, list(self._results.items())
        kept = [told[place] for place in most_informative(list(self._results.values()))]
        seen = [(route.changes, result) for route, result in kept if encoding.covers(route.changes)]
        pending = encoding.rows(route.changes for route in list(self._out)[-_MAX_PENDING:])
        models = Models(encoding, seen, self._priors, pending)
        rng, taken = np.random.default_rng([self._seed, self._spent]), np.vstack([models.rows, pending])
        proposals = Proposals(models, taken, rng, self._spent / self._limit, self._seconds)
        while True:
            wanted = self._in_order_of_preference(models, proposals)
            row = next((row for row in wanted if row is not None and proposals.is_allowed(row)), None)
            if row is None:
                return None
            if self._is_new(route := self._space.baseline.with_changes(encoding.changes(row))):
                return route
            proposals.avoid(row)  # In a long sweep the models do not hold every route.

    def _in_order_of_preference(self, models: Models, proposals: Proposals) -> Iterator[Levels | None]:
        """The search ends when none of these routes is new."""
        if not models.sound.any():
            yield proposals.safest()
            return
        spent, left = self._spent, self._limit - self._spent
        if models.passed.any() and left <= max(min(2, spent // 4), _CLOSING_SHARE * self._limit):
            if left > 1:
                yield proposals.halved_favourite()
                yield proposals.favourite
            yield from _leaner_routes(models, proposals)
            yield proposals.most_promising(proposals.min_saving)[0]
        min_gain = max(_MIN_GAIN, models.time.noise / 2)
        is_settled = _is_settled(models, proposals, min_gain)
        has_stalled = self._has_stalled(models, min_gain, is_settled)
        if self._has_leads:
            yield from self._following_hints(models, proposals, min_gain)
            if self._unknown <= _FEW_UNKNOWN and _has_little_left(models):
                return
        screening = min(_SCREENING_PER_VALUE * self._unknown, _SCREENING_SHARE * self._limit)
        is_rugged = _has_few_knobs(models) and models.time.unexplained > _MILD_INTERACTION
        is_screened = has_stalled and (is_settled or proposals.hidden_gains.sum() < 2 * min_gain)
        if spent < screening and not is_rugged and not is_screened:
            # A sweep may be cut short at any time, so what has been learnt is cashed in now and then.
            if spent % _CHECK_EVERY == 1 and proposals.lead_of_favourite() > 2 * models.time.noise:
                yield proposals.favourite
            yield proposals.group_test()
        yield proposals.slow_builds()
        yield proposals.halved_favourite()
        change_cost = proposals.min_saving / 10
        if not is_rugged or spent % _ADDITIVE_EVERY == 0:
            row, expected = proposals.most_promising(change_cost)
            if expected > min_gain or not (has_stalled or _has_few_knobs(models)):
                yield row
        # Where single effects promise nothing more, the builds until the search stalls look for combinations.
        if _has_few_knobs(models) and not has_stalled:
            if not is_rugged and spent % 2:
                yield proposals.far_route()
            yield proposals.best_combination(change_cost)[0]
        if models.passed.any():
            # A build holds one value of each knob, so a search can stall before it has been through a long list.
            yield proposals.with_untried(self._unhinted, proposals.favourite)
            yield from _leaner_routes(models, proposals)

    def _following_hints(self, models: Models, proposals: Proposals, min_gain: float) -> Iterator[Levels | None]:
        """What the hints promise comes first. A few values of which they say nothing are then added one at a time."""
        if self._spent == 1:
            yield proposals.favourite
        if self._unknown <= _FEW_UNKNOWN:
            yield proposals.with_untried(self._unhinted, proposals.favourite)
        if (missed := proposals.near_miss(min_gain)) is not None:
            yield proposals.with_untried(self._remedies, missed)

    def _has_stalled(self, models: Models, min_gain: float, is_settled: bool) -> bool:
        """Whether the latest builds have found nothing faster. The models alone are too easily convinced."""
        patience = min(_MIN_PATIENCE + _PATIENCE_PER_VALUE * self._unknown, _MAX_PATIENCE)
        something_matters = np.ptp(models.fitted) > 2 * min_gain
        # With no more results than values, effects that add up can explain any of them.
        if something_matters and len(models.rows) < min(1.5 * self._unknown, _MAX_PATIENCE):
            return False
        if something_matters and not models.lossy.any():
            # Where knobs interact, a route unlike any built may still be better.
            patience *= 2 * max(1, models.time.unexplained / _MILD_INTERACTION) ** 2
        if is_settled:
            patience = min(patience, _SETTLED_PATIENCE)
        times = np.where(models.passed, models.fitted, np.inf)
        return bool(times[: -round(patience)].min(initial=np.inf) < times.min() + min_gain)


def _has_little_left(models: Models) -> bool:
    """Whether even a route that ignored epsilon would gain too little to repay the builds that have found nothing."""
    if not models.passed.any():
        return False
    times = np.where(models.passed, models.fitted, np.inf)
    idle = len(times) - 1 - int(np.argmax(times < times.min() + _REAL_GAIN))
    effects, encoding = models.time.effects, models.encoding
    boldest = np.minimum(np.minimum.reduceat(effects, encoding.first), 0).sum()
    left = encoding.design(models.rows[[times.argmin()]])[0] @ effects - boldest
    return bool(left < 2 * _REAL_GAIN or (idle >= _FEWEST_IDLE_BUILDS and left < idle * _GAIN_PER_IDLE_BUILD))


def _is_settled(models: Models, proposals: Proposals, min_gain: float) -> bool:
    """Whether, of many knobs, those in doubt together promise next to nothing. Gains too small to keep do not count."""
    is_large = len(models.encoding.sizes) > _FEW_KNOBS
    return bool(is_large and proposals.gains_beyond(_MIN_GAIN)[~models.put_off].sum() < min_gain)


def _has_few_knobs(models: Models) -> bool:
    """Precision regions are left to the model of single effects, which starts out knowing that they tend to help."""
    is_small = len(models.encoding.sizes) <= _FEW_KNOBS and not models.lossy.any()
    return bool(is_small and models.passed.sum() > 3)


def _leaner_routes(models: Models, proposals: Proposals) -> Iterator[Levels]:
    yield proposals.trimmed_winner(proposals.min_saving)
    yield proposals.favourite
    yield proposals.trimmed_winner(models.time.noise)
