"""Whether a route is faster than another, or only one build of it was."""

import math
import statistics
from collections.abc import Sequence

from tuner.measure.timing.confirm import FASTER, student_quantile

MIN_REBUILDS, MAX_REBUILDS = 2, 5
BUILD_SPREAD = 0.015
"""The standard deviation that is assumed of one route's builds, in log time."""
CREDIT_RISK = 0.01
"""Of crediting a route that does nothing."""
_LOOKS = MAX_REBUILDS - MIN_REBUILDS + 1


def route_is_faster(default: Sequence[float], route: Sequence[float], risk: float = CREDIT_RISK) -> bool | None:
    """From as many fresh builds of each, by Student's two-sample test on log times. None asks for one more of each."""
    if len(route) < MIN_REBUILDS:
        return None
    logs = [list(map(math.log, side)) for side in (default, route)]
    gain = statistics.fmean(logs[0]) - statistics.fmean(logs[1])
    error = math.sqrt(sum(statistics.variance(side) / len(side) for side in logs))
    freedom = len(default) + len(route) - 2
    if gain > max(math.log(FASTER), error * student_quantile(1 - risk / _LOOKS, freedom)):
        return True
    is_hopeless = gain + error < math.log(FASTER)
    return False if is_hopeless or len(route) >= MAX_REBUILDS else None
