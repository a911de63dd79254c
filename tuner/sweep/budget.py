"""How many builds and seconds a sweep has, and what its last steps will need of them."""

import math
import statistics
import time
from dataclasses import dataclass

from routes import make_search
from routes.space import Space
from tuner.measure.service import Measurer
from tuner.measure.timing.confirm import BLOCKS, SUSTAINED_PAIRS, TURN_DURATIONS, pairs_per_block
from tuner.measure.timing.pairing import READING_MS
from tuner.settings import Settings
from tuner.sweep.rules.finalists import FINALISTS
from tuner.sweep.rules.other_shapes import samples_to_time
from tuner.sweep.trials import Trials

_TRIMMING_ONE_IN = 5
_MAX_TRIMMING = 12
"""A search that cannot try every route leaves one build in five for trimming, up to this many."""
_DELIVERY_SHARE = 0.1
_MAX_DELIVERY_SECONDS = 15.0
"""A tenth of a time limit, up to this much, is left for writing the results."""
_PROCESS_START_SECONDS = 0.1
_MIN_TRIAL_SECONDS = 0.01
_SAFETY_FACTOR = 1.2
"""An estimate that is too low costs the verdict, and one that is too high costs only a trial or two."""


@dataclass(frozen=True)
class Builds:
    """How a sweep's builds are shared out."""

    search_chooses: bool
    """The search picks its own routes, and its winner is trimmed. A list is built as it is, with nothing added."""
    limit: int | None
    """--maxTrials, or the search's own budget."""
    total: int
    """The limit, or all the routes that there are."""
    kept_to_trim: int

    @property
    def for_search(self) -> int | None:
        if self.limit is None:
            return None
        return self.limit - self.kept_to_trim


def share_builds(search_name: str, space: Space, max_trials: int | None) -> Builds:
    search = make_search(search_name, space)
    if search.budget is None:
        total = min(max_trials or search.most_builds, search.most_builds)
        return Builds(search_chooses=False, limit=max_trials, total=total, kept_to_trim=0)
    limit = max_trials or search.budget
    total = min(limit, space.reachable)
    kept_to_trim = 0
    if total < space.reachable:
        kept_to_trim = min(total // _TRIMMING_ONE_IN, _MAX_TRIMMING)
    return Builds(search_chooses=True, limit=limit, total=total, kept_to_trim=kept_to_trim)


def final_deadline(settings: Settings, started: float) -> float:
    """On the monotonic clock. A limit of 0 cannot hold, and means one trial."""
    if not settings.tuning_time_out:
        return math.inf
    return started + settings.tuning_time_out


def verdict_deadline(settings: Settings, started: float) -> float:
    """Early enough to write the results."""
    limit = settings.tuning_time_out or 0.0
    return final_deadline(settings, started) - min(_DELIVERY_SHARE * limit, _MAX_DELIVERY_SECONDS)


class Budget:
    """Answers whether a step can still be afforded, from what the trials so far have taken."""

    def __init__(self, builds: Builds, settings: Settings, trials: Trials, measurer: Measurer[Settings]) -> None:
        self.builds = builds
        self._settings = settings
        self._trials = trials
        self._history = trials.history
        self._measurer = measurer

    @property
    def deadline(self) -> float:
        return self._measurer.deadline

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def builds_left(self) -> int:
        """For trimming. They leave time to confirm."""
        if not self.builds.search_chooses:
            return 0
        entries = self._history.entries.values()
        builds = self.builds.total - len(entries)
        seconds = self.seconds_left() - self.seconds_to_confirm()
        if not math.isfinite(seconds):
            return builds
        trial_seconds = statistics.median(entry.trial.trial_time or 0.0 for entry in entries)
        return min(builds, int(seconds / max(trial_seconds, _MIN_TRIAL_SECONDS)))

    def seconds_to_confirm(self, finalists: int | None = None) -> float:
        """For one round. With no count, it allows for one finalist more than there are now."""
        history, effort = self._history, self._settings.effort
        if history.anchor is None:
            return 0.0
        if finalists is None:
            finalists = min(FINALISTS, len(self._trials.finalists) + 1)
        anchor = history.entries[history.anchor].trial
        default_ms = self._trials.usual_ms or anchor.gpu_time or 0.0
        reading_ms = max(self._measurer.reading_ms(default_ms), READING_MS)
        pairs = pairs_per_block(effort, reading_ms)
        timing = 2 * (effort.warm_up_ms + (pairs + 1) * reading_ms) / 1000
        block = _PROCESS_START_SECONDS + 2 * (anchor.load_time or 0.0) + timing

        seconds = BLOCKS * max(effort.seconds, finalists * block)
        seconds += finalists * len(self._measurer.prepared.plan.samples) * default_ms / 1000  # checking them
        seconds += 2 * block  # the jobs for the other shapes and the layers
        seconds += len(other_shapes(self._measurer)) * timing / len(self._measurer.mix)
        if not self._settings.traits.on_cpu:
            seconds += 2 * SUSTAINED_PAIRS * TURN_DURATIONS * effort.seconds
        return _SAFETY_FACTOR * seconds


def other_shapes(measurer: Measurer[Settings]) -> list[int]:
    """The samples on which the winner is timed one by one."""
    shapes = [sample.shapes for sample in measurer.prepared.plan.samples]
    mix = [sample for sample, _ in measurer.mix]
    return samples_to_time(shapes, mix)
