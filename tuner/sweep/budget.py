"""How many builds and seconds a sweep has, and what its last steps will need of them."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial

from routes import make_search
from routes.space import Space
from tuner.data.samples.mix import thinned_mix
from tuner.measure.service import Measurer
from tuner.settings import Settings
from tuner.sweep.costs import recent_costs
from tuner.sweep.rules import time_plan
from tuner.sweep.rules.fewer_samples import ALL, fewest_samples, spread_samples
from tuner.sweep.rules.finalists import FINALISTS
from tuner.sweep.rules.other_shapes import samples_to_time
from tuner.sweep.rules.time_plan import Costs, Effort
from tuner.sweep.trials import Trials

TRIMMING_ONE_IN = 5
_MAX_TRIMMING = 12
"""A search that cannot try every route leaves one build in five for trimming, up to this many."""
_COPYING = 0.04, 6.0
"""The share of a time limit that is left for copying the engine, and the most seconds."""
_EXPORTING = 0.1, 15.0
"""The same, where writing the results takes a job."""
_MAX_SHARE_BEFORE_PROFILES = 0.2
"""Where preparing has taken more of the limit, a profile would cost a good part of a build that is badly needed."""
_MIN_TRIAL_SECONDS = 0.01
_NO_COSTS = Costs(build=0.0, load=0.0, sample=0.0, reading=0.0, samples=0)
_USUAL_FINALISTS = 2
"""A search's winner and its best recipe."""
_MAX_CONCLUDING_SHARE = 0.25
"""Of a time limit, for more than a verdict needs."""
_WORTH_FEWER_SAMPLES = 1.25
"""A judgement: four builds become five."""
_MIN_LONGER = 1.25
"""A limit that has proved too short is raised by at least this factor, whatever the estimate."""


@dataclass(frozen=True)
class Builds:
    """How a sweep's builds are shared out."""

    search_chooses: bool
    """The search picks its own routes, and its winner is trimmed. A list gets only the recipes added."""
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


def with_delivery(settings: Settings, seconds: float) -> float:
    """The time limit that leaves so many seconds before the results are written."""
    share, most = _delivery(settings)
    return min(seconds / (1 - share), seconds + most)


def _delivery_seconds(settings: Settings) -> float:
    share, most = _delivery(settings)
    return min(share * (settings.tuning_time_out or 0.0), most)


def _delivery(settings: Settings) -> tuple[float, float]:
    if settings.save_model or settings.asks_about_engine or settings.load_engine:
        return _EXPORTING
    return _COPYING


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
        self._options = effort_options(self._settings, self.usual_shapes, fewest=self._fewest_samples())
        to_build = max(0, self.planned_builds() - len(self._history.entries))
        trials = math.ceil(min(to_build, time_plan.WANTED_TRIALS) / self._measurer.executor.slots())
        costs = self._costs()

        def seconds_for(effort: Effort) -> float:
            return trials * time_plan.trial_seconds(costs, effort) + self._confirming(costs, effort, _USUAL_FINALISTS)

        self._use(time_plan.most_that_fits(self._options, seconds_for, self.seconds_left()))
        # Fewer samples widen a bound for good, so they go only where that buys a part of a build.
        whole = time_plan.trial_seconds(costs, replace(self.effort, samples=costs.samples))
        if whole >= _WORTH_FEWER_SAMPLES * self.trial_seconds():
            self._trials.samples_to_check = spread_samples(self._measurer.prepared.plan, self.effort.samples)
        else:
            self._options = effort_options(self._settings, self.usual_shapes)
            self.effort = replace(self.effort, samples=costs.samples)

    def has_clear_gain(self) -> bool:
        leader = self._trials.leader
        gain = self._history.speedup(leader) if leader else None
        return self._settings.goal.of_size or (gain or 0.0) >= time_plan.CLEAR_GAIN

    def can_hold_heat(self, rivals: int, pairs: int) -> bool:
        """And then confirm one finalist. Each rival takes at most as long as a block of so many pairs."""
        costs = self._costs()
        effort = replace(self.effort, timing=replace(self.effort.timing, pairs=pairs, seconds=0.0))
        heat = rivals * time_plan.block_seconds(costs, effort)
        return heat + self._confirming(costs, self._options[-1], finalists=1) <= self.seconds_left()

    def can_confirm(self, finalists: int) -> bool:
        """With the least effort that keeps all the blocks."""
        return self._confirming(self._costs(), self._options[-1], finalists) <= self.seconds_left()

    def fit_to_finalists(self, finalists: int, *, may_hurry: bool) -> None:
        """The effort is fixed before the first fresh reading, since stopping on a good figure would bias it."""
        if not math.isfinite(self.deadline):
            effort = self._options[0]
            if may_hurry:
                effort = time_plan.for_a_clear_gain(self._options)
            if effort != self.effort:
                self._use(effort)
            return
        if not self.can_confirm(finalists):
            self._use(time_plan.least(self._options))
            return
        seconds_for = partial(self._concluding, self._costs(), finalists=finalists)
        self._use(time_plan.most_that_fits(self._options, seconds_for, self.seconds_left()))
        if self.seconds_to_confirm(finalists) > self.seconds_left():
            self._use(self._options[-1])

    def first_round(self, effort: Effort) -> Effort:
        """For a clear gain, a pair counts once for each shape that it runs, unless the user has asked for more."""
        settings = self._settings
        if not self.has_clear_gain() or settings.iterations > Settings().iterations:
            return effort
        shapes = settings.goal.readings_in_one(effort.shapes, settings.streams)
        return replace(effort, timing=effort.timing.over_shapes(shapes))

    def can_time_other_shapes(self) -> bool:
        return self._other_shapes_seconds(self._costs(), self.effort) <= self.seconds_left()

    def can_compare_layers(self) -> bool:
        return time_plan.layers_seconds(self._costs()) <= self.seconds_left()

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
        settings = self._settings
        answering = time_plan.answering_seconds(self._costs(), self._options, is_sustained=not settings.traits.on_cpu)
        seconds = with_delivery(settings, self._preparing_seconds + answering)
        return max(seconds, _MIN_LONGER * (settings.tuning_time_out or 0.0))

    def can_profile(self) -> bool:
        """A profile sharpens the hints, which only a search of many builds repays."""
        if not math.isfinite(self.deadline):
            return True
        if self._history.anchor is None:
            return self._preparing_seconds <= _MAX_SHARE_BEFORE_PROFILES * (self._settings.tuning_time_out or 0.0)
        return self.seconds_left() >= time_plan.WANTED_TRIALS / 2 * self.trial_seconds()

    def _use(self, effort: Effort) -> None:
        samples = self._measurer.prepared.plan.samples
        shapes = {at: samples[at].input_shapes for at, _ in self._usual_mix}
        self.effort = effort
        self._measurer.fit(effort.timing, thinned_mix(self._usual_mix, shapes, effort.shapes))

    def _confirming(self, costs: Costs, effort: Effort, finalists: int) -> float:
        are_checked = all(map(self._trials.can_deliver, self._trials.finalists))
        is_sustained = not self._settings.traits.on_cpu
        return time_plan.confirming_seconds(
            costs, self.first_round(effort), finalists, is_sustained=is_sustained, are_checked=are_checked
        )

    def _other_shapes_seconds(self, costs: Costs, effort: Effort) -> float:
        return time_plan.other_shapes_seconds(costs, self.first_round(effort), len(other_shapes(self._measurer)))

    def _concluding(self, costs: Costs, effort: Effort, finalists: int) -> float:
        """Confirming, and then the winner's other shapes and its layers."""
        layers = time_plan.layers_seconds(costs)
        return self._confirming(costs, effort, finalists) + self._other_shapes_seconds(costs, effort) + layers

    def _costs(self) -> Costs:
        return recent_costs(self._history, len(self._measurer.prepared.plan.samples)) or _NO_COSTS

    def _fewest_samples(self) -> int:
        """Without an ε, a route's loss is held to the default's, which is that of all the samples."""
        default = self._history.default
        if default is None or default.trial.accuracy is None or self._settings.accuracy_threshold is None:
            return ALL
        return fewest_samples(self._history.gate, default.trial.accuracy.overall)


def effort_options(settings: Settings, shapes: int, *, fewest: int = ALL) -> list[Effort]:
    usual = Settings(objective=settings.objective_name).effort
    return time_plan.efforts(Effort(settings.effort, shapes), usual, fewest_samples=fewest)


def other_shapes(measurer: Measurer[Settings]) -> list[int]:
    """The samples on which the winner is timed one by one."""
    shapes = [sample.shapes for sample in measurer.prepared.plan.samples]
    mix = [sample for sample, _ in measurer.mix]
    return samples_to_time(shapes, mix)
