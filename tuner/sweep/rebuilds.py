"""Building routes again: where builds vary, a winner is the luckiest of many files, and only later builds are fair."""

import math

from tuner.measure.timing.luck import CREDIT_RISK, route_is_faster
from tuner.store.history import Entry
from tuner.sweep.state import Sweep


def is_faster_rebuilt(
    sweep: Sweep, entry: Entry, rival: Entry, risk: float = CREDIT_RISK, keep_seconds: float = -math.inf
) -> bool | None:
    """None where a build fails or misses ε, or where the next would not leave `keep_seconds` before the deadline."""
    rival_name = "the default" if rival is sweep.history.default else "the minimal route"
    while True:
        ours = _rebuilt_ratios(sweep, entry)
        theirs = _rebuilt_ratios(sweep, rival)
        if ours is None or theirs is None:
            return None
        count = min(len(ours), len(theirs))
        is_faster = route_is_faster(theirs[:count], ours[:count], risk)
        if is_faster is not None:
            return is_faster
        behind = rival if len(theirs) == count else entry
        if sweep.budget.seconds_left() < keep_seconds + (behind.trial.trial_time or 0.0):
            return None
        sweep.progress.begin(f"Building {rival_name} and the winner again ({count + 1}), as builds vary")
        sweep.trials.rebuild(behind)


def _rebuilt_ratios(sweep: Sweep, entry: Entry) -> list[float] | None:
    """None where one of those builds failed."""
    ratios = []
    for ratio in sweep.history.rebuilds.get(entry.trial.iter, []):
        if ratio is None:
            return None
        ratios.append(ratio)
    return ratios
