"""The ask, build, tell loop, within its budgets."""

import math
import statistics
import time
from collections import deque
from collections.abc import Iterable

from routes import make_search
from routes.route import Route
from routes.searches.base import Search
from routes.space import Space
from tuner.backends.families import describe
from tuner.core.errors import OutOfTimeError
from tuner.core.progress import SweepState, TrialLine
from tuner.data.accuracy.yardstick import yardstick_notes
from tuner.store.history import Entry, History
from tuner.sweep.confirming import seconds_to_confirm
from tuner.sweep.trials import Trials

FAILURES_BEFORE_HEALTH_CHECK = 3
_MAX_FAILURES_BETWEEN_CHECKS = 24
_RESTART_SECONDS = 2.0
"""A trial that is cut short takes its fork server with it."""


def trial_line(history: History, entry: Entry) -> TrialLine:
    speedup = history.speedup(entry)
    name = history.settings.set_build_route or describe(entry.route)
    return TrialLine(entry.trial.iter, history.status(entry), speedup, name, history.reason(entry))


class SearchLoop:
    """Keeps the executor supplied with the routes that the search asks for."""

    def __init__(self, trials: Trials, space: Space) -> None:
        self._trials, self._history, self._measurer = trials, trials.history, trials.measurer
        settings = self._measurer.settings
        self._name, self._space = self._history.header.searching_algorithm, space
        self._plans_by_budget = make_search(self._name, space).budget is not None
        self._search = self._replayed(settings.max_trials)
        self._total = min(self._search.most_builds, self._search.budget or self._search.most_builds)
        retries = [entry.route for entry in self._history.entries.values() if entry.failed and settings.retry_failed]
        self._waiting = deque(retries if self._history.default else [self._history.baseline, *retries])
        self._out: dict[int, tuple[Route, float]] = {}
        self._durations: deque[float] = deque(maxlen=50)
        self._patience = FAILURES_BEFORE_HEALTH_CHECK

    def run(self) -> bool:
        """Whether the search had nothing more to ask, as opposed to running out of budget."""
        try:
            return self._run()
        except OutOfTimeError:
            if not self._history.entries:
                raise
            return False

    def _run(self) -> bool:
        while True:
            # Failures come back first, so they bunch where many routes are out, and a check idles every worker.
            must_check = len(self._history.failures_in_a_row) >= self._patience + self._measurer.executor.slots() - 1
            if must_check and not self._out:
                self._trials.check_health()
                self._patience = min(2 * self._patience, _MAX_FAILURES_BETWEEN_CHECKS)
            elif must_check or not self._submit():
                if not self._out:
                    return self._is_complete()
                if self._time_left() <= 0:
                    self._measurer.cancel()
                    return False
                self._collect()

    def _submit(self) -> bool:
        # Until a route has run there is no engine to time others beside, and until the default has, no ε.
        is_ready = self._history.anchor is not None and self._history.default is not None
        if len(self._out) >= (self._measurer.executor.slots() if is_ready else 1):
            return False
        if self._durations and self._time_left() < statistics.median(self._durations):
            return False
        asked = self._waiting.popleft() if self._waiting else self._ask()
        if asked is None:
            return False
        route = self._history.baseline.with_changes(asked)
        self._out[self._measurer.submit(self._trials.job(route))] = route, time.monotonic()
        others = f" and {len(self._out) - 1} more" if len(self._out) > 1 else ""
        self._measurer.progress.begin(f"Trying {describe(route)}{others}")
        return True

    def _ask(self) -> Route | None:
        """A search that plans by its budget must know how many builds the time allows."""
        if self._plans_by_budget and not self._out and math.isfinite(seconds := self._time_left()):
            budget = len(self._history.told) + max(1, int(seconds / statistics.median(self._durations)))
            # A search that is made afresh would not know of routes that other workers are building.
            is_short = budget < self._total and self._measurer.executor.slots() == 1
            if is_short and (route := self._replayed(budget).ask()) is not None:
                return route
        return self._search.ask()

    def _collect(self) -> None:
        if (ended := self._measurer.next_outcome()) is None:
            return
        route, submitted = self._out.pop(ended[0])
        entry = self._trials.record(route, ended[1])
        if entry is None:
            self._waiting.appendleft(route)
            return
        self._durations.append(time.monotonic() - submitted)
        self._tell(self._search, [self._history.told[route]])
        if not entry.failed:
            self._patience = FAILURES_BEFORE_HEALTH_CHECK
        self._measurer.progress.finished(trial_line(self._history, entry), self._state())
        if entry.trial.accuracy and (route == self._history.baseline or len(self._history.entries) == 1):
            self._history.check_recorded()
            # Said now, before the night is spent. The summary says it again of the winner.
            for warning in yardstick_notes(entry.trial.accuracy, self._history.settings):
                self._measurer.progress.say(f"warning, from the first route: {warning}")
        if route == self._history.baseline and (reason := self._history.reason(entry)):
            fault = "fails" if entry.failed else "itself misses ε"
            self._measurer.progress.note(f"The default route {fault}, so no speed-up can be claimed: {reason}")

    def _replayed(self, budget: int | None) -> Search:
        search = make_search(self._name, self._space, budget, self._measurer.settings.seed, self._history.prior)
        self._tell(search, self._history.told.values())
        return search

    def _tell(self, search: Search, entries: Iterable[Entry]) -> None:
        for entry in entries:
            route, ratio, share = self._history.search_result(entry)
            twin = self._history.by_iter.get(entry.trial.twin) if entry.trial.twin is not None else None
            same_as = twin.route if twin else None
            search.tell(route, ratio, share, stderr=entry.trial.ratio_error, same_as=same_as)

    def _time_left(self) -> float:
        """For searching. The first trial of an invocation may take it all, so that a retry gets somewhere."""
        budget = self._measurer.settings.tuning_time_out
        if budget is None or not self._durations:
            return math.inf
        if not budget:
            return -math.inf
        reserved = min(seconds_to_confirm(self._trials) + _RESTART_SECONDS, budget / 2)
        return self._measurer.deadline - time.monotonic() - reserved

    def _is_complete(self) -> bool:
        is_spent = self._search.budget is not None and len(self._history.entries) >= self._search.budget
        return not self._waiting and (self._replayed(None) if is_spent else self._search).ask() is None

    def _state(self) -> SweepState:
        done = len(self._history.entries)
        total = max(self._total, done)
        left = (total - done) * statistics.fmean(self._durations) / self._measurer.executor.slots()
        best = next(iter(self._trials.finalists), None)
        line = trial_line(self._history, best) if best else None
        return SweepState(done, total, max(0.0, min(left, self._time_left())), line)
