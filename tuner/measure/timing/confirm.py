"""The statistics of fresh timings: how many pairs a block has, and the interval that some blocks give."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.measure.timing.estimate import Pair, estimate, log_ratio
from tuner.measure.timing.pairing import MAX_PAIRS, READING_MS, TimingEffort

BLOCKS = 5
"""Each has a process of its own. With fewer, Student's quantile widens fast: it is 2.8 for five, and 4.3 for three."""
FASTER = 1.01
"""The least gain that is claimed: twice the 0.5% by which one process is assumed to differ from the next."""
SUSTAINED_PAIRS = 4
TURN_DURATIONS = 2
"""Under sustained load each engine runs for four turns of twice --duration, so that a power cap has time to act."""

_TAIL_RISK = 0.025
"""On each side of a 95% interval."""
_MIN_PAIRS = 5
"""The fewest from which a fifth can be trimmed at each end."""
_MIN_TRIMMED_PAIRS = 10
"""From here on, trimming a fifth removes more than one stall."""
_BLOCK_SHARE = 0.25
"""Of --duration, for which a block of a quick engine takes pairs."""
_MAX_STEADY_RATIO = 3
"""Of the error between blocks to that within them. By the F distribution, chance hardly ever gives more."""
_MAX_LOG = 700
"""Beyond this, `math.exp` overflows."""


@dataclass(frozen=True)
class Speedup:
    """A finalist's fresh speed-up, with its interval."""

    speedup: float
    low: float
    high: float
    error: float
    """The standard error of the speed-up's logarithm."""
    default_ms: float
    is_steady: bool
    """False where the blocks differ far more than their own noise explains."""
    least_gain: float = FASTER
    """What the interval must lie above for a gain to be claimed."""

    @property
    def time_ms(self) -> float:
        return self.default_ms / self.speedup


@dataclass(frozen=True)
class Sustained:
    """The speed-up in a few long turns, and the top of its 95% interval."""

    speedup: float
    high: float


def pairs_per_block(effort: TimingEffort, reading_ms: float) -> int:
    """Fixed before the first reading, since stopping on a good figure would bias it."""
    affordable = int(effort.seconds * 1000 * _BLOCK_SHARE / (2 * max(reading_ms, READING_MS)))
    return max(_MIN_PAIRS, effort.pairs, min(affordable, MAX_PAIRS))


def student_quantile(probability: float, freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, probability))


def summarise(blocks: Sequence[Sequence[Pair]], rivals: int = 1, usual_pairs: int = 0) -> Speedup:
    """A 95% interval that holds for all `rivals` at once: the wider of those within and between blocks.

    The rivals share the risk by Bonferroni's rule. Blocks are batch means (Kalibera and Jones, "Rigorous benchmarking
    in reasonable time", ISMM 2013). With fewer than `usual_pairs` the least gain grows as the noise does, so that a
    false one is no likelier.
    """
    probability = 1 - _TAIL_RISK / rivals
    pooled = estimate([pair for block in blocks for pair in block])
    each = [estimate(block) for block in blocks]
    within = math.hypot(*(block.error for block in each)) / len(each)
    between = statistics.stdev(map(_centre, blocks)) / math.sqrt(len(each))
    reach = max(
        pooled.error * student_quantile(probability, pooled.freedom),
        between * student_quantile(probability, len(each) - 1),
    )
    gain = -pooled.log_ratio
    thinning = max(1.0, usual_pairs / sum(map(len, blocks)))
    return Speedup(
        speedup=math.exp(gain),
        low=math.exp(gain - reach),
        high=math.exp(min(gain + reach, _MAX_LOG)),
        error=max(pooled.error, between),
        default_ms=pooled.default_ms,
        is_steady=between <= _MAX_STEADY_RATIO * within,
        least_gain=FASTER ** math.sqrt(thinning),
    )


def _centre(block: Sequence[Pair]) -> float:
    """Trimming a short block removes one stall and no more, and a reading of p99 is long enough to meet many."""
    if len(block) >= _MIN_TRIMMED_PAIRS:
        return estimate(block).log_ratio
    return statistics.median(map(log_ratio, block))


def sustained_speedup(pairs: Sequence[Pair]) -> Sustained:
    found = estimate(pairs)
    reach = found.error * student_quantile(1 - _TAIL_RISK, found.freedom)
    return Sustained(1 / found.ratio, math.exp(min(reach - found.log_ratio, _MAX_LOG)))
