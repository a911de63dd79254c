"""Timing a candidate in alternation with the default, so that a drifting machine slows both alike."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tuner.measure.timing.estimate import Estimate, Pair, estimate

Timer = Callable[[int], list[float]]
"""Runs an engine so many times, and gives the milliseconds of each."""

READING_MS = 2.0
"""The shortest reading. A quicker engine runs several times for one reading, of which the median counts."""
MAX_PAIRS = 2000
"""With so many, a noise of 10% in each pair leaves an error of about 0.2%, and more would decide nothing."""
DISTURBED = 2.0
"""When the default takes this many times its usual time, even ratios mislead: thread counts then win falsely."""

_MAX_RUNS = 200
"""In one reading."""
_BURST_MS = 50.0
"""Under a sustained load, the engine runs this long between two looks at the clock."""
_PATIENCE = 3
"""An unclear timing may take this many times the usual effort. That narrows its error by about 40%."""
_CLEAR_ERRORS = 4
"""A difference of so many standard errors is clear. It is more than the usual two, as we look after every few pairs."""
_FINE_ERROR = 0.007
"""At this standard error, a gain of 3% is clear."""
_SETTLED_ERROR = 0.015
"""Enough once a gain is clear. On a real machine, one route's ratio moves by more from one process to the next."""
_GROSS_ERROR = 0.1
"""Above this standard error, stalls and not the engine have made the estimate."""
_CLEAR_LOSS = math.log(1.05)
"""A route that is clearly 5% slower than the default is no finalist, so its timing stops."""
_FEW_PAIRS = 6
"""The error of fewer pairs is itself too unsure for that."""
_CLEAR_LOSS_FROM_FEW = math.log(2)
_SOLID_PAIRS = 10
"""Trimming a fifth of so many removes two stalls at each end."""
_ROUGH_ERROR = 0.025
"""Enough for a route that cannot win. Its time only feeds the search's model, which weighs it by its error."""


@dataclass(frozen=True)
class TimingEffort:
    """--warmUp, --iterations and --duration."""

    warm_up_ms: float
    pairs: int
    seconds: float

    def over_shapes(self, shapes: int) -> "TimingEffort":
        """Where each reading runs several shapes, fewer pairs hold as many runs."""
        pairs = max(_SOLID_PAIRS, math.ceil(self.pairs / shapes))
        return replace(self, pairs=min(self.pairs, pairs))


class Stopwatch:
    """Takes readings of one engine's time, each of enough runs to be measurable."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self._runs = 1
        self.spent_ms = 0.0

    def warm_up(self, milliseconds: float) -> None:
        deadline = time.monotonic() + milliseconds / 1000
        while True:
            self._runs = _runs_to_fill(READING_MS, self.read())
            if self.spent_ms >= milliseconds or time.monotonic() >= deadline:
                break
        self.spent_ms = 0.0

    def sustain(self, seconds: float) -> float:
        """Run without a pause, and give the median of the second half, by when a power cap has taken hold."""
        readings = [self.read()]
        started = time.monotonic()
        spent_before = self.spent_ms
        runs = _runs_to_fill(_BURST_MS, readings[0])
        while max(time.monotonic() - started, (self.spent_ms - spent_before) / 1000) < seconds:
            readings.append(self.read(runs))
        return statistics.median(readings[len(readings) // 2 :])

    def read(self, runs: int = 0) -> float:
        times = self._timer(runs or self._runs)
        self.spent_ms += sum(times)
        return statistics.median(times)


def _runs_to_fill(milliseconds: float, run_ms: float) -> int:
    runs = round(milliseconds / max(run_ms, 1e-6))
    return max(1, min(_MAX_RUNS, runs))


class PairedTimer:
    """`in_turn` says whether the two engines have turned out not to fit on the device together."""

    def __init__(
        self, default: Timer, candidate: Timer, warm_up_ms: float, seed: int, in_turn: Callable[[], bool] = bool
    ) -> None:
        self._default = Stopwatch(default)
        self._candidate = Stopwatch(candidate)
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
        # Half of the default's readings go before and half after, which cancels a steady drift.
        before = self._turn(self._default, count // 2)
        candidate = self._turn(self._candidate, count)
        after = self._turn(self._default, count - count // 2)
        return list(zip(before + after, candidate, strict=True))

    def take_sustained(self, count: int, seconds: float) -> list[Pair]:
        """Each engine has the device to itself for `seconds` at a time, in the order ABBA, which cancels warming."""
        pairs = []
        for number in range(count):
            if number % 2 == 0:
                default_ms = self._default.sustain(seconds)
                candidate_ms = self._candidate.sustain(seconds)
            else:
                candidate_ms = self._candidate.sustain(seconds)
                default_ms = self._default.sustain(seconds)
            pairs.append((default_ms, candidate_ms))
        return pairs

    def _pair(self) -> Pair:
        if self._order.random() < 0.5:
            default_ms = self._default.read()
            candidate_ms = self._candidate.read()
        else:
            candidate_ms = self._candidate.read()
            default_ms = self._default.read()
        return default_ms, candidate_ms

    def _turn(self, stopwatch: Stopwatch, count: int) -> list[float]:
        stopwatch.read()  # loads the engine, which must not eat the warm-up
        stopwatch.spent_ms = 0.0
        stopwatch.warm_up(self._warm_up_ms)
        return [stopwatch.read() for _ in range(count)]


def take_together(
    default: Timer, candidates: Sequence[Timer], count: int, warm_up_ms: float, seed: int
) -> list[list[Pair]]:
    """Each candidate's pairs. All engines are read once in each shuffled round, so they share the default's reading."""
    stopwatches = [Stopwatch(timer) for timer in (default, *candidates)]
    for stopwatch in reversed(stopwatches):
        stopwatch.warm_up(warm_up_ms)
    order = random.Random(seed)
    pairs: list[list[Pair]] = [[] for _ in candidates]
    for _ in range(count):
        readings = {stopwatch: stopwatch.read() for stopwatch in order.sample(stopwatches, len(stopwatches))}
        default_ms, *others = (readings[stopwatch] for stopwatch in stopwatches)
        for own, candidate_ms in zip(pairs, others, strict=True):
            own.append((default_ms, candidate_ms))
    return pairs


def screen(
    paired: PairedTimer,
    effort: TimingEffort,
    usual_ms: float | None = None,
    to_beat: float | None = None,
    shapes: int = 1,
) -> Estimate:
    """A search's timing. It is repeated once if the machine was far slower than usual.

    Given `to_beat`, a route that is clearly slower than that ratio is timed only roughly; every route is slower than 0.
    And unless the gain itself is in doubt, a pair counts once for each of the `shapes` that its readings run.
    """
    first = _screen_once(paired, effort, to_beat, shapes)
    if usual_ms is None or first.default_ms < DISTURBED * usual_ms:
        return first
    second = _screen_once(paired, effort, to_beat, shapes)
    if second.default_ms < first.default_ms:
        return second
    return first


def _screen_once(paired: PairedTimer, effort: TimingEffort, to_beat: float | None, shapes: int) -> Estimate:
    if paired.in_turn():
        return estimate(paired.take(effort.pairs))
    pairs: list[Pair] = []
    started = time.monotonic()
    spent_before = paired.spent_seconds
    fewer = effort if to_beat is None else effort.over_shapes(shapes)
    while True:
        pairs += paired.take(_next_count(len(pairs), fewer if len(pairs) < fewer.pairs else effort))
        result = estimate(pairs)
        seconds = max(time.monotonic() - started, paired.spent_seconds - spent_before)
        if _is_enough(result, len(pairs), seconds, effort) or _is_clear_loser(result, len(pairs)):
            return result
        if to_beat is None or len(pairs) < _FEW_PAIRS:
            continue
        fine_error = _FINE_ERROR if _is_open(result) else _SETTLED_ERROR
        is_fine = result.error <= fine_error and _is_enough(result, shapes * len(pairs), seconds, effort)
        is_clear = not _is_open(result) and _is_enough(result, len(pairs), seconds, fewer)
        if is_fine or is_clear or _is_known_to_trail(result, to_beat):
            return result


def _next_count(taken: int, effort: TimingEffort) -> int:
    """A quarter more pairs each time, with a stop at the number that was asked for."""
    count = max(3, taken // 4)
    if taken < effort.pairs:
        return min(count, effort.pairs - taken)
    return count


def _is_enough(result: Estimate, pairs: int, seconds: float, effort: TimingEffort) -> bool:
    wanted_pairs = effort.pairs
    if result.error > _GROSS_ERROR:
        # With few pairs, two stalls on one side are more than trimming removes, and would make or break a finalist.
        wanted_pairs *= _PATIENCE
    if pairs < wanted_pairs:
        return False
    wanted_seconds = effort.seconds
    if _is_open(result):
        wanted_seconds *= _PATIENCE
    return seconds >= wanted_seconds or pairs >= MAX_PAIRS


def _is_open(result: Estimate) -> bool:
    """Whether noise could still hide a gain of a few percent, which the mixed searches would then drop for good."""
    return result.error > _FINE_ERROR and abs(result.log_ratio) < _CLEAR_ERRORS * result.error


def _is_clear_loser(result: Estimate, pairs: int) -> bool:
    least_loss = result.log_ratio - _CLEAR_ERRORS * result.error
    if pairs < _FEW_PAIRS:
        return least_loss > _CLEAR_LOSS_FROM_FEW
    return least_loss > _CLEAR_LOSS


def _is_known_to_trail(result: Estimate, to_beat: float) -> bool:
    if result.error > _ROUGH_ERROR:
        return False
    return math.exp(result.log_ratio - _CLEAR_ERRORS * result.error - _CLEAR_LOSS) > to_beat


def time_alone(timer: Timer, effort: TimingEffort) -> float:
    """The median milliseconds of an engine that has no other to be compared with."""
    stopwatch = Stopwatch(timer)
    stopwatch.warm_up(effort.warm_up_ms)
    return statistics.median(stopwatch.read() for _ in range(effort.pairs))
