"""What a search is told of one route."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from routes.errors import RouteError, quoted
from routes.route import Route

Outcome = tuple[Mapping[str, str], float | None, float]


class Result(NamedTuple):
    """`time` is infinite for a route that failed; `loss` is a share of epsilon; `cost` is 0 where unknown."""

    time: float
    loss: float
    stderr: float = 0.0
    same_as: Route | None = None
    parts: Mapping[str, float] | None = None
    cost: float = 0.0

    @property
    def ran(self) -> bool:
        return self.time < math.inf

    @property
    def passed(self) -> bool:
        return self.ran and self.loss <= 1


def checked_result(time: float | None, loss: float | None, stderr: float | None = None) -> Result:
    """A caller's numbers as a result. NaN never counts as fast or as accurate."""
    try:
        took, lost, spread = math.inf if time is None else float(time), float(loss or 0), float(stderr or 0)
    except (TypeError, ValueError, OverflowError):
        raise RouteError(f"time, loss and stderr must be numbers, not {quoted((time, loss, stderr))}.") from None
    if took <= 0:
        raise RouteError(f"A time must be above zero, not {took}. Give None for a route that failed.")
    took, lost = (math.inf if math.isnan(number) else number for number in (took, lost))
    return Result(took, max(lost, 0.0), abs(spread) if math.isfinite(spread) else 0.0)
