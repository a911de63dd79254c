"""What the mixed searches share: try each value alone, then combine the knobs that improved."""

import math
from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from statistics import NormalDist

from routes.hints import Hint
from routes.results import Outcome
from routes.route import Route
from routes.searches.base import PlannedSearch
from routes.space import Space

_Scan = dict[tuple[str, str], Route]
_STRAY_KNOB_RATE = 0.1  # The share of scans in which noise alone may make some knob seem to improve.
_MIN_STANDARD_ERRORS = 2.0
_COMBINING_SHARE = 0.25  # Of a time limit's builds. The best few combinations hold nearly all the gain.


class TwoPhaseSearch(PlannedSearch):
    """A one-at-a-time scan, then combinations that a subclass chooses."""

    def __init__(
        self,
        space: Space,
        budget: int | None,
        seed: int,
        prior: Iterable[Outcome],
        hints: Mapping[tuple[str, str], Hint],
    ) -> None:
        super().__init__(space, budget, seed, prior, hints)
        self._savings = {setting: hint.saving or 0.0 for setting, hint in hints.items()}
        self._ruled_out = {setting for setting, hint in hints.items() if (hint.loss or 0.0) > 1}

    @abstractmethod
    def _combine(self, anchor: Route, improving: list[tuple[str, str]]) -> Iterator[Route]:
        """Phase two, given each improving knob with its best value, fastest first."""

    @abstractmethod
    def _max_combinations(self) -> int:
        """The longest that phase two can be."""

    @property
    def most_builds(self) -> int:
        scans = 1 + 2 * len(self._space.flips(self._space.baseline))
        return min(scans + self._max_combinations(), self._space.reachable)

    def _plan(self) -> Iterator[Route | None]:
        anchor = self._space.baseline
        scan = yield from self._scan(anchor, _COMBINING_SHARE)
        if not self._results[anchor].passed:
            # Beside a broken baseline most knobs could not show their worth, so scan again around the best repair.
            repairs = [route for route in scan.values() if self._results[route].passed]
            if not repairs:
                scan = yield from self._scan(anchor, kept_share=0)
                repairs = [route for route in scan.values() if self._results[route].passed]
            if not repairs:
                return
            anchor = min(repairs, key=lambda route: self._results[route].time)
            scan = yield from self._scan(anchor, _COMBINING_SHARE)
        if len(scan) < len(self._space.flips(anchor)):
            # The scan has given way, and goes on with whatever the combinations leave.
            improving = self._improving(anchor, scan)
            yield self._all_that_fit(anchor, improving)
            yield from self._combine(anchor, improving)
            scan = yield from self._scan(anchor, kept_share=0)
        improving = self._improving(anchor, scan)
        if self._cap - self._spent < self._max_combinations():
            yield self._all_that_fit(anchor, improving)
        yield from self._combine(anchor, improving)

    def _scan(self, anchor: Route, kept_share: float) -> Generator[Route | None, None, _Scan]:
        """It stops early where `set_remaining` leaves no more than that share of the builds."""

        def promise(flip: tuple[str, str]) -> tuple[bool, float]:
            name, _ = flip
            gain = self._savings.get(flip, 0.0) - self._savings.get((name, anchor[name]), 0.0)
            return gain > 0 and flip not in self._ruled_out, gain

        yield anchor
        scan: _Scan = {}
        for flip in sorted(self._space.flips(anchor), key=promise, reverse=True):
            route = anchor.with_changes(dict([flip]))
            must_give_way = len(scan) > 1 and self._spent > (1 - kept_share) * self._cap - 1
            if not (kept_share and must_give_way and self._is_new(route)):
                scan[flip] = route
                yield route
        while any(route not in self._results for route in [anchor, *scan.values()]):
            yield None
        return scan

    def _all_that_fit(self, anchor: Route, improving: list[tuple[str, str]]) -> Route:
        """The values that improved most, for as long as their losses, which roughly add up, stay within epsilon."""
        usual = loss = self._results[anchor].loss
        changes = {}
        for name, value in improving:
            cost = max(self._results[anchor.with_changes({name: value})].loss - usual, 0)
            if loss + cost <= 1:
                changes[name] = value
                loss += cost
        return anchor.with_changes(changes)

    def _improving(self, anchor: Route, scan: _Scan) -> list[tuple[str, str]]:
        usual = self._results[anchor]
        errors = max(_MIN_STANDARD_ERRORS, NormalDist().inv_cdf(1 - _STRAY_KNOB_RATE / max(len(scan), 1)))
        best: dict[str, str] = {}
        for (name, value), route in sorted(scan.items(), key=lambda item: self._results[item[1]].time):
            result = self._results[route]
            margin = errors * math.hypot(result.stderr, usual.stderr)
            if result.passed and result.same_as != anchor and result.time < usual.time - margin:
                best.setdefault(name, value)
        return list(best.items())
