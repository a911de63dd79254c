"""Timing a candidate in alternation with the default, so that a drifting machine slows both alike."""

import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from tuner.measure.timing.estimate import Estimate, Pair, estimate

Timer = Callable[[int], list[float]]
"""Runs an engine so many times, and gives the milliseconds of each."""

SAMPLE_MS = 2.0
"""A quicker engine runs several times for one sample, of which the median counts."""
MAX_PAIRS = 2000
DISTURBED = 2.0
"""When the default takes this many times its usual time, even ratios mislead: thread counts then win falsely."""

_MAX_RUNS = 200
_BURST_MS = 50.0
_PATIENCE = 3
_FINE_ERROR, _GROSS_ERROR = 0.007, 0.1
_CLEAR_LOSS = math.log(1.05)


@dataclass(frozen=True)
class TimingEffort:
    """--warmUp, --iterations and --duration."""

    warm_up_ms: float
    pairs: int
    seconds: float


class Sampler:
    """Takes samples of one engine's time, each of enough runs to be measurable."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self._runs = 1
        self.spent_ms = 0.0

    def warm_up(self, milliseconds: float) -> None:
        deadline = time.monotonic() + milliseconds / 1000
        while True:
            self._runs = max(1, min(_MAX_RUNS, round(SAMPLE_MS / max(self.sample(), 1e-6))))
            if self.spent_ms >= milliseconds or time.monotonic() >= deadline:
                break
        self.spent_ms = 0.0

    def sustain(self, seconds: float) -> float:
        """Run without a pause, and give the median of the second half, by when a power cap has taken hold."""
        samples, started, spent = [self.sample()], time.monotonic(), self.spent_ms
        runs = min(_MAX_RUNS, max(1, round(_BURST_MS / max(samples[0], 1e-6))))
        while max(time.monotonic() - started, (self.spent_ms - spent) / 1000) < seconds:
            samples.append(self.sample(runs))
        return statistics.median(samples[len(samples) // 2 :])

    def sample(self, runs: int = 0) -> float:
        times = self._timer(runs or self._runs)
        self.spent_ms += sum(times)
        return statistics.median(times)


class PairedTimer:
    """`in_turn` says whether the two engines have turned out not to fit on the device together."""

    def __init__(
        self, default: Timer, candidate: Timer, warm_up_ms: float, seed: int, in_turn: Callable[[], bool] = bool
    ) -> None:
        self._default, self._candidate = Sampler(default), Sampler(candidate)
        self._warm_up_ms = warm_up_ms
        self._order = random.Random(seed)
        self.in_turn = in_turn
        self._candidate.warm_up(warm_up_ms)
        self._default.warm_up(warm_up_ms)

    @property
    def spent_seconds(self) -> float:
        return (self._default.spent_ms + self._candidate.spent_ms) / 1000

    def take(self, count: int) -> list[Pair]:
        if not self.in_turn():
            return [self._pair() for _ in range(count)]
        # Half of the default's samples go before and half after, which cancels a steady drift.
        before = self._turn(self._default, count // 2)
        candidate = self._turn(self._candidate, count)
        return list(zip(before + self._turn(self._default, count - count // 2), candidate, strict=True))

    def take_sustained(self, count: int, seconds: float) -> list[Pair]:
        """Each engine has the device to itself for `seconds` at a time, in the order ABBA, which cancels warming."""
        pairs = []
        for number in range(count):
            first, second = (self._default, self._candidate)[:: -1 if number % 2 else 1]
            times = first.sustain(seconds), second.sustain(seconds)
            pairs.append((times[1], times[0]) if number % 2 else times)
        return pairs

    def _pair(self) -> Pair:
        if self._order.random() < 0.5:
            return self._default.sample(), self._candidate.sample()
        candidate = self._candidate.sample()
        return self._default.sample(), candidate

    def _turn(self, sampler: Sampler, count: int) -> list[float]:
        sampler.sample()  # loads the engine, which must not eat the warm-up
        sampler.spent_ms = 0.0
        sampler.warm_up(self._warm_up_ms)
        return [sampler.sample() for _ in range(count)]


def screen(paired: PairedTimer, effort: TimingEffort, usual_ms: float | None = None) -> Estimate:
    """A search's timing. It is repeated once if the machine was far slower than usual."""
    first = _screen_once(paired, effort)
    if usual_ms is None or first.default_ms < DISTURBED * usual_ms:
        return first
    return min(first, _screen_once(paired, effort), key=lambda result: result.default_ms)


def _screen_once(paired: PairedTimer, effort: TimingEffort) -> Estimate:
    if paired.in_turn():
        return estimate(paired.take(effort.pairs))
    pairs: list[Pair] = []
    started, spent = time.monotonic(), paired.spent_seconds
    while True:
        missing = effort.pairs - len(pairs)
        step = max(3, len(pairs) // 4)
        pairs += paired.take(min(step, missing) if missing > 0 else step)
        result = estimate(pairs)
        lasted = max(time.monotonic() - started, paired.spent_seconds - spent)
        seconds = effort.seconds * (_PATIENCE if _is_open(result) else 1)
        # With few pairs, two stalls on one side are more than trimming removes, and would make or break a finalist.
        wanted = effort.pairs * (_PATIENCE if result.error > _GROSS_ERROR else 1)
        enough = len(pairs) >= wanted and (lasted >= seconds or len(pairs) >= MAX_PAIRS)
        if enough or _is_clear_loser(result, len(pairs)):
            return result


def _is_open(result: Estimate) -> bool:
    """Whether noise could still hide a gain of a few percent, which the mixed searches would then drop for good."""
    return result.error > _FINE_ERROR and abs(result.log_ratio) < 4 * result.error


def _is_clear_loser(result: Estimate, pairs: int) -> bool:
    margin = _CLEAR_LOSS if pairs >= 6 else math.log(2)
    return result.log_ratio - 4 * result.error > margin


def time_alone(timer: Timer, effort: TimingEffort) -> float:
    """The median milliseconds of an engine that has no other to be compared with."""
    sampler = Sampler(timer)
    sampler.warm_up(effort.warm_up_ms)
    return statistics.median(sampler.sample() for _ in range(effort.pairs))
