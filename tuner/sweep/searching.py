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
from tuner.backends.families import PRECISION, describe
from tuner.core.errors import OutOfTimeError
from tuner.core.progress import SweepState, TrialLine
from tuner.data.accuracy.agreement import rule_notes
from tuner.measure.timing.luck import MAX_REBUILDS
from tuner.store.history import Entry, History
from tuner.sweep.confirming import seconds_to_confirm
from tuner.sweep.hints import current_hints, store_hints
from tuner.sweep.trials import Trials
from tuner.sweep.trimming import builds_to_trim, can_trim_further, trim

FAILURES_BEFORE_HEALTH_CHECK = 3
_MAX_FAILURES_BETWEEN_CHECKS = 24
_TRIMMING_ONE_IN, _MAX_TRIMMING = 5, 12
_MAX_NAMED, _MAX_RECALLED = 4, 200
_RESTART_SECONDS = 2.0
"""A trial that is cut short takes its fork server with it."""


def trial_line(history: History, entry: Entry, best: Entry | None = None) -> TrialLine:
    """It says how the route differs from the `best` so far, where that is shorter than from the default."""
    name = history.settings.set_build_route or describe(entry.route)
    if best and best is not entry and entry.route.changes:
        ours, theirs = entry.route.changes, best.route.changes
        added = [f"{knob}={value}" for knob, value in ours.items() if theirs.get(knob) != value]
        dropped = [knob for knob in theirs if knob not in ours]
        if len(added) + len(dropped) < len(ours):
            parts = [f"{word} {' '.join(items)}" for word, items in (("with", added), ("without", dropped)) if items]
            name = f"the best so far {' and '.join(parts)}"
    if name == describe(entry.route) and len(entry.route.changes) > _MAX_NAMED:
        earlier = (other for other in list(history.entries.values())[-_MAX_RECALLED:] if other is not entry)
        tried = {change for other in earlier for change in other.route.changes.items()}
        changes = sorted(entry.route.changes.items(), key=lambda change: change in tried)
        new = sum(change not in tried for change in changes)
        name = f"{len(changes)} changes, {new} of them new: {' '.join(map('='.join, changes))}"
    return TrialLine(entry.trial.iter, history.status(entry), history.speedup(entry), name, history.reason(entry))


class SearchLoop:
    """Keeps the executor supplied with the routes that the search asks for, then trims its winner."""

    def __init__(self, trials: Trials, space: Space) -> None:
        self._trials, self._history, self._measurer = trials, trials.history, trials.measurer
        settings = self._measurer.settings
        self._name, self._space = self._history.header.searching_algorithm, space
        unlimited = make_search(self._name, space)
        # A search with a budget of its own chooses its routes. A list is built as it is, and nothing is added to it.
        self._chooses = unlimited.budget is not None
        self._budget = settings.max_trials or unlimited.budget
        most = space.reachable if self._chooses else unlimited.most_builds
        self._total = min(self._budget or most, most)
        trials.max_routes = self._total if self._chooses else None
        is_short = self._chooses and self._total < space.reachable
        self._kept_to_trim = min(self._total // _TRIMMING_ONE_IN, _MAX_TRIMMING) if is_short else 0
        self._timed_to_trim = self._kept_to_trim
        """The builds for which a time limit leaves room."""
        self._search: Search | None = None
        retries = [entry.route for entry in self._history.entries.values() if entry.failed and settings.retry_failed]
        self._waiting = deque([*[self._history.baseline] * (not self._history.default), *trials.stale, *retries])
        self._out: dict[int, tuple[Route, float]] = {}
        self._durations: deque[float] = deque(maxlen=50)
        self._patience = FAILURES_BEFORE_HEALTH_CHECK
        self._best = next(iter(trials.finalists), None)

    def run(self) -> bool:
        """Whether the search had nothing more to ask, as opposed to running out of budget."""
        history = self._history
        if self._waiting:
            history.search_ended = False
        if history.search_ended and history.result:
            return True
        try:
            if not history.search_ended:
                self._run()
            is_open = history.result is None or history.result.verdict == "unconfirmed"
            if self._chooses and (is_open or can_trim_further(self._trials)):
                trim(self._trials, self._say_finished)
        except OutOfTimeError:
            if not history.entries:
                raise
            return False
        return self._is_complete()

    def _store_hints(self) -> None:
        if self._chooses:
            store_hints(self._history, self._measurer.prepared)

    def _run(self) -> None:
        if not self._history.entries:
            self._store_hints()
        while True:
            # Failures come back first, so they bunch where many routes are out, and a check idles every worker.
            must_check = len(self._history.failures_in_a_row) >= self._patience + self._measurer.executor.slots() - 1
            if must_check and not self._out:
                self._trials.check_health()
                self._patience = min(2 * self._patience, _MAX_FAILURES_BETWEEN_CHECKS)
            elif must_check or not self._submit():
                if not self._out:
                    if self._release_time():
                        continue
                    return
                if self._time_left() <= 0:
                    self._measurer.cancel()
                    return
                self._collect()

    def _release_time(self) -> bool:
        """Give the search the time that its winner's trimming cannot use. False where there is none."""
        if not (self._timed_to_trim and math.isfinite(self._time_left())):
            return False
        before, self._timed_to_trim = self._timed_to_trim, builds_to_trim(self._trials, self._timed_to_trim)
        return self._timed_to_trim < before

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
        with_profile = self._chooses and not self._history.settings.goal.of_size
        self._out[self._measurer.submit(self._trials.job(route, with_profile))] = route, time.monotonic()
        others = f" and {len(self._out) - 1} more" if len(self._out) > 1 else ""
        self._measurer.progress.begin(f"Trying {describe(route)}{others}")
        return True

    def _ask(self) -> Route | None:
        if self._search is None:
            self._store_hints()
            self._search = self._replayed(self._budget and self._budget - self._kept_to_trim)
        if self._chooses and math.isfinite(seconds := self._time_left()):
            self._search.set_remaining(seconds=seconds * self._measurer.executor.slots())
        route = self._search.ask()
        if route is None and self._has_spare_build():
            self._search.budget = len(self._history.entries) + 1
            route = self._search.ask()
        return route

    def _has_spare_build(self) -> bool:
        """Whether the search has spent its share, and more builds are left than its winner's trimming could use."""
        left = self._total - len(self._history.entries)
        return not self._out and 0 < left <= self._kept_to_trim and builds_to_trim(self._trials, left) < left

    def _say_finished(self, entry: Entry) -> None:
        line = trial_line(self._history, entry, self._best)
        self._best = next(iter(self._trials.finalists), None)
        self._measurer.progress.finished(line, self._state())

    def _collect(self) -> None:
        if (ended := self._measurer.next_outcome()) is None:
            return
        route, submitted = self._out.pop(ended[0])
        entry = self._trials.record(route, ended[1])
        if entry is None:
            self._waiting.appendleft(route)
            return
        self._durations.append(time.monotonic() - submitted)
        if self._search:
            self._tell(self._search, [self._history.told[route]])
        if not entry.failed:
            self._patience = FAILURES_BEFORE_HEALTH_CHECK
        self._say_finished(entry)
        if entry.trial.accuracy and (route == self._history.baseline or len(self._history.entries) == 1):
            self._history.check_recorded()
            # Said now, before the night is spent. The summary says it again of the winner.
            for warning in rule_notes(entry.trial.accuracy, self._history.settings):
                self._measurer.progress.say(f"warning, from the first route: {warning}")
        if route == self._history.baseline and (reason := self._history.reason(entry)):
            fault = "fails" if entry.failed else "itself misses ε"
            self._measurer.progress.note(f"The default route {fault}, so no speed-up can be claimed: {reason}")

    def _replayed(self, budget: int | None) -> Search:
        history, hints = self._history, current_hints(self._history)
        search = make_search(self._name, self._space, budget, history.settings.seed, history.prior, hints=hints)
        last = history.trimmed_from if history.search_ended and history.trimming else math.inf
        self._tell(search, (entry for entry in history.told.values() if entry.trial.iter < last))
        return search

    def _tell(self, search: Search, entries: Iterable[Entry]) -> None:
        for entry in entries:
            route, ratio, share = self._history.search_result(entry)
            twin = self._history.by_iter.get(entry.trial.twin) if entry.trial.twin is not None else None
            same_as = twin.route if twin else None
            # The search links a part to the region's knob by the name without its prefix.
            parts = {name.removeprefix(PRECISION): part * (ratio or 0) for name, part in entry.trial.parts.items()}
            # They are of one sample, and a format that is slower there may be faster over all the shapes.
            parts = parts if len(self._measurer.mix) == 1 else {}
            error, cost = entry.trial.ratio_error, entry.trial.trial_time
            search.tell(route, ratio, share, stderr=error, same_as=same_as, parts=parts or None, cost=cost)

    def _time_left(self) -> float:
        """For searching. The first trial of an invocation may take it all, so that a retry gets somewhere."""
        budget = self._measurer.settings.tuning_time_out
        if budget is None or not self._durations:
            return math.inf
        if not budget:
            return -math.inf
        builds = self._timed_to_trim + 2 * MAX_REBUILDS * self._measurer.settings.traits.builds_vary
        after = builds * statistics.median(self._durations) + seconds_to_confirm(self._trials) + _RESTART_SECONDS
        reserved = min(after, budget / 2)
        return self._measurer.deadline - time.monotonic() - reserved

    def _is_complete(self) -> bool:
        """A search that has spent a budget of its own is complete. One that has spent the user's may not be."""
        if self._waiting or self._out:
            return False
        budget = self._budget and self._budget - self._kept_to_trim
        own = make_search(self._name, self._space).budget
        if self._history.settings.max_trials and budget and len(self._history.entries) >= budget:
            budget = max(budget, own - self._kept_to_trim) if own else None
        return self._replayed(budget).ask() is None

    def _state(self) -> SweepState:
        done = len(self._history.entries)
        total = max(self._total, done)
        left = (total - done) * statistics.fmean(self._durations or [0.0]) / self._measurer.executor.slots()
        line = trial_line(self._history, self._best) if self._best else None
        return SweepState(done, total, max(0.0, min(left, self._time_left())), line)
