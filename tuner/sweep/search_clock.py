"""The part of --tuningTimeOut that is the search's."""

import math
import statistics
import time
from collections import deque

from tuner.measure.timing.luck import MAX_REBUILDS
from tuner.sweep.rules.minimal_route import builds_to_trim
from tuner.sweep.state import Sweep

_RESTART_SECONDS = 2.0
"""A trial that is cut short takes its fork server with it."""
_MAX_RESERVED_SHARE = 0.5
_RECENT_TRIALS = 50


class SearchClock:
    """Learns how long a trial takes, and holds back the time for trimming and confirming."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._started: dict[int, float] = {}
        self._durations: deque[float] = deque(maxlen=_RECENT_TRIALS)
        self._builds_to_trim = sweep.budget.builds.kept_to_trim

    def start(self, ticket: int) -> None:
        self._started[ticket] = time.monotonic()

    def stop(self, ticket: int) -> None:
        self._durations.append(time.monotonic() - self._started.pop(ticket))

    def seconds_left(self) -> float:
        """The first trial of an invocation may take all the time, so that a retry gets somewhere."""
        settings, budget = self._sweep.settings, self._sweep.budget
        limit = settings.tuning_time_out
        if limit is None or not self._durations:
            return math.inf
        if limit == 0:
            return -math.inf
        later_builds = self._builds_to_trim
        if settings.traits.builds_vary:
            later_builds += 2 * MAX_REBUILDS
        needed = later_builds * statistics.median(self._durations) + budget.seconds_to_confirm() + _RESTART_SECONDS
        return budget.deadline - time.monotonic() - min(needed, _MAX_RESERVED_SHARE * limit)

    def has_time_for_a_trial(self) -> bool:
        if not self._durations:
            return True
        return self.seconds_left() >= statistics.median(self._durations)

    def seconds_for(self, trials: int) -> float:
        """How long that many more would take one after another."""
        if not self._durations:
            return 0.0
        return trials * statistics.fmean(self._durations)

    def release_unused(self) -> bool:
        """Give the search the time that its winner's trimming cannot use. False where there is none."""
        held = self._builds_to_trim
        if held == 0 or not math.isfinite(self.seconds_left()):
            return False
        sweep = self._sweep
        self._builds_to_trim = builds_to_trim(sweep.history, held, several_shapes=sweep.times_several_shapes)
        return self._builds_to_trim < held
