"""Building routes again: where builds vary, a winner is the luckiest of many files, and only later builds are fair."""

import math
import time

from tuner.measure.timing.luck import CREDIT_RISK, route_is_faster
from tuner.store.history import Entry
from tuner.sweep.trials import Trials


def is_faster_rebuilt(
    trials: Trials, entry: Entry, rival: Entry, risk: float = CREDIT_RISK, keep_seconds: float = -math.inf
) -> bool | None:
    """None where a build fails or misses ε, or where the next would not leave `keep_seconds` before the deadline."""
    history, measurer, sides = trials.history, trials.measurer, (rival, entry)

    def ratios(side: Entry) -> list[float | None]:
        return history.rebuilds.get(side.trial.iter, [])

    while None not in (*ratios(rival), *ratios(entry)):
        count = min(len(ratios(side)) for side in sides)
        slower, faster = ([ratio or 1.0 for ratio in ratios(side)[:count]] for side in sides)
        if (is_faster := route_is_faster(slower, faster, risk)) is not None:
            return is_faster
        behind = min(sides, key=lambda side: len(ratios(side)))
        if measurer.deadline - time.monotonic() < keep_seconds + (behind.trial.trial_time or 0.0):
            break
        name = "the default" if rival is history.default else "the minimal route"
        measurer.progress.begin(f"Building {name} and the winner again ({count + 1}), as builds vary")
        trials.rebuild(behind)
    return None
