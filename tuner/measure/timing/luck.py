"""Whether a route is faster than another, or only one build of it was."""

import math
import statistics
from collections.abc import Sequence

from tuner.measure.timing.confirm import FASTER, student_quantile

MIN_REBUILDS = 2
"""Of each route: the fewest that have a variance."""
MAX_REBUILDS = 5
"""Of each route. A build costs minutes, and at the usual spread five show a gain of about 4%."""
BUILD_SPREAD = 0.015
"""The standard deviation of one route's builds, in log time, until it has been measured. It is an assumption."""
CREDIT_RISK = 0.01
"""Of crediting a route that does nothing. It is low because a saved route is built again for months."""
_LOOKS = MAX_REBUILDS - MIN_REBUILDS + 1


def route_is_faster(default: Sequence[float], route: Sequence[float], risk: float = CREDIT_RISK) -> bool | None:
    """From as many fresh builds of each, by Student's two-sample test on log times. None asks for one more of each."""
    if len(route) < MIN_REBUILDS:
        return None
    default_logs = list(map(math.log, default))
    route_logs = list(map(math.log, route))
    gain = statistics.fmean(default_logs) - statistics.fmean(route_logs)
    error = math.sqrt(statistics.variance(default_logs) / len(default) + statistics.variance(route_logs) / len(route))
    freedom = len(default) + len(route) - 2
    least_gain = math.log(FASTER)
    if gain > max(least_gain, error * student_quantile(1 - risk / _LOOKS, freedom)):
        return True
    is_hopeless = gain + error < least_gain
    if is_hopeless or len(route) >= MAX_REBUILDS:
        return False
    return None
