"""How far a speed ratio has fallen, and how sure that is. Everything here is a logarithm."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tuner.measure.timing.confirm import student_quantile, summarise
from tuner.measure.timing.estimate import Pair

Outcome = Literal["held", "fell", "unclear"]

_ASSUMED_SPREAD = 0.02
"""Between builds, until a second one has been timed."""
_BLIND_SPOT = 0.05
"""A pass rules out a fall of this much more than the tolerance."""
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
        # The past's luck cannot be averaged away, so demanding 95% at the tolerance would miss falls of twice its size.
        if self.size > self.error * _quantile(0.99) and self.size - self.error * _quantile(0.8) > _limit(tolerance):
            return "fell"
        if self.size <= _limit(tolerance) and self._most <= _limit(tolerance) + _BLIND_SPOT:
            return "held"
        return "unclear"

    def is_settled(self, tolerance: float) -> bool:
        """Whether more builds would hardly change the standing. One build never settles a fall."""
        limit, standing = _limit(tolerance), self.standing(tolerance)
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
    sides = [side for side in (route, defaults) if side]
    means = [statistics.fmean(reading.gain for reading in side) for side in sides]
    freedom = sum(len(side) - 1 for side in sides)
    timing = statistics.fmean(reading.error**2 for reading in (*route, *defaults[1:]))
    squares = sum((reading.gain - mean) ** 2 for side, mean in zip(sides, means, strict=True) for reading in side)
    # What the timings' own noise does not explain was there in the past too, unseen.
    spread = max(0.0, squares / freedom - timing) if freedom else _ASSUMED_SPREAD**2
    now = LogRatio(means[0] - sum(means[1:]), math.sqrt(sum((spread + timing) / len(side) for side in sides)))
    luck = math.sqrt(spread) * _expected_best(recorded_gain.contenders) if route_varies and freedom else 0.0
    error = math.sqrt(recorded_gain.error**2 + len(sides) * spread + now.error**2)
    return Slowdown(now, recorded_gain.gain - luck - now.gain, error, freedom)


def interval(reading: LogRatio) -> tuple[float, float]:
    """At 95%, as plain ratios."""
    reach = min(reading.error * _quantile(0.975), 100)
    return math.exp(reading.gain - reach), math.exp(reading.gain + reach)


def _limit(tolerance: float) -> float:
    return -math.log1p(-tolerance) + 1e-4  # route files round their figures


def _expected_best(count: int) -> float:
    """Blom's approximation to the largest of so many standard normal draws (Statistical Estimates, 1958)."""
    return _quantile((count - 0.375) / (count + 0.25))
