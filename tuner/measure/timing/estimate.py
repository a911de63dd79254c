"""A robust ratio of two engines' times, with its error."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

Pair = tuple[float, float]
"""The default's and the candidate's milliseconds, taken side by side."""

_TRIM = 0.2
"""Of the pairs, at each end. It is the usual share for a trimmed mean, and costs little where there are no stalls."""
_TICK_MS = 1e-6
"""A nanosecond, the finest that a clock tells. A time of zero would have no logarithm."""


@dataclass(frozen=True)
class Estimate:
    """A ratio of times, from pairs."""

    log_ratio: float
    """Of the candidate's time to the default's."""
    error: float
    """The standard error of `log_ratio`. Infinite for a single pair."""
    freedom: int
    default_ms: float

    @property
    def ratio(self) -> float:
        return math.exp(self.log_ratio)


def log_ratio(pair: Pair) -> float:
    default_ms, candidate_ms = pair
    return math.log(max(candidate_ms, _TICK_MS) / max(default_ms, _TICK_MS))


def estimate(pairs: Sequence[Pair]) -> Estimate:
    """The trimmed mean of the log ratios, with Yuen's standard error: a stall in a few pairs moves neither.

    Yuen, "The two-sample trimmed t for unequal population variances", Biometrika 61 (1974).
    """
    logs = sorted(map(log_ratio, pairs))
    cut = int(len(logs) * _TRIM)
    middle = logs[cut : len(logs) - cut]
    winsorised = [middle[0]] * cut + middle + [middle[-1]] * cut
    centre = statistics.fmean(winsorised)
    squares = math.fsum((value - centre) ** 2 for value in winsorised)
    freedom = len(middle) - 1
    error = math.inf
    if freedom:
        error = math.sqrt(squares / (len(middle) * freedom))
    default_ms = statistics.median(default for default, _ in pairs)
    return Estimate(statistics.fmean(middle), error, freedom, default_ms)
