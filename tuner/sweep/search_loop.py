"""The ask, build, tell loop, within its budgets."""

import math
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from routes import make_search
from routes.route import Route
from routes.searches.base import Search
from routes.space import Space
from tuner.backends.families import PRECISION, describe
from tuner.data.accuracy.agreement import rule_notes
from tuner.store.explanations import why_not
from tuner.store.history import Entry
from tuner.sweep.hints import current_hints, store_hints, store_losses
from tuner.sweep.progress_lines import TrialLines
from tuner.sweep.recipes import Recipes, best_route
from tuner.sweep.rules.fallback import BUILDS_FOR_FALLBACK, LAST_RESORT_SHARE, SAFE_SHARE, lacks_fallback
from tuner.sweep.rules.minimal_route import builds_to_trim, searched_entries
from tuner.sweep.search_clock import SearchClock
from tuner.sweep.space import is_single
from tuner.sweep.state import Sweep

FAILURES_BEFORE_HEALTH_CHECK = 3
_MAX_FAILURES_BETWEEN_CHECKS = 24
_HINT_SHARE = 0.2
"""Of the time that is left. Hints only guide the search, which needs the rest."""
_MIN_HINT_SECONDS = 5.0
"""Where the builds to come are so quick, nobody waits long either way."""
_MAX_HINT_SECONDS = 60.0
_PART_FOR_OPEN_FORMATS = 0.3
"""Of what is left for hints. No recipe waits for these, and the search also learns them from its builds."""


class SearchLoop:
    """Keeps the executor supplied with routes: those that are owed, then the recipes, then what the search asks for."""

    def __init__(self, sweep: Sweep, owed: Iterable[Route]) -> None:
        self._sweep = sweep
        self._history = sweep.history
        self._builds = sweep.budget.builds
        self._scans_and_combines = sweep.history.header.searching_algorithm.startswith("mixed")
        self._executor = sweep.measurer.executor
        self._clock = SearchClock(sweep)
        self._lines = TrialLines(sweep)
        self._search: Search | None = None
        self._recipes: Recipes | None = None
        self._seconds_for_hints: float | None = None
        """What is left of their share. None until the first are wanted."""
        self._waiting = deque(owed)
        self._out: dict[int, Route] = {}
        self._patience = FAILURES_BEFORE_HEALTH_CHECK
        self._fallbacks_left = BUILDS_FOR_FALLBACK
        self._has_last_resort = False

    def run(self) -> None:
        """Until the search has no more to ask, or its builds or time are spent."""
        if self._history.default is None:
            self._store_hints()
        self._fit_effort()
        while True:
            must_check = self._has_many_failures()
            if must_check and not self._out:
                self._sweep.trials.check_health()
                self._patience = min(2 * self._patience, _MAX_FAILURES_BETWEEN_CHECKS)
                continue
            if not must_check and self._submit():
                continue
            if not self._out:
                if self._clock.release_unused():
                    continue
                return
            if self._clock.must_stop():
                self._sweep.measurer.cancel()
                return
            self._collect()

    def is_complete(self) -> bool:
        """A search that has spent a budget of its own is complete. One that has spent the user's may not be."""
        if self._waiting or self._out:
            return False
        history = self._history
        if any(route not in history.entries for route in history.recipes):
            return False
        budget = self._builds.for_search
        if history.settings.max_trials and budget and len(history.entries) >= budget:
            own = make_search(history.header.searching_algorithm, self._sweep.space).budget
            budget = None if own is None else max(budget, own - self._builds.kept_to_trim)
        return self._replayed(budget).ask() is None

    def _has_many_failures(self) -> bool:
        # Failures come back first, so they bunch where many routes are out, and a check idles every worker.
        return len(self._history.failures_in_a_row) >= self._patience + self._executor.slots() - 1

    def _has_free_slot(self) -> bool:
        # Until a route has run there is no engine to time others beside, and until the default has, no ε.
        if self._history.anchor is None or self._history.default is None:
            return not self._out
        return len(self._out) < self._executor.slots()

    def _submit(self) -> bool:
        """Whether a route was sent out."""
        sweep = self._sweep
        if not self._has_free_slot() or not self._clock.has_time_for_a_trial(is_recipe=self._search is None):
            return False
        asked = self._next_route()
        if asked is None:
            return False
        route = self._history.baseline.with_changes(asked)
        with_profile = self._builds.search_chooses and not sweep.settings.goal.of_size and sweep.budget.can_profile()
        ticket = sweep.measurer.submit(sweep.trials.job(route, with_profile))
        self._out[ticket] = route
        self._clock.start(ticket)
        doing = f"Trying {describe(route)}"
        if len(self._out) > 1:
            doing += f" and {len(self._out) - 1} more"
        sweep.progress.begin(doing)
        return True

    def _next_route(self) -> Route | None:
        if self._waiting:
            return self._waiting.popleft()
        if self._search is None:
            recipe = self._next_recipe()
            if recipe is not None or self._out:
                return recipe
            self._search = self._replayed(self._builds.for_search)
        if not self._clock.has_time_for_a_trial(is_recipe=False):
            return None
        if self._clock.builds_to_go() - len(self._out) <= self._fallbacks_left:
            safer = self._next_fallback()
            if safer is not None:
                return safer
        seconds = self._clock.seconds_left()
        if math.isfinite(seconds):
            # The clock has granted this trial, whatever the search makes of the costs.
            self._search.set_remaining(trials=max(1, self._clock.builds_to_go() - len(self._out)))
            if self._builds.search_chooses and self._clock.builds_to_go() > 1:
                self._search.set_remaining(seconds=seconds * self._executor.slots())
        route = self._search.ask()
        if route is None and self._has_spare_build():
            self._search.budget = len(self._history.entries) + 1
            route = self._search.ask()
        if route is None and not self._out:  # a search that stops by itself needs one as much
            return self._next_fallback()
        return route

    def _next_fallback(self) -> Route | None:
        """A safer route for the test on held-out samples to begin with, unless one that safe is at hand."""
        history = self._history
        if not (self._fallbacks_left and history.settings.bounds_loss and self._builds.search_chooses):
            return None
        if len(history.entries) + len(self._out) >= self._builds.total:
            return None
        results = [(history.speedup(entry) or 0.0, history.search_result(entry)[2]) for entry in history.told.values()]
        route = None
        if self._recipes and not self._has_last_resort and lacks_fallback(results, LAST_RESORT_SHARE):
            self._has_last_resort = True
            route = self._recipes.next_within(LAST_RESORT_SHARE)
        if route is None and lacks_fallback(results):
            route = self._searched_fallback()
        if route is None or route in history.entries or route in self._out.values():
            return None
        self._fallbacks_left -= 1
        return route

    def _searched_fallback(self) -> Route | None:
        """The formats that the search would choose last under a tighter ε. Its other changes would be experiments."""
        history = self._history
        asked = self._replayed(len(history.entries) + 1, SAFE_SHARE).ask()
        if asked is None:
            return None
        formats = {name: value for name, value in asked.changes.items() if name.startswith(PRECISION)}
        passing = [entry for entry in history.told.values() if history.search_result(entry)[2] <= 1]
        if formats and passing:
            best = min(passing, key=lambda entry: entry.ratio).route
            others = {name: value for name, value in best.changes.items() if not name.startswith(PRECISION)}
            route = history.baseline.with_changes(others | formats)
            if route not in history.entries:
                return route
        return history.baseline.with_changes(asked)

    def _next_recipe(self) -> Route | None:
        """Those that need hints wait until all the others have ended, as those show which hints are needed."""
        if self._recipes is None:
            self._store_hints()
            self._recipes = Recipes(self._sweep)
        built = len(self._history.entries)
        if built + len(self._out) >= (self._builds.limit or math.inf):
            return None
        if built == 1 and self._history.prior and self._builds.search_chooses and not self._out:
            return self._replayed(self._builds.for_search).ask()  # the earlier sweep's winner
        all_builds = built + self._clock.most_builds_to_go()
        route = self._recipes.next_likely(all_builds)
        if route is not None or self._out:
            return route
        self._measure_hints(self._recipes.formats_in_doubt())
        if not self._clock.has_time_for_a_trial(is_recipe=True):
            return None
        route = self._recipes.next_after_hints(all_builds)
        if route is None and (self._builds.search_chooses or self._scans_and_combines):
            self._measure_hints(self._recipes.formats_left_open(), _PART_FOR_OPEN_FORMATS)
        return route

    def _fit_effort(self) -> None:
        """Once for a search, so that its trials compare."""
        if is_single(self._sweep.settings):
            return
        if self._history.anchor is None:
            self._sweep.budget.fit_to_first_trial()
        else:
            self._sweep.budget.fit_to_search()

    def _has_spare_build(self) -> bool:
        """Whether the search has spent its share, and more builds are left than its winner's trimming could use."""
        left = self._builds.total - len(self._history.entries)
        if self._out or not 0 < left <= self._builds.kept_to_trim:
            return False
        return builds_to_trim(self._history, left, several_shapes=self._sweep.times_several_shapes) < left

    def _collect(self) -> None:
        ended = self._sweep.measurer.next_outcome()
        if ended is None:
            return
        ticket, outcome = ended
        route = self._out.pop(ticket)
        entry = self._sweep.trials.record(route, outcome)
        if entry is None:
            self._waiting.appendleft(route)
            return
        self._clock.stop(ticket)
        if self._search:
            self._tell(self._search, self._history.told[route])
        if not entry.failed:
            self._patience = FAILURES_BEFORE_HEALTH_CHECK
        if route == self._history.anchor:
            self._fit_effort()
        self._lines.say(entry, self._clock.most_builds_to_go(), self._clock.seconds_to_go())
        self._warn_early(entry)

    def _warn_early(self, entry: Entry) -> None:
        """What the first route shows is said now, before the night is spent. The summary says it again."""
        history, progress = self._history, self._sweep.progress
        is_default = entry.route == history.baseline
        if entry.trial.accuracy and (is_default or len(history.entries) == 1):
            history.check_recorded()
            for warning in rule_notes(entry.trial.accuracy, history.settings):
                progress.say(f"warning, from the first route: {warning}")
        if is_default and not history.passes(entry):
            fault = "fails" if entry.failed else "itself misses ε"
            progress.note(f"The default route {fault}, so no speed-up can be claimed: {why_not(history, entry)}")

    def _measure_hints(self, formats: list[str], part: float = 1.0) -> None:
        """They leave time for the trial that they are to guide. A search that has begun goes on with those it had."""
        history = self._history
        has_begun = len(history.entries.keys() - history.recipes.keys()) > 1 + bool(history.prior)
        has_losses = any("loss" in hint for hint in (history.hints or {}).values())
        if has_begun and has_losses:
            return
        if self._seconds_for_hints is None:
            for_the_builds = max(_MIN_HINT_SECONDS, _HINT_SHARE * self._clock.seconds_to_go())
            for_the_limit = _HINT_SHARE * self._sweep.budget.seconds_left()
            self._seconds_for_hints = min(_MAX_HINT_SECONDS, for_the_builds, for_the_limit)
        if formats:
            started = time.monotonic()
            seconds = min(part * self._seconds_for_hints, self._clock.seconds_for_hints())
            self._sweep.measurer.measure_hints(seconds, formats)
            self._seconds_for_hints -= time.monotonic() - started
        store_losses(history, self._sweep.measurer.prepared)

    def _store_hints(self) -> None:
        has_regions = any(name.startswith(PRECISION) for name in self._sweep.space.choices)
        if self._builds.search_chooses or has_regions:
            store_hints(self._history, self._sweep.measurer.prepared)

    def _replayed(self, budget: int | None, aim: float = 1.0) -> Search:
        """A new search that has been told all the results so far. It keeps within this share of ε."""
        history = self._history
        name = history.header.searching_algorithm
        hints = current_hints(history)
        for hint in hints.values():
            if "loss" in hint:
                hint["loss"] /= aim
        search = make_search(name, self._space_to_search(), budget, history.settings.seed, history.prior, hints=hints)
        for entry in searched_entries(history):
            self._tell(search, entry, aim)
        return search

    def _space_to_search(self) -> Space:
        """A search that tries values one at a time and then combines them starts from the best recipe."""
        space, history = self._sweep.space, self._history
        if not self._scans_and_combines:
            return space
        return replace(space, baseline=best_route(history))

    def _tell(self, search: Search, entry: Entry, aim: float = 1.0) -> None:
        trial = entry.trial
        route, ratio, share = self._history.search_result(entry)
        if share > self._history.size_share(trial):  # a size is exact, and needs no margin
            share /= aim
        same_as = None
        if trial.twin is not None and trial.twin in self._history.by_iter:
            same_as = self._history.by_iter[trial.twin].route
        parts = self._times_by_part(entry, ratio or 0)
        search.tell(route, ratio, share, stderr=trial.ratio_error, same_as=same_as, parts=parts, cost=trial.trial_time)

    def _times_by_part(self, entry: Entry, ratio: float) -> dict[str, float] | None:
        # A profile is of one sample, and a format that is slower there may be faster over all the shapes.
        if self._sweep.times_several_shapes or not entry.trial.parts:
            return None
        # The search links a part to the region's knob by the name without its prefix.
        return {name.removeprefix(PRECISION): share * ratio for name, share in entry.trial.parts.items()}
