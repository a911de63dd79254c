"""What the mixed searches share: try each value alone, then combine the knobs that improved."""

import math
from abc import abstractmethod
from collections.abc import Generator, Iterator
from statistics import NormalDist

from routes.route import Route
from routes.searches.base import PlannedSearch

_Scan = dict[tuple[str, str], Route]
_STRAY_KNOB_RATE = 0.1  # The share of scans in which noise alone may make some knob seem to improve.
_MIN_STANDARD_ERRORS = 2.0


class TwoPhaseSearch(PlannedSearch):
    """A one-at-a-time scan, then combinations that a subclass chooses."""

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
        scan = yield from self._scan(anchor)
        if not self._results[anchor].passed:
            # Beside a broken baseline most knobs could not show their worth, so scan again around the best repair.
            repairs = [route for route in scan.values() if self._results[route].passed]
            if not repairs:
                return
            anchor = min(repairs, key=lambda route: self._results[route].time)
            scan = yield from self._scan(anchor)
        yield from self._combine(anchor, self._improving(anchor, scan))

    def _scan(self, anchor: Route) -> Generator[Route | None, None, _Scan]:
        scan = {flip: anchor.with_changes(dict([flip])) for flip in self._space.flips(anchor)}
        routes = [anchor, *scan.values()]
        yield from routes
        while any(route not in self._results for route in routes):
            yield None
        return scan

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
