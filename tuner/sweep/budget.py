"""How many builds and seconds a sweep has, and what its last steps will need of them."""

import math
import statistics
import time
from dataclasses import dataclass
from functools import partial
from itertools import islice

from routes import make_search
from routes.space import Space
from tuner.data.samples.mix import thinned_mix
from tuner.measure.service import Measurer
from tuner.settings import Settings
from tuner.store.rows import Trial
from tuner.sweep.rules import time_plan
from tuner.sweep.rules.finalists import FINALISTS
from tuner.sweep.rules.other_shapes import samples_to_time
from tuner.sweep.rules.time_plan import Costs, Effort
from tuner.sweep.trials import Trials

TRIMMING_ONE_IN = 5
_MAX_TRIMMING = 12
"""A search that cannot try every route leaves one build in five for trimming, up to this many."""
_DELIVERY_SHARE = 0.1
_MAX_DELIVERY_SECONDS = 15.0
"""A tenth of a time limit, up to this much, is left for writing the results."""
_MIN_TRIAL_SECONDS = 0.01
_RECENT_TRIALS = 9
_USUAL_FINALISTS = 2
"""A search's winner and its best recipe."""
_MAX_CONCLUDING_SHARE = 0.3
"""Of a time limit, for more than a verdict needs."""
_MIN_LONGER = 1.25
"""A limit that has proved too short is raised by at least this factor, whatever the estimate."""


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
    reachable: int
    """All the routes of the space."""

    @property
    def for_search(self) -> int | None:
        if self.limit is None:
            return None
        return self.limit - self.kept_to_trim


def share_builds(search_name: str, space: Space, max_trials: int | None) -> Builds:
    search = make_search(search_name, space)
    if search.budget is None:
        total = min(max_trials or search.most_builds, search.most_builds)
        return Builds(search_chooses=False, limit=max_trials, total=total, kept_to_trim=0, reachable=space.reachable)
    limit = max_trials or search.budget
    total = min(limit, space.reachable)
    kept_to_trim = 0
    if total < space.reachable:
        kept_to_trim = min(total // TRIMMING_ONE_IN, _MAX_TRIMMING)
    return Builds(search_chooses=True, limit=limit, total=total, kept_to_trim=kept_to_trim, reachable=space.reachable)


def final_deadline(settings: Settings, started: float) -> float:
    """On the monotonic clock. A limit of 0 cannot hold, and means one trial."""
    if not settings.tuning_time_out:
        return math.inf
    return started + settings.tuning_time_out


def verdict_deadline(settings: Settings, started: float) -> float:
    """Early enough to write the results."""
    return final_deadline(settings, started) - _delivery_seconds(settings)


def _delivery_seconds(settings: Settings) -> float:
    return min(_DELIVERY_SHARE * (settings.tuning_time_out or 0.0), _MAX_DELIVERY_SECONDS)


class Budget:
    """Fits the effort to the time at hand, and answers whether a step can still be afforded."""

    def __init__(self, builds: Builds, settings: Settings, trials: Trials, measurer: Measurer[Settings]) -> None:
        self.builds = builds
        self._settings = settings
        self._trials = trials
        self._history = trials.history
        self._measurer = measurer
        self._usual_mix = measurer.mix
        self._options = effort_options(settings, len(measurer.mix))
        self.effort = self._options[0]
        self._preparing_seconds = 0.0
        if settings.tuning_time_out:
            self._preparing_seconds = settings.tuning_time_out - _delivery_seconds(settings) - self.seconds_left()

    @property
    def deadline(self) -> float:
        return self._measurer.deadline

    @property
    def usual_shapes(self) -> int:
        return len(self._usual_mix)

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def planned_builds(self) -> int:
        """A list gets the recipes on top of its own routes."""
        if self.builds.search_chooses:
            return self.builds.total
        return min(self.builds.total + len(self._history.recipes), self.builds.limit or self.builds.reachable)

    def builds_left(self) -> int:
        """For trimming. They leave time to confirm."""
        if not self.builds.search_chooses:
            return 0
        builds = self.builds.total - len(self._history.entries)
        seconds = self.seconds_left() - self.seconds_to_conclude()
        if not math.isfinite(seconds):
            return builds
        return min(builds, int(seconds / max(self.trial_seconds(), _MIN_TRIAL_SECONDS)))

    def fit_to_first_trial(self) -> None:
        """Nothing is known of the costs yet, and an engine that is timed alone only shows what they are."""
        if math.isfinite(self.deadline):
            self._use(self._options[-1])

    def fit_to_search(self) -> None:
        if not math.isfinite(self.deadline):
            return
        to_build = max(0, self.planned_builds() - len(self._history.entries))
        trials = math.ceil(min(to_build, time_plan.WANTED_TRIALS) / self._measurer.executor.slots())
        costs = self._costs()

        def seconds_for(effort: Effort) -> float:
            return trials * time_plan.trial_seconds(costs, effort) + self._confirming(costs, effort, _USUAL_FINALISTS)

        self._use(time_plan.most_that_fits(self._options, seconds_for, self.seconds_left()))

    def can_confirm(self, finalists: int) -> bool:
        """With the least effort that keeps all the blocks."""
        return self._confirming(self._costs(), self._options[-1], finalists) <= self.seconds_left()

    def fit_to_finalists(self, finalists: int) -> None:
        """The effort is fixed before the first reading, and with no regard to what the search has read."""
        if not math.isfinite(self.deadline):
            return
        if not self.can_confirm(finalists):
            self._use(time_plan.least(self._options))
            return
        seconds_for = partial(self._concluding, self._costs(), finalists=finalists)
        self._use(time_plan.most_that_fits(self._options, seconds_for, self.seconds_left()))
        if self.seconds_to_confirm(finalists) > self.seconds_left():
            self._use(self._options[-1])

    def can_time_other_shapes(self) -> bool:
        shapes = len(other_shapes(self._measurer))
        return time_plan.other_shapes_seconds(self._costs(), self.effort, shapes) <= self.seconds_left()

    def reading_seconds(self) -> float:
        return self._costs().reading * self.effort.shapes

    def trial_seconds(self) -> float:
        return time_plan.trial_seconds(self._costs(), self.effort)

    def seconds_to_confirm(self, finalists: int) -> float:
        return self._confirming(self._costs(), self.effort, finalists)

    def least_seconds_to_confirm(self) -> float:
        return self._confirming(self._costs(), time_plan.least(self._options), finalists=1)

    def seconds_to_conclude(self) -> float:
        """What to hold back from the search. Where that would be much, one finalist and no other shapes must do."""
        finalists = min(FINALISTS, len(self._trials.finalists) + 1)
        seconds = self._concluding(self._costs(), self.effort, finalists)
        limit = self._settings.tuning_time_out or math.inf
        return min(seconds, max(_MAX_CONCLUDING_SHARE * limit, self.seconds_to_confirm(1)))

    def seconds_for_an_answer(self) -> float:
        """The least --tuningTimeOut with which the same command would end in a confirmed answer."""
        trial = time_plan.trial_seconds(self._costs(), self._options[-1])
        seconds = self._preparing_seconds + time_plan.BUILDS_FOR_AN_ANSWER * trial + self.least_seconds_to_confirm()
        seconds = max(seconds, _MIN_LONGER * (self._settings.tuning_time_out or 0.0))
        return min(seconds / (1 - _DELIVERY_SHARE), seconds + _MAX_DELIVERY_SECONDS)

    def _use(self, effort: Effort) -> None:
        samples = self._measurer.prepared.plan.samples
        shapes = {at: samples[at].input_shapes for at, _ in self._usual_mix}
        self.effort = effort
        self._measurer.fit(effort.timing, thinned_mix(self._usual_mix, shapes, effort.shapes))

    def _confirming(self, costs: Costs, effort: Effort, finalists: int) -> float:
        return time_plan.confirming_seconds(costs, effort, finalists, is_sustained=not self._settings.traits.on_cpu)

    def _concluding(self, costs: Costs, effort: Effort, finalists: int) -> float:
        """Confirming, and then the winner's other shapes and its layers."""
        shapes = time_plan.other_shapes_seconds(costs, effort, len(other_shapes(self._measurer)))
        layers = time_plan.block_seconds(costs, effort)
        return self._confirming(costs, effort, finalists) + shapes + layers

    def _costs(self) -> Costs:
        """By the latest trials, as the load on the machine may change."""
        newest_first = reversed(self._history.by_iter.values())
        ran = (entry.trial for entry in newest_first if entry.trial.ratio and entry.trial.twin is None)
        trials = list(islice(ran, _RECENT_TRIALS))
        if not trials:
            return Costs(build=0.0, load=0.0, check=0.0, reading=0.0)
        each = [self._costs_of(trial) for trial in trials]
        return Costs(
            build=statistics.median(costs.build for costs in each),
            load=statistics.median(costs.load for costs in each),
            check=statistics.median_high(costs.check for costs in each),
            reading=statistics.median(costs.reading for costs in each),
        )

    def _costs_of(self, trial: Trial) -> Costs:
        """A trial of an earlier release does not say how its time was spent."""
        run = (trial.default_time or trial.gpu_time or 0.0) / 1000
        check = trial.check_time
        if check is None:
            check = len(self._measurer.prepared.plan.samples) * run
        reading = trial.reading_time
        if reading is None:
            reading = run * self._settings.goal.runs(1, self._settings.streams)
        build = (trial.trial_time or 0.0) - (trial.check_time or 0.0) - (trial.timing_time or 0.0)
        return Costs(build=max(0.0, build), load=trial.load_time or 0.0, check=check, reading=reading)


def effort_options(settings: Settings, shapes: int) -> list[Effort]:
    usual = Settings(objective=settings.objective_name).effort
    return time_plan.efforts(Effort(settings.effort, shapes), usual)


def other_shapes(measurer: Measurer[Settings]) -> list[int]:
    """The samples on which the winner is timed one by one."""
    shapes = [sample.shapes for sample in measurer.prepared.plan.samples]
    mix = [sample for sample, _ in measurer.mix]
    return samples_to_time(shapes, mix)
