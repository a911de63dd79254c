"""A short race among the finalists, which leaves only the close ones to be confirmed.

Trials are minutes apart, and a shared CPU's state can move one route's ratio by a fifth between them. Side by side, the
routes meet the same state. These timings only choose, so no speed-up rests on them.
"""

from collections.abc import Sequence

from tuner.measure.timing.estimate import Estimate, estimate
from tuner.store.history import Entry
from tuner.sweep.rules.finalists import close_in_heat
from tuner.sweep.state import Sweep

_PAIRS = 8
"""Enough to trim a stall from each end."""


def after_heat(sweep: Sweep, finalists: Sequence[Entry]) -> list[Entry]:
    """Fastest first. All go on where the heat cannot be run, and confirming then finds whose fault that is."""
    leader, *rivals = finalists
    if not rivals or not sweep.budget.can_hold_heat(len(rivals), _PAIRS):
        return list(finalists)
    trials = sweep.trials
    sweep.progress.begin("Timing the best routes beside each other")
    first, *others = map(trials.engine, rivals)
    limit = trials.time_limit and trials.time_limit * len(rivals)
    result = sweep.measurer.block(first, trials.engine(leader), _PAIRS, limit, others=others, is_heat=True)
    if result.error:
        return list(finalists)
    timings = {leader: Estimate(log_ratio=0.0, error=0.0, freedom=0, default_ms=0.0)}
    timings.update(zip(rivals, map(estimate, (result.pairs[0], *result.others)), strict=True))
    return close_in_heat(sweep.history, timings)
