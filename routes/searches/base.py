"""What every search shares: the results told, the routes still out, and the budget."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from statistics import fmean

from routes.errors import RouteError, quoted
from routes.hints import Hint
from routes.results import Outcome, Result, checked_result
from routes.route import Route
from routes.space import Space

_RECENT_COSTS = 10


def _checked_amount(number: object, what: str) -> float:
    if not isinstance(number, Real) or not 0 <= float(number) < math.inf:
        raise RouteError(f"{what} must be a finite number, 0 or more, not {quoted(number)}.")
    return float(number)


def _checked_parts(parts: Mapping[str, float]) -> dict[str, float] | None:
    if not isinstance(parts, Mapping):
        raise RouteError(f"parts must map names to times, not be a {type(parts).__name__}.")
    times = {str(name): _checked_amount(time, f"The time of part {quoted(name)}") for name, time in parts.items()}
    return dict(sorted(times.items())) if any(times.values()) else None


class Search(ABC):
    """Proposes routes. What it proposes depends only on the seed, the results told and the routes still out."""

    def __init__(
        self,
        space: Space,
        budget: int | None,
        seed: int,
        prior: Iterable[Outcome],
        hints: Mapping[tuple[str, str], Hint],
    ) -> None:
        self.budget = budget
        self._cap = self._seconds = math.inf
        self._space = space
        self._results: dict[Route, Result] = {}
        self._out: dict[Route, None] = {}

    @property
    @abstractmethod
    def most_builds(self) -> int:
        """The most routes that the search can ask for."""

    @abstractmethod
    def _propose(self) -> Route | None:
        """A route that is neither told nor out."""

    def ask(self) -> Route | None:
        """The next route to build. None: finished, or waiting for the routes still out."""
        if self._spent >= self._limit:
            return None
        route = self._propose()
        if route is not None:
            self._out[route] = None
        return route

    def tell(
        self,
        route: Mapping[str, str],
        time: float | None,
        loss: float = 0.0,
        *,
        stderr: float | None = None,
        same_as: Mapping[str, str] | None = None,
        parts: Mapping[str, float] | None = None,
        cost: float | None = None,
    ) -> None:
        """Record a result, also of a route never asked. Telling a route again replaces its result."""
        known, result = self._own(route), checked_result(time, loss, stderr)
        result = result._replace(
            same_as=None if same_as is None else self._own(same_as),
            parts=None if parts is None else _checked_parts(parts),
            cost=0.0 if cost is None else _checked_amount(cost, "cost"),
        )
        self._record(known, result)

    def set_remaining(self, *, trials: int | None = None, seconds: float | None = None) -> None:
        """Ask for at most so many more routes, or as many as the costs told say will fit. The latest call counts."""
        if not all(left is None or (isinstance(left, Real) and not math.isnan(left)) for left in (trials, seconds)):
            raise RouteError(f"trials and seconds must be numbers, not {quoted((trials, seconds))}.")
        self._seconds = math.inf if seconds is None else seconds
        costs = [result.cost for result in self._results.values() if result.cost][-_RECENT_COSTS:]
        fitting = self._seconds / fmean(costs) if costs else math.inf if self._seconds > 0 else 0
        left = max(0, min(fitting, math.inf if trials is None else trials))
        self._cap = left if left == math.inf else self._spent + int(left)

    @property
    def _spent(self) -> int:
        return len(self._results) + len(self._out)

    @property
    def _limit(self) -> float:
        return self._cap if self.budget is None else min(self.budget, self._cap)

    def _record(self, route: Route, result: Result) -> None:
        self._results[route] = result
        self._out.pop(route, None)

    def _own(self, route: Mapping[str, str]) -> Route:
        if not isinstance(route, Mapping):
            raise RouteError(f"A route must map knob names to values, not be a {type(route).__name__}.")
        return self._space.baseline.with_changes(route)

    def _is_new(self, route: Route) -> bool:
        return route not in self._results and route not in self._out


class PlannedSearch(Search):
    """A search that follows a list, skipping what is already told or out. It needs no seed and no prior."""

    _remaining: Iterator[Route | None] | None = None

    @abstractmethod
    def _plan(self) -> Iterator[Route | None]:
        """The routes in order, with None for as long as the rest depends on results still out."""

    def _propose(self) -> Route | None:
        self._remaining = self._remaining or self._plan()
        return next((route for route in self._remaining if route is None or self._is_new(route)), None)

    def _record(self, route: Route, result: Result) -> None:
        if route in self._results:
            self._remaining = None  # The plan may rest on the result that is being replaced.
        super()._record(route, result)
