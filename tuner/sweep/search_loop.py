"""The ask, build, tell loop, within its budgets."""

import math
from collections import deque
from collections.abc import Iterable

from routes import make_search
from routes.route import Route
from routes.searches.base import Search
from tuner.backends.families import PRECISION, describe
from tuner.data.accuracy.agreement import rule_notes
from tuner.store.history import Entry
from tuner.sweep.hints import current_hints, store_hints
from tuner.sweep.progress_lines import TrialLines
from tuner.sweep.rules.minimal_route import builds_to_trim, searched_entries
from tuner.sweep.search_clock import SearchClock
from tuner.sweep.state import Sweep

FAILURES_BEFORE_HEALTH_CHECK = 3
_MAX_FAILURES_BETWEEN_CHECKS = 24
_HINT_SHARE = 0.2
"""Of the time that is left. Hints only guide the search, which needs the rest."""
_MAX_HINT_SECONDS = 60.0


class SearchLoop:
    """Keeps the executor supplied with routes: first those that are owed, then those that the search asks for."""

    def __init__(self, sweep: Sweep, owed: Iterable[Route]) -> None:
        self._sweep = sweep
        self._history = sweep.history
        self._builds = sweep.budget.builds
        self._executor = sweep.measurer.executor
        self._clock = SearchClock(sweep)
        self._lines = TrialLines(sweep)
        self._search: Search | None = None
        self._waiting = deque(owed)
        self._out: dict[int, Route] = {}
        self._patience = FAILURES_BEFORE_HEALTH_CHECK

    def run(self) -> None:
        """Until the search has no more to ask, or its builds or time are spent."""
        if self._history.default is None:
            self._store_hints()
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
            if self._clock.seconds_left() <= 0:
                self._sweep.measurer.cancel()
                return
            self._collect()

    def is_complete(self) -> bool:
        """A search that has spent a budget of its own is complete. One that has spent the user's may not be."""
        if self._waiting or self._out:
            return False
        history = self._history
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
        if not self._has_free_slot() or not self._clock.has_time_for_a_trial():
            return False
        asked = self._next_route()
        if asked is None:
            return False
        route = self._history.baseline.with_changes(asked)
        with_profile = self._builds.search_chooses and not sweep.settings.goal.of_size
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
            self._measure_hints()
            self._store_hints()
            self._search = self._replayed(self._builds.for_search)
        seconds = self._clock.seconds_left()
        if self._builds.search_chooses and math.isfinite(seconds):
            self._search.set_remaining(seconds=seconds * self._executor.slots())
        route = self._search.ask()
        if route is None and self._has_spare_build():
            self._search.budget = len(self._history.entries) + 1
            route = self._search.ask()
        return route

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
        self._lines.say(entry, self._seconds_to_go())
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
            progress.note(f"The default route {fault}, so no speed-up can be claimed: {history.reason(entry)}")

    def _measure_hints(self) -> None:
        has_losses = any("loss" in hint for hint in (self._history.hints or {}).values())
        if self._builds.search_chooses and not has_losses and not self._out:
            seconds = min(_MAX_HINT_SECONDS, _HINT_SHARE * self._sweep.budget.seconds_left())
            self._sweep.measurer.measure_hints(seconds)

    def _store_hints(self) -> None:
        if self._builds.search_chooses:
            store_hints(self._history, self._sweep.measurer.prepared)

    def _replayed(self, budget: int | None) -> Search:
        """A new search that has been told all the results so far."""
        history = self._history
        name = history.header.searching_algorithm
        hints = current_hints(history)
        search = make_search(name, self._sweep.space, budget, history.settings.seed, history.prior, hints=hints)
        for entry in searched_entries(history):
            self._tell(search, entry)
        return search

    def _tell(self, search: Search, entry: Entry) -> None:
        trial = entry.trial
        route, ratio, share = self._history.search_result(entry)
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

    def _seconds_to_go(self) -> float:
        to_build = max(0, self._builds.total - len(self._history.entries))
        seconds = self._clock.seconds_for(to_build) / self._executor.slots()
        return max(0.0, min(seconds, self._clock.seconds_left()))
