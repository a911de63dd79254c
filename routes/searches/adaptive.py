"""`adaptive`: test many values in each build, and let models of time, loss and failure choose the next.

It screens with group tests, refines by expected improvement, and closes with routes that hold only what helps. Each
proposal is worked out afresh from the results, so that a resumed search goes on exactly as the original would.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from routes.route import Route
from routes.searches.base import Outcome, Search
from routes.space import Space
from routes.surrogate.beliefs import Beliefs, most_telling
from routes.surrogate.encoding import Encoding, Levels
from routes.surrogate.proposals import WORTHWHILE, Proposals
from routes.surrogate.warm_start import read_prior

_SCREENING_PER_VALUE = 0.5
_SCREENING_SHARE = 0.8
_CLOSING_SHARE = 0.05
_CHECK_EVERY = 8
_CHANGE_COST = 0.0003  # Keeps values that neither help nor teach out of a route.
_NOTHING_HIDDEN = 0.003
_PATIENCE = ((0.0005, 16), (0.005, 32))  # With less than this gain expected, stop after this many builds without one.
_MILD_INTERACTION = 0.02
_SLACK_EVERY = 3
_FEW_KNOBS = 32
_ADDITIVE_EVERY = 4  # Where few knobs interact, the model of single effects still chooses one build in this many.
_MAX_PENDING = 64


class Adaptive(Search):
    """Bayesian optimisation of time, constrained by loss and failure."""

    def __init__(self, space: Space, budget: int | None, seed: int, prior: Iterable[Outcome]) -> None:
        self._encoding = Encoding(space.baseline, space.choices)
        usual = min(space.reachable, 32 + round(0.45 * len(self._encoding.features)), 400)
        self._limit = usual if budget is None else budget
        super().__init__(space, self._limit, seed, prior)
        self._seed = seed % 2**64
        self._hints, self._earlier_winner = read_prior(self._encoding, prior)

    @property
    def most_builds(self) -> int:
        return min(self._limit, self._space.reachable)

    def _propose(self) -> Route | None:
        baseline, encoding = self._space.baseline, self._encoding
        for opening in (baseline, baseline.with_changes(self._earlier_winner)):
            if self._is_new(opening):
                return opening
        if not encoding.features:
            return None
        told = list(self._results.items())
        kept = [told[place] for place in most_telling(list(self._results.values()))]
        seen = [(route.changes, result) for route, result in kept if encoding.covers(route.changes)]
        pending = encoding.rows(route.changes for route in list(self._out)[-_MAX_PENDING:])
        beliefs = Beliefs(encoding, seen, self._hints, pending)
        spent = len(told) + len(self._out)
        proposals = Proposals(beliefs, np.vstack([beliefs.rows, pending]), np.random.default_rng([self._seed, spent]))
        while True:
            wishes = self._wishes(beliefs, proposals, spent)
            row = next((row for row in wishes if row is not None and proposals.is_new(row)), None)
            if row is None:
                return None
            if self._is_new(route := baseline.with_changes(encoding.changes(row))):
                return route
            proposals.avoid(row)  # In a long sweep the models do not hold every route.

    def _wishes(self, beliefs: Beliefs, proposals: Proposals, spent: int) -> Iterator[Levels | None]:
        """Routes in order of preference. The search ends when none of them is new."""
        if not beliefs.sound.any():
            yield proposals.safest()
            return
        left = self._limit - spent
        if beliefs.passed.any() and left <= max(min(2, spent // 4), _CLOSING_SHARE * self._limit):
            if left > 1:
                yield proposals.favourite
            yield from _leaner_routes(beliefs, proposals)
            yield proposals.most_promising(WORTHWHILE)[0]
        gains_hidden = proposals.hidden_gains.sum() > _NOTHING_HIDDEN
        screening = min(_SCREENING_PER_VALUE * len(self._encoding.features), _SCREENING_SHARE * self._limit)
        if gains_hidden and spent < screening:
            # A sweep may be cut short at any time, so what has been learnt is cashed in now and then.
            if spent % _CHECK_EVERY == 0 and proposals.lead_of_favourite() > 2 * beliefs.time.noise:
                yield proposals.favourite
            yield proposals.group_test()
        if spent % _SLACK_EVERY == _SLACK_EVERY - 1 and beliefs.passed.any():
            yield proposals.spend_slack()
        advisers = [proposals.most_promising]
        if _few_knobs_interact(beliefs):
            advisers.insert(1 if spent % _ADDITIVE_EVERY == 0 else 0, proposals.best_combination)
        for advise in advisers:
            row, expected = advise(_CHANGE_COST)
            if not any(expected < little and _has_stalled(beliefs, builds) for little, builds in _PATIENCE):
                yield row
        if beliefs.passed.any():
            yield from _leaner_routes(beliefs, proposals)


def _few_knobs_interact(beliefs: Beliefs) -> bool:
    """Precision regions are left to the model of single effects, which starts out knowing that they tend to help."""
    is_small = len(beliefs.encoding.sizes) <= _FEW_KNOBS and not beliefs.lossy.any()
    return bool(is_small and beliefs.passed.sum() > 3 and beliefs.time.interaction > _MILD_INTERACTION)


def _leaner_routes(beliefs: Beliefs, proposals: Proposals) -> Iterator[Levels]:
    yield proposals.trimmed_winner(WORTHWHILE)
    yield proposals.favourite
    yield proposals.trimmed_winner(max(WORTHWHILE, beliefs.time.noise))


def _has_stalled(beliefs: Beliefs, builds: int) -> bool:
    """Whether the latest builds have found nothing faster beyond noise. The models alone are too easily convinced."""
    times = np.where(beliefs.passed, beliefs.log_times, np.inf)
    # Where knobs interact, a route unlike any built may still be better.
    patience = round(builds * max(1, beliefs.time.interaction / _MILD_INTERACTION) ** 2)
    earlier = times[:-patience].min(initial=np.inf)
    return bool(earlier < times.min() + max(WORTHWHILE, beliefs.time.noise))
