"""Which samples a search's trials are checked on when time is short. A finalist is checked on them all."""

import sys
from collections.abc import Sequence

from tuner.data.accuracy.gate import Gate
from tuner.data.accuracy.held_out import is_smooth
from tuner.data.accuracy.result import Accuracy
from tuner.data.accuracy.table import LOSSES, MEAN
from tuner.data.samples.plan import SamplePlan

ALL = sys.maxsize
_FEWEST_FOR_A_MEAN = 90
"""A mean rests on rare large losses. With 20 held out, its bound was 3 to 7 times a question answerer's kl."""


def fewest_samples(gate: Gate, default: Accuracy) -> int:
    """A loss that counts answers needs every one of them to show that it is within ε. So may the user's own."""
    fewest = 0
    for output in gate.judged(default):
        if output.is_guard:
            continue
        if output.algorithm not in LOSSES or not is_smooth(output.algorithm, default.kinds.get(output.name, "")):
            return ALL
        if output.over == MEAN:
            fewest = _FEWEST_FOR_A_MEAN
    return fewest


def spread_samples(plan: SamplePlan, most: int) -> tuple[int, ...]:
    """About so many, evenly spread and chosen with no regard to losses. Empty where that would be all of them."""
    count = len(plan.samples)
    if most >= count:
        return ()
    # The first batch has the loudest request, and so shows best what sharing a scale does.
    chosen = {at for batch in plan.batches.batches[:1] for at in batch.samples}
    chosen.update(at for at, sample in enumerate(plan.samples) if sample.generated)
    tested = [at for at, sample in enumerate(plan.samples) if sample.is_tested]
    searched = [at for at, sample in enumerate(plan.samples) if not sample.held_out]
    # The bound has the greater need, as it widens with every sample that it loses.
    chosen.update(_evenly(searched, most // 3 if tested else most))
    chosen.update(_evenly(tested, most - most // 3))
    return tuple(sorted(chosen))


def _evenly(samples: Sequence[int], count: int) -> list[int]:
    count = min(count, len(samples))
    return [samples[step * len(samples) // count] for step in range(count)]
