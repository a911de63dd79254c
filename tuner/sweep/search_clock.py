"""The part of --tuningTimeOut that is the search's."""

import math
import statistics
import time
from collections import deque

from tuner.measure.timing.luck import MAX_REBUILDS
from tuner.sweep.budget import TRIMMING_ONE_IN
from tuner.sweep.rules.minimal_route import builds_to_trim
from tuner.sweep.state import Sweep

_RESTART_SECONDS = 2.0
"""A trial that is cut short takes its fork server with it."""
_MAX_RESERVED_SHARE = 0.5
"""Of a time limit. Builds after the search may not take its half, though the verdict itself may."""
_TRIMMING_A_RECIPE_ONE_IN = 12
"""A route that began as a recipe has few idle changes, as nearly every region that it converts gains something."""
_HINT_SHARE_OF_A_TRIAL = 0.75
"""On SmolLM2, converting and opening the model is most of a trial."""
_RECENT_TRIALS = 50
_MIN_TRIAL_SECONDS = 0.01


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
        one_in = _TRIMMING_A_RECIPE_ONE_IN if self._sweep.history.recipes else TRIMMING_ONE_IN
        later_builds = min(self._builds_to_trim, int(limit / self._trial_seconds()) // one_in)
        if settings.traits.builds_vary:
            later_builds += 2 * MAX_REBUILDS
        concluding = budget.seconds_to_conclude()
        needed = min(concluding + later_builds * self._trial_seconds(), max(concluding, _MAX_RESERVED_SHARE * limit))
        return budget.deadline - time.monotonic() - needed

    def has_time_for_a_trial(self, *, is_recipe: bool) -> bool:
        """A recipe can gain more than a closer timing could show, so only the least that a verdict needs is kept."""
        if not self._durations:
            return True
        if self.seconds_left() >= self._trial_seconds():
            return True
        if self._sweep.settings.tuning_time_out == 0:
            return False
        if self._sweep.trials.finalists:
            return is_recipe and self.seconds_to_spare() >= 0
        # With nothing to confirm, time that is held back would be wasted. A first route is worth any chance.
        return self._sweep.history.has_tried_nothing or self._seconds_before_the_verdict() >= self._trial_seconds()

    def must_stop(self) -> bool:
        """Whether the trials that are out would cost a finalist its verdict."""
        if not self._durations or not self._sweep.settings.tuning_time_out or not self._sweep.trials.finalists:
            return False
        return self._seconds_before_the_verdict() <= _RESTART_SECONDS

    def builds_to_go(self) -> int:
        """As many as the search may ask for and its own time allows."""
        return self._builds_in(self.seconds_left())

    def most_builds_to_go(self) -> int:
        """With those that recipes and trimming may take from the time that is held back."""
        if not self._sweep.settings.tuning_time_out:
            return self.builds_to_go()
        return self._builds_in(self._seconds_before_the_verdict())

    def seconds_to_go(self) -> float:
        """For those builds and the verdict."""
        budget = self._sweep.budget
        building = self.most_builds_to_go() * self._trial_seconds() / self._sweep.measurer.executor.slots()
        return max(0.0, min(building + budget.seconds_to_conclude(), budget.deadline - time.monotonic()))

    def seconds_to_spare(self) -> float:
        """Beyond one more trial and a verdict."""
        return self._seconds_before_the_verdict() - self._trial_seconds() - _RESTART_SECONDS

    def seconds_for_hints(self) -> float:
        """The last one that is begun runs on, and converts the model as a trial does."""
        return self.seconds_to_spare() - _HINT_SHARE_OF_A_TRIAL * self._trial_seconds()

    def _builds_in(self, seconds: float) -> int:
        builds = max(0, self._sweep.budget.planned_builds() - len(self._sweep.history.entries))
        if seconds == math.inf:
            return builds
        fitting = int(max(0.0, seconds) * self._sweep.measurer.executor.slots() / self._trial_seconds())
        return min(builds, fitting)

    def _seconds_before_the_verdict(self) -> float:
        budget = self._sweep.budget
        return budget.deadline - time.monotonic() - budget.least_seconds_to_confirm()

    def _trial_seconds(self) -> float:
        """The default is timed alone, so its own trial says too little."""
        seconds = max(statistics.median(self._durations or [0.0]), _MIN_TRIAL_SECONDS)
        if len(self._durations) > 2:
            return seconds
        return max(seconds, self._sweep.budget.trial_seconds())

    def release_unused(self) -> bool:
        """Give the search the time that its winner's trimming cannot use. False where there is none."""
        held = self._builds_to_trim
        if held == 0 or not math.isfinite(self.seconds_left()):
            return False
        sweep = self._sweep
        self._builds_to_trim = builds_to_trim(sweep.history, held, several_shapes=sweep.times_several_shapes)
        return self._builds_to_trim < held
