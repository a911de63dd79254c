"""How far a speed ratio has fallen, and how sure that is. Everything here is a logarithm."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tuner.measure.timing.confirm import student_quantile, summarise
from tuner.measure.timing.estimate import Pair
from tuner.measure.timing.luck import BUILD_SPREAD

Outcome = Literal["held", "fell", "unclear"]

_BLIND_SPOT = 0.05
"""A pass rules out a fall of this much more than the tolerance."""
_SURE_OF_FALL = 0.99
"""A check runs on every push, so at most one in a hundred may raise a false alarm."""
_SURE_OF_SIZE = 0.8
"""The past's luck cannot be averaged away, so demanding 95% at the tolerance would miss falls of twice its size."""
_quantile = statistics.NormalDist().inv_cdf


@dataclass(frozen=True)
class LogRatio:
    """One engine's speed over another's."""

    gain: float
    error: float


@dataclass(frozen=True)
class Recorded:
    """The figure to hold: from one build of each engine, of which one was picked for being the fastest."""

    gain: float
    error: float
    contenders: int


@dataclass(frozen=True)
class Slowdown:
    """The log of the recorded speed ratio over today's."""

    now: LogRatio
    size: float
    error: float
    """Of `size`: from the timings and the builds, then and now."""
    freedom: int

    def standing(self, tolerance: float) -> Outcome:
        limit = _limit(tolerance)
        has_fallen = self.size > self.error * _quantile(_SURE_OF_FALL)
        is_beyond_limit = self.size - self.error * _quantile(_SURE_OF_SIZE) > limit
        if has_fallen and is_beyond_limit:
            return "fell"
        if self.size <= limit and self._most <= limit + _BLIND_SPOT:
            return "held"
        return "unclear"

    def is_settled(self, tolerance: float) -> bool:
        """Whether more builds would hardly change the standing. One build never settles a fall."""
        limit = _limit(tolerance)
        standing = self.standing(tolerance)
        if standing == "held":
            return self.size <= limit / 2 or self._most <= limit
        if standing == "fell" and self.freedom:
            return self.size - self.error * student_quantile(0.975, self.freedom) > limit
        return False

    @property
    def _most(self) -> float:
        return self.size + self.error * _quantile(0.95)


def read_blocks(blocks: Sequence[Sequence[Pair]]) -> LogRatio:
    """Its error comes from the interval, which allows for there being few blocks."""
    found = summarise(blocks)
    return LogRatio(math.log(found.speedup), math.log(found.high / found.speedup) / _quantile(0.975))


def measure_slowdown(
    recorded_gain: Recorded, route: Sequence[LogRatio], defaults: Sequence[LogRatio], route_varies: bool
) -> Slowdown:
    """`route` and `defaults` are timed beside one engine. `defaults` is empty where that engine stands for them all.

    The spread between builds is a one-way random-effects estimate, by the method of moments (Searle, Casella and
    McCulloch, Variance Components, 1992).
    """
    sides = [route]
    gain = _mean_gain(route)
    if defaults:
        sides.append(defaults)
        gain -= _mean_gain(defaults)
    freedom = sum(len(side) - 1 for side in sides)
    # The first of the defaults is the engine that all are timed beside, so it has no error.
    timing_variance = statistics.fmean(reading.error**2 for reading in [*route, *defaults[1:]])

    build_variance = BUILD_SPREAD**2
    luck = 0.0
    if freedom:
        # What the timings' own noise does not explain was there in the past too, unseen.
        build_variance = max(0.0, sum(map(_squared_deviations, sides)) / freedom - timing_variance)
    if freedom and route_varies:
        luck = math.sqrt(build_variance) * _expected_best(recorded_gain.contenders)

    variance_now = sum((build_variance + timing_variance) / len(side) for side in sides)
    now = LogRatio(gain, math.sqrt(variance_now))
    error = math.sqrt(recorded_gain.error**2 + len(sides) * build_variance + variance_now)
    return Slowdown(now, recorded_gain.gain - luck - now.gain, error, freedom)


def _mean_gain(readings: Sequence[LogRatio]) -> float:
    return statistics.fmean(reading.gain for reading in readings)


def _squared_deviations(readings: Sequence[LogRatio]) -> float:
    mean = _mean_gain(readings)
    return sum((reading.gain - mean) ** 2 for reading in readings)


def interval(reading: LogRatio) -> tuple[float, float]:
    """At 95%, as plain ratios."""
    reach = min(reading.error * _quantile(0.975), 100)
    return math.exp(reading.gain - reach), math.exp(reading.gain + reach)


def _limit(tolerance: float) -> float:
    return -math.log1p(-tolerance) + 1e-4  # route files round their figures


def _expected_best(count: int) -> float:
    """Blom's approximation to the largest of so many standard normal draws (Statistical Estimates, 1958)."""
    return _quantile((count - 0.375) / (count + 0.25))
