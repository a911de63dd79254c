"""Which finalist wins, given fresh timings. Nothing that the search measured goes into a speed-up.

`judge` makes a decision from a round of timings. Each `prefer_` rule takes a decision and returns it, or one with
another pick. `Confirmation` in `sweep/confirmation.py` applies them in order.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tuner.backends.families import PRECISION
from tuner.measure.timing.confirm import BLOCKS, FASTER, Speedup, Sustained, summarise
from tuner.measure.timing.estimate import Pair
from tuner.measure.timing.luck import BUILD_SPREAD
from tuner.measure.timing.pairing import DISTURBED
from tuner.store.remarks import DisturbedDefault, Doubt, NoisyTimings, SurprisingSpeedup

CLUTTER_RISK = 0.1
"""Of keeping idle changes on a lucky build's word. It is high because the other mistake gives up real speed."""
_MAX_LUCK = 6 * BUILD_SPREAD
"""The largest lead that luck explains: one build three standard deviations fast, and its rival as slow."""
_Z_95 = 1.96
"""Standard errors in half of a normal 95% interval."""
_SURPRISE = 1.3
"""The search's figures flatter, so a fresh one should be no higher. This is a judgement, far above a trial's noise."""
_GAIN_WORTH_A_SECOND_ROUND = 1.05
"""A judgement: a user would be sorry to be told "keep the default" of a route that read this fast."""

TimeBlock = Callable[[int, int], list[Pair] | None]
"""Takes a block's number and a finalist's. None where time is up, and the round must do with the blocks before."""


@dataclass(frozen=True)
class Finalist:
    """What the search knew of a route."""

    screened_speedup: float
    changes: Mapping[str, str]
    is_minimal: bool = False
    """Each of its changes has been seen to count."""
    depends_on_load: bool = False
    """It changes threading that the user did not ask to tune."""
    name: str = ""
    is_recipe: bool = False


@dataclass(frozen=True)
class Decision:
    """The verdict on a set of finalists, with all that it rests on."""

    verdict: Literal["faster", "keep-default", "unconfirmed"]
    pick: int
    """The place of the best finalist, whatever the verdict."""
    finalists: Sequence[Finalist]
    findings: Sequence[Speedup]
    usual_ms: float | None
    """What the default took during the search."""
    doubt: Doubt | None = None
    sustained_speedup: float | None = None
    """The pick's, once it has held up without a pause."""

    @property
    def finalist(self) -> Finalist:
        return self.finalists[self.pick]

    @property
    def finding(self) -> Speedup:
        return self.findings[self.pick]


def confirm(
    finalists: Sequence[Finalist],
    time_block: TimeBlock,
    usual_ms: float | None,
    blocks: int = BLOCKS,
    usual_pairs: int = 0,
) -> Decision:
    """`usual_pairs` is what a round has with no time limit. A round that is in doubt is repeated once."""
    first = judge(finalists, time_round(len(finalists), range(blocks), time_block, usual_pairs), usual_ms)
    if first.doubt is None:
        return first
    findings = time_round(len(finalists), range(blocks, 2 * blocks), time_block, usual_pairs)
    return judge(finalists, findings, usual_ms, earlier=first.findings)


def judge(
    finalists: Sequence[Finalist], findings: Sequence[Speedup], usual_ms: float | None, earlier: Sequence[Speedup] = ()
) -> Decision:
    """`earlier` are the findings of a round that was in doubt. What they read is no surprise a second time."""
    pick = _best(finalists, findings, range(len(finalists)))
    expected = finalists[pick].screened_speedup
    if earlier:
        expected = max(expected, earlier[pick].speedup)
    doubt = _doubt(finalists[pick], findings[pick], expected, usual_ms)
    if doubt:
        return Decision("unconfirmed", pick, finalists, findings, usual_ms, doubt)
    if _is_faster(findings[pick]):
        return Decision("faster", pick, finalists, findings, usual_ms)
    return Decision("keep-default", pick, finalists, findings, usual_ms)


def second_choice(decision: Decision, allowed: Iterable[int]) -> Decision:
    """The same timings with the best of the `allowed` finalists as the pick, if one is faster beyond doubt."""
    sound = []
    for at in allowed:
        finalist, finding = decision.finalists[at], decision.findings[at]
        doubt = _doubt(finalist, finding, finalist.screened_speedup, decision.usual_ms)
        if _is_faster(finding) and doubt is None:
            sound.append(at)
    if not sound:
        return decision
    return replace(decision, verdict="faster", pick=_best(decision.finalists, decision.findings, sound), doubt=None)


def prefer_calm(decision: Decision) -> Decision:
    """For a busy machine, where fewer threads win races that they lose otherwise."""
    if not decision.finalist.depends_on_load:
        return decision
    calm = [at for at, finalist in enumerate(decision.finalists) if not finalist.depends_on_load]
    return second_choice(decision, calm)


def prefer_fewer_changes(decision: Decision) -> Decision:
    """The pick gives way to itself less some changes whose absence does not show. Regions are trimming's job."""
    pick, best = decision.finalist, decision.finding
    as_fast = []
    for at, finalist in enumerate(decision.finalists):
        has_less = finalist.changes.items() < pick.changes.items()
        if not has_less or _adds_a_region(pick, finalist):
            continue
        finding = decision.findings[at]
        if math.log(best.speedup / finding.speedup) <= _Z_95 * math.hypot(best.error, finding.error):
            as_fast.append(at)
    return second_choice(decision, as_fast)


def prefer_faster_recipe(decision: Decision) -> Decision:
    """Whatever has spoken for the pick, it may not end behind what the user could have made by hand."""
    ahead = []
    for at, finalist in enumerate(decision.finalists):
        if finalist.is_recipe and decision.findings[at].speedup > decision.finding.speedup:
            ahead.append(at)
    ahead.sort(key=lambda at: -decision.findings[at].speedup)
    return second_choice(decision, ahead[:1])


def rival_if_lucky(decision: Decision, is_busy: bool) -> Decision | None:
    """For builds that vary: the decision for the minimal route, if the pick's lead over it may be one build's luck."""
    minimal = [at for at, finalist in enumerate(decision.finalists) if finalist.is_minimal]
    rival = second_choice(decision, minimal)
    if len(decision.finalist.changes) <= len(rival.finalist.changes):
        return None
    if _adds_a_region(decision.finalist, rival.finalist):
        return None
    if is_busy and rival.finalist.depends_on_load:
        return None
    if math.log(decision.finding.speedup / rival.finding.speedup) > _MAX_LUCK:
        return None
    return rival


def after_sustained(decision: Decision, sustained: Sustained, untested: Iterable[int]) -> Decision:
    """A pick that loses its gain when run without a pause gives way to one of the `untested`, or to the default.

    A few long turns are noisy, so they overrule the blocks only where they show no gain and disagree with them.
    """
    if sustained.speedup > FASTER or sustained.high >= decision.finding.low:
        return replace(decision, sustained_speedup=sustained.speedup)
    return second_choice(replace(decision, verdict="keep-default"), untested)


def fades_when_sustained(paired: Speedup, sustained: Sustained) -> bool:
    return sustained.high < paired.low / FASTER


def time_round(count: int, numbers: range, time_block: TimeBlock, usual_pairs: int = 0) -> list[Speedup]:
    """Finalists take turns, which spreads each one's blocks over the whole round."""
    blocks_of: list[list[list[Pair]]] = [[] for _ in range(count)]
    for number, at in itertools.product(numbers, range(count)):
        pairs = time_block(number, at)
        if pairs is None:
            break
        blocks_of[at].append(pairs)
    return [summarise(blocks, count, usual_pairs) for blocks in blocks_of]


def _best(finalists: Sequence[Finalist], findings: Sequence[Speedup], allowed: Sequence[int]) -> int:
    """The fastest, confirmed ones first, or one with fewer changes that is within 1% of it.

    A minimal route is close within the noise too, or a rival's idle changes would come back by chance.
    """
    field = [at for at in allowed if _is_faster(findings[at])]
    if not field:
        field = list(allowed)
    fastest = findings[max(field, key=lambda at: findings[at].speedup)]
    close = []
    for at in field:
        allowance = FASTER
        if finalists[at].is_minimal:
            allowance = max(FASTER, math.exp(math.hypot(findings[at].error, fastest.error)))
        if findings[at].speedup * allowance >= fastest.speedup:
            close.append(at)
    return min(close, key=lambda at: (len(finalists[at].changes), -findings[at].speedup))


def _doubt(finalist: Finalist, finding: Speedup, expected: float, usual_ms: float | None) -> Doubt | None:
    if usual_ms is not None and finding.default_ms > DISTURBED * usual_ms:
        return DisturbedDefault(finalist.name, finding.default_ms, usual_ms)
    if _is_faster(finding):
        if finding.low > _SURPRISE * expected:
            return SurprisingSpeedup(finalist.name, expected, finding.speedup)
    elif finding.speedup > _GAIN_WORTH_A_SECOND_ROUND:
        return NoisyTimings(finalist.name, finding.low, finding.high, finding.is_steady)
    return None


def _is_faster(finding: Speedup) -> bool:
    return finding.low > finding.least_gain


def _adds_a_region(finalist: Finalist, other: Finalist) -> bool:
    added = finalist.changes.items() - other.changes.items()
    return any(name.startswith(PRECISION) for name, _ in added)
