"""`adaptive`: test many values in each build, and let models of time, loss and failure choose the next."""

from collections.abc import Callable, Iterable

import numpy as np

from routes.route import Route
from routes.searches.base import Outcome, Search
from routes.space import Space
from routes.surrogate.beliefs import Beliefs, most_telling
from routes.surrogate.encoding import Encoding, Flags, Levels
from routes.surrogate.proposals import WORTHWHILE, Proposals
from routes.surrogate.warm_start import read_prior

_SCREENING_SHARE = 0.5
_CLOSING_SHARE = 0.05
_NOTHING_LEFT = 0.0003
_NOTHING_HIDDEN = 0.005
_CHECK_EVERY = 8


class Adaptive(Search):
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
        baseline = self._space.baseline
        for opening in (baseline, baseline.with_changes(self._earlier_winner)):
            if self._is_new(opening):
                return opening
        if not self._encoding.features:
            return None
        row = self._choose()
        return None if row is None else baseline.with_changes(self._encoding.changes(row))

    def _choose(self) -> Levels | None:
        encoding = self._encoding
        told = list(self._results.items())
        kept = [told[place] for place in most_telling([result for _, result in told])]
        seen = [(route.changes, result) for route, result in kept if encoding.covers(route.changes)]
        pending = encoding.rows(route.changes for route in list(self._out)[-64:])
        beliefs = Beliefs(encoding, seen, self._hints, pending)
        spent = len(told) + len(self._out)
        rng = np.random.default_rng([self._seed, spent])
        salt = rng.integers(2**62, size=len(encoding.sizes))
        used = set((np.vstack([beliefs.rows, pending]) @ salt).tolist())

        def is_new(rows: Levels) -> Flags:
            return np.array([key not in used for key in (rows @ salt).tolist()])

        proposals = Proposals(beliefs, is_new, rng)
        while True:
            row = self._next(beliefs, proposals, spent, is_new)
            if row is None or self._is_new(self._space.baseline.with_changes(encoding.changes(row))):
                return row
            used.add(int(row @ salt))

    def _next(
        self, beliefs: Beliefs, proposals: Proposals, spent: int, is_new: Callable[[Levels], Flags]
    ) -> Levels | None:
        if not beliefs.sound.any():
            return proposals.safest()
        left = self._limit - spent
        closing = left <= max(2, _CLOSING_SHARE * self._limit) and beliefs.passed.any()
        if closing:
            if left == 1 and is_new((row := proposals.trimmed_winner())[None])[0]:
                return row
            if is_new(proposals.favourite[None])[0]:
                return proposals.favourite
            return proposals.most_promising(WORTHWHILE)[0]
        hidden = proposals.hidden_gains.sum() > _NOTHING_HIDDEN
        if spent < _SCREENING_SHARE * len(self._encoding.features) and hidden:
            if (
                spent % _CHECK_EVERY == 0
                and proposals.favourite_s_lead > 3 * beliefs.time.noise
                and is_new(proposals.favourite[None])[0]
            ):
                return proposals.favourite
            if (row := proposals.group_test()) is not None:
                return row
        row, gain = proposals.most_promising()
        if row is not None and (gain > _NOTHING_LEFT or hidden or not beliefs.passed.any()):
            return row
        if beliefs.passed.any():
            for row in (proposals.favourite, proposals.trimmed_winner()):
                if is_new(row[None])[0]:
                    return row
        return None
