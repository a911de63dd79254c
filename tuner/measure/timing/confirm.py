"""Timing the finalists afresh, and deciding whether one of them is truly faster."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from tuner.measure.timing.estimate import Pair, estimate, log_ratio
from tuner.measure.timing.pairing import DISTURBED, MAX_PAIRS, READING_MS, TimingEffort

BLOCKS = 5
FASTER = 1.01
"""The whole interval must lie above this."""

_MIN_PAIRS, _MIN_TRIMMED_PAIRS = 5, 10
_SURPRISE = 1.3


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


@dataclass(frozen=True)
class Finalist:
    """What the search knew of a route."""

    screened_speedup: float
    changes: int
    is_minimal: bool = False
    """Each of its changes has been seen to count."""


@dataclass(frozen=True)
class Decision:
    """The verdict on a set of finalists."""

    verdict: Literal["faster", "keep-default", "unconfirmed"]
    pick: int
    """The best finalist, whatever the verdict."""
    findings: tuple[Speedup, ...]
    doubt: str | None = None


def pairs_per_block(effort: TimingEffort, reading_ms: float) -> int:
    """Fixed before the first sample, since stopping on a good figure would bias it."""
    affordable = int(effort.seconds * 1000 / 4 / (2 * max(reading_ms, READING_MS)))
    return max(_MIN_PAIRS, effort.pairs, min(affordable, MAX_PAIRS))


def student_quantile(probability: float, freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, probability))


def summarise(blocks: Sequence[Sequence[Pair]], rivals: int = 1) -> Speedup:
    """A 95% interval that holds for all `rivals` at once: the wider of those within and between blocks.

    The rivals share the risk by Bonferroni's rule. Blocks are batch means (Kalibera and Jones, "Rigorous benchmarking
    in reasonable time", ISMM 2013).
    """
    probability = 1 - 0.025 / rivals
    pooled = estimate([pair for block in blocks for pair in block])
    each = [estimate(block) for block in blocks]
    within = math.hypot(*(block.error for block in each)) / len(each)
    between = statistics.stdev(map(_centre, blocks)) / math.sqrt(len(each))
    reach = max(
        pooled.error * student_quantile(probability, pooled.freedom),
        between * student_quantile(probability, len(each) - 1),
    )
    gain = -pooled.log_ratio
    low, high = math.exp(gain - reach), math.exp(min(gain + reach, 700))
    return Speedup(math.exp(gain), low, high, max(pooled.error, between), pooled.default_ms, between <= 3 * within)


def _centre(block: Sequence[Pair]) -> float:
    """Trimming a short block removes one stall and no more, and a sample of p99 is long enough to meet many."""
    if len(block) >= _MIN_TRIMMED_PAIRS:
        return estimate(block).log_ratio
    return statistics.median(map(log_ratio, block))


def confirm(
    finalists: Sequence[Finalist], time_block: Callable[[int, int], list[Pair]], usual_ms: float | None
) -> Decision:
    """`time_block` takes a block's number and a finalist's. A round that is in doubt is repeated once."""
    expected = [finalist.screened_speedup for finalist in finalists]
    for first_block in (0, BLOCKS):
        # Finalists take turns, which spreads each one's blocks over the whole round.
        rounds = [[time_block(first_block + block, at) for at in range(len(finalists))] for block in range(BLOCKS)]
        findings = tuple(summarise(blocks, len(finalists)) for blocks in zip(*rounds, strict=True))
        pick = _pick(finalists, findings)
        doubt = _doubt(findings[pick], expected[pick], usual_ms)
        if doubt is None:
            return Decision("faster" if findings[pick].low > FASTER else "keep-default", pick, findings)
        expected = [max(old, new.speedup) for old, new in zip(expected, findings, strict=True)]
    return Decision("unconfirmed", pick, findings, doubt)


def second_choice(
    finalists: Sequence[Finalist], decision: Decision, allowed: Iterable[int], usual_ms: float | None
) -> Decision:
    """The same timings with the best of the `allowed` finalists as the pick, if one is faster beyond doubt."""
    found = decision.findings
    sound = [
        at
        for at in allowed
        if found[at].low > FASTER and not _doubt(found[at], finalists[at].screened_speedup, usual_ms)
    ]
    if not sound:
        return decision
    return Decision("faster", sound[_pick([finalists[at] for at in sound], [found[at] for at in sound])], found)


def sustained_speedup(pairs: Sequence[Pair]) -> tuple[float, float]:
    """The speed-up in a few long turns, and the top of its 95% interval."""
    found = estimate(pairs)
    return 1 / found.ratio, math.exp(min(700, found.error * student_quantile(0.975, found.freedom) - found.log_ratio))


def _pick(finalists: Sequence[Finalist], findings: Sequence[Speedup]) -> int:
    """The fastest, confirmed ones first, or one with fewer changes that is within 1% of it.

    A minimal route is close within the noise too, or a rival's idle changes would come back by chance.
    """
    everyone = range(len(findings))
    field = [at for at in everyone if findings[at].low > FASTER] or list(everyone)
    best = max((findings[at] for at in field), key=lambda found: found.speedup)
    noise = {at: math.exp(math.hypot(findings[at].error, best.error) * finalists[at].is_minimal) for at in field}
    close = [at for at in field if findings[at].speedup * max(FASTER, noise[at]) >= best.speedup]
    return min(close, key=lambda at: (finalists[at].changes, -findings[at].speedup))


def _doubt(finding: Speedup, expected: float, usual_ms: float | None) -> str | None:
    if usual_ms is not None and finding.default_ms > DISTURBED * usual_ms:
        return f"the default took {finding.default_ms:.3g} ms, against {usual_ms:.3g} ms during the search"
    if finding.low > FASTER and finding.low > _SURPRISE * expected:
        return f"the speed-up read {expected:.2f}× and then {finding.speedup:.2f}×"
    if finding.low <= FASTER and finding.speedup > 1.05:
        cause = "too noisy" if finding.is_steady else "at odds from block to block"
        return f"the timings are {cause}, from {finding.low:.2f}× to {finding.high:.2f}×"
    return None
