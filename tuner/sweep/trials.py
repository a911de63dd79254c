"""Running routes and recording them: the engine is on the disk before its row, and losers go only after it."""

import statistics
from collections import deque
from collections.abc import Sequence

from routes.route import Route
from tuner.backends.families import describe
from tuner.core.errors import TunerError
from tuner.core.files import sync
from tuner.data.samples.plan import DEFAULT_ROUTE
from tuner.execution.protocol import FilesLost, Job, Outcome
from tuner.measure.service import EngineFiles, Measurer
from tuner.precision.region import Region, changed_since_version_1
from tuner.settings import Settings
from tuner.store.folder import CacheFolder
from tuner.store.history import Entry, History
from tuner.store.rows import HealthCheck, Rebuild, Trial
from tuner.store.writing import append
from tuner.sweep.delivery import deliver
from tuner.sweep.shortlist import shortlist, worth_keeping
from tuner.sweep.trial_row import trial_row


class Trials:
    """Keeps the cache and its folder of engines in step."""

    def __init__(self, measurer: Measurer[Settings], history: History, folder: CacheFolder) -> None:
        self.measurer, self.history, self.folder = measurer, history, folder
        stored = (history.by_iter.get(number) for number in folder.numbers())
        self._kept = [entry for entry in stored if entry and self._is_current(entry) and folder.holds(entry.trial)]
        self.stale = _stale(history, measurer.prepared.regions)
        """The routes to measure again, best first."""
        if self.stale:
            count = f"{len(self.stale)} stored route{'s' * (len(self.stale) > 1)}"
            measurer.progress.note(
                f"Precision is placed differently than it was for {count}, so those are measured again."
            )
            self._kept = [entry for entry in self._kept if entry.route not in self.stale]
        if history.settings.max_engine_size:
            self._kept = [entry for entry in self._kept if entry.trial.engine_bytes]
        self._first_own = history.next_iter
        self.checked: set[Entry] = set()
        """The earlier invocations' engines whose outputs have passed in this one."""
        self.max_routes: int | None = None
        """How many the sweep may build in all, where its search chooses them. Only such a sweep trims its winner."""
        self._default_times: deque[float] = deque(maxlen=101)
        self.prune()

    @property
    def finalists(self) -> list[Entry]:
        """Among the routes whose engines are at hand."""
        return shortlist(self.history, self._kept)

    @property
    def usual_ms(self) -> float | None:
        """What the default has been taking lately. Times from before a resume may be another machine's."""
        return statistics.median(self._default_times) if self._default_times else None

    @property
    def time_limit(self) -> float | None:
        anchor = self.history.entries.get(self.history.anchor) if self.history.anchor is not None else None
        return self.measurer.time_limit(anchor.trial.trial_time if anchor else None)

    def has_engine(self, entry: Entry) -> bool:
        return entry in self._kept

    def engine(self, entry: Entry) -> EngineFiles:
        return self.folder.engine(entry.trial), self.folder.file_set(entry.trial)

    def at_hand(self, route: Route) -> Entry:
        """A route that has worked before, built, checked and timed again if its engine has gone."""
        entry = self.history.entries[route]
        if self.has_engine(entry):
            return entry
        self.measurer.progress.note(f"The engine of trial {entry.trial.iter} is not at hand, so it is built again.")
        return self.run(route)

    def is_sound(self, entry: Entry) -> bool:
        """Whether this invocation has built or checked the engine. Files beside a cache may be anyone's."""
        is_own = entry.trial.iter >= self._first_own and entry.trial.twin is None  # a duplicate's file has not been run
        return is_own or entry in self.checked

    def verify(self, entry: Entry) -> None:
        """Forget an engine that was found beside the cache, unless it loads here and its outputs pass."""
        if self.is_sound(entry) or not self.has_engine(entry):
            return
        if not self.measurer.settings.skip_inference:
            self.measurer.progress.begin("Checking the stored engine")
            anchor = self.history.anchor
            against = None if anchor is None or entry.route == anchor else self.engine(self.at_hand(anchor))
            result = self.measurer.block(self.engine(entry), against, 1, self.time_limit, check=True)
            if not result.error and (result.accuracy is None or self.history.gate.passes(result.accuracy.overall)):
                self.checked.add(entry)
                return
        self._kept = [kept for kept in self._kept if kept is not entry]

    def rebuild(self, entry: Entry) -> None:
        """Build a route once more, only to record how fast that build is."""
        assert self.history.anchor is not None
        against, seed = self.engine(self.at_hand(self.history.anchor)), len(self.history.rebuilds)
        job = self.measurer.trial_job(entry.route, against, self.time_limit, usual_ms=self.usual_ms, seed=seed)
        outcome = self.measurer.run(job)
        self.measurer.executor.discard(outcome)
        result = self.measurer.trial_result(outcome)
        is_sound = result.accuracy and self.history.gate.passes(result.accuracy.overall)
        ratio = result.timing.ratio if result.timing and is_sound else None
        append(self.history, Rebuild(of=entry.trial.iter, ratio=ratio))

    def job(self, route: Route, with_profile: bool = False) -> Job:
        """While no other job is out, this may first have to restore the engine that routes are timed beside."""
        history = self.history
        anchor = history.anchor
        if anchor is not None and (first := history.entries.get(anchor)) and history.passes(first):
            self.verify(first)
        against = None if anchor is None or route == anchor else self.engine(self.at_hand(anchor))
        known = "" if route in history.entries else f" {' '.join(history.by_identity)} "
        seed = self.measurer.settings.seed + history.next_iter
        return self.measurer.trial_job(route, against, self.time_limit, known, self.usual_ms, seed, with_profile)

    def run(self, route: Route) -> Entry:
        while True:
            job = self.job(route)
            self.measurer.progress.begin(f"Trying {describe(route)}")
            if entry := self.record(route, self.measurer.run(job)):
                return entry

    def record(self, route: Route, outcome: Outcome) -> Entry | None:
        """None where the engine was lost on its way here, so that the route must run again."""
        try:
            result = self.measurer.trial_result(outcome)
            if result.failure and route == self.history.anchor:
                raise self.sick(result.error)
            if result.accuracy:
                self._check_reference(route)
            trial = trial_row(self.history, route, result, outcome)
            is_stored = self._store_engine(Entry(route, trial), outcome)
        except FilesLost:
            return None
        finally:
            self.measurer.executor.discard(outcome)
        append(self.history, trial)
        entry = self.history.entries[route]
        if is_stored:
            self._kept.append(entry)
        self.prune()
        if result.timing:
            self._default_times.append(result.timing.default_ms)
        for note in trial.notes:
            self.measurer.progress.note(note)
        return entry

    def replace(self, trial: Trial) -> None:
        """Record that a route has turned out worse than its trial said."""
        append(self.history, trial)
        self.prune()

    def check_health(self) -> None:
        """After a run of failures, find out whether the routes or the machine are to blame."""
        assert self.history.anchor is not None
        self.measurer.progress.begin("Trying the default again, after a run of failures")
        outcome = self.measurer.run(self.measurer.trial_job(self.history.anchor, None, self.time_limit))
        self.measurer.executor.discard(outcome)
        result = self.measurer.trial_result(outcome)
        if result.failure:
            raise self.sick(result.error)
        append(self.history, HealthCheck(passed=True))

    def sick(self, reason: str | None) -> TunerError:
        """The error that stops a sweep on a sick machine. The latest failures are struck out first."""
        blamed = len(self.history.failures_in_a_row)
        if blamed:
            append(self.history, HealthCheck(passed=False))
        again = f", and the {blamed} route{'s' * (blamed > 1)} that just failed will run again" if blamed else ""
        return TunerError(
            f"The default worked before and now fails: {reason}. "
            f"That points to the machine, not the routes. Once it is mended, --continue{again}."
        )

    def _check_reference(self, route: Route) -> None:
        """Where the default supplies the references and has failed, a route has been compared only with itself."""
        history = self.history
        if DEFAULT_ROUTE in self.measurer.prepared.plan.reference and history.baseline not in (route, history.anchor):
            raise TunerError(
                f"{describe(route)} runs, but nothing can check its outputs: the default route fails, and ONNX Runtime "
                "cannot run the model. Start afresh with --loadRefOutputs and --overwrite, or mend the default and "
                "--continue --retryFailed."
            )

    def _store_engine(self, entry: Entry, outcome: Outcome) -> bool:
        history, settings = self.history, self.measurer.settings
        if entry.failed:
            return False
        is_reference = history.anchor is None or entry.route in (history.anchor, history.baseline)
        others = [kept for kept in self._kept if kept.route != entry.route]
        if not (is_reference or settings.save_all_engines or entry in worth_keeping(history, [*others, entry])):
            return False
        folder = self.folder.make_room(entry.trial)
        self.measurer.executor.fetch(outcome, folder)
        sync(folder)
        sync(self.folder.path)
        if settings.save_all_engines and settings.save_engine:
            name = f"{settings.save_engine.name}.iter{entry.trial.iter}"
            deliver(self.engine(entry), settings.save_engine.with_name(name))
        return True

    def _is_current(self, entry: Entry) -> bool:
        return self.history.entries.get(entry.route) is entry

    def prune(self) -> None:
        history = self.history
        self._kept = [entry for entry in self._kept if self._is_current(entry)]
        wanted = worth_keeping(history, self._kept)
        needed = (history.anchor, history.baseline)
        self._kept = [entry for entry in self._kept if entry in wanted or entry.route in needed]
        self.folder.keep_only([entry.trial.iter for entry in self._kept])


def _stale(history: History, regions: Sequence[Region]) -> list[Route]:
    """Routes that the first release measured, and that now make another graph."""
    if history.header.revision:
        return []
    old = (entry for entry in history.entries.values() if not (entry.failed or entry.trial.engine_bytes))
    changed = [entry for entry in old if changed_since_version_1(entry.route, regions)]
    return [entry.route for entry in sorted(changed, key=lambda entry: (entry.route != history.anchor, entry.ratio))]
