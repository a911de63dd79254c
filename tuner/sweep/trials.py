"""Running routes and recording them: the engine is on the disk before its row, and losers go only after it."""

import statistics
from collections import deque

from routes.route import Route
from tuner.backends.families import describe
from tuner.core.errors import TunerError
from tuner.core.files import sync
from tuner.core.progress import Progress
from tuner.data.samples.plan import DEFAULT_ROUTE
from tuner.execution.protocol import FilesLost, Job, Outcome
from tuner.measure.messages import TrialResult
from tuner.measure.service import EngineFiles, Measurer
from tuner.settings import Settings
from tuner.store.folder import CacheFolder
from tuner.store.history import Entry, History
from tuner.store.rows import HealthCheck, Rebuild, Result, Trial
from tuner.store.writing import append
from tuner.sweep.delivery import Delivery
from tuner.sweep.rules.finalists import shortlist, worth_keeping
from tuner.sweep.rules.standing import standing_result
from tuner.sweep.trial_row import trial_row

_RECENT_TRIALS = 101


class Trials:
    """Keeps the cache and its folder of engines in step."""

    def __init__(
        self,
        settings: Settings,
        history: History,
        folder: CacheFolder,
        delivery: Delivery,
        measurer: Measurer[Settings],
        progress: Progress,
    ) -> None:
        self.history = history
        self._settings = settings
        self._folder = folder
        self._delivery = delivery
        self._measurer = measurer
        self._progress = progress
        self._kept = self._found_in_folder()
        self._first_own = history.next_iter
        self._checked: set[Entry] = set()
        """The earlier invocations' engines whose outputs have passed in this one."""
        self._default_times: deque[float] = deque(maxlen=_RECENT_TRIALS)
        self.samples_to_check: tuple[int, ...] = ()
        """For a new route, where there is no time for them all."""
        self.prune()

    @property
    def finalists(self) -> list[Entry]:
        """Among the routes whose engines are at hand."""
        return shortlist(self.history, self._kept)

    @property
    def leader(self) -> Entry | None:
        return next(iter(self.finalists), None)

    @property
    def standing_result(self) -> Result | None:
        return standing_result(self.history)

    @property
    def standing_winner(self) -> Entry | None:
        result = self.standing_result
        if result is None or result.winner is None:
            return None
        return self.history.by_iter[result.winner]

    @property
    def usual_ms(self) -> float | None:
        """What the default has been taking lately. Times from before a resume may be another machine's."""
        if not self._default_times:
            return None
        return statistics.median(self._default_times)

    @property
    def time_limit(self) -> float | None:
        """For one job."""
        anchor = self._anchor()
        if anchor is None or anchor.trial.trial_time is None:
            return self._measurer.time_limit(None)
        # The timing effort may have grown since.
        pair_seconds = 2 * self._measurer.reading_ms(anchor.trial.gpu_time or 0.0) / 1000
        return self._measurer.time_limit(anchor.trial.trial_time + self._measurer.effort.pairs * pair_seconds)

    def has_engine(self, entry: Entry) -> bool:
        return entry in self._kept

    def can_deliver(self, entry: Entry) -> bool:
        return self.has_engine(entry) and self._is_sound(entry)

    def lacks_samples(self, entry: Entry) -> bool:
        """Whether its trial was checked on only some of the samples. The default's never is."""
        default = self.history.default
        if entry.trial.accuracy is None or default is None or default.trial.accuracy is None:
            return False
        return 0 < entry.trial.accuracy.overall.samples < default.trial.accuracy.overall.samples

    def engine(self, entry: Entry) -> EngineFiles:
        return self._folder.engine(entry.trial), self._folder.file_set(entry.trial)

    def at_hand(self, route: Route) -> Entry:
        """A route that has worked before, built, checked and timed again if its engine has gone."""
        entry = self.history.entries[route]
        if self.has_engine(entry):
            return entry
        self._progress.note(f"The engine of trial {entry.trial.iter} is not at hand, so it is built again.")
        return self.run(route)

    def mark_checked(self, entry: Entry) -> None:
        self._checked.add(entry)

    def verify(self, entry: Entry) -> None:
        """Forget an engine that was found beside the cache, unless it loads here and its outputs pass."""
        if self._is_sound(entry) or not self.has_engine(entry):
            return
        if self._settings.skip_inference:
            self._kept.remove(entry)
            return
        self._progress.begin("Checking the stored engine")
        against = self._engine_to_time_beside(entry.route)
        result = self._measurer.block(self.engine(entry), against, 1, self.time_limit, check=True)
        if result.was_stopped and entry is self.standing_winner:
            return  # that says nothing of the file, and another build may not be as fast
        is_accurate = result.accuracy is None or self.history.passes_again(entry, result.accuracy)
        if is_accurate and not result.error:
            self.mark_checked(entry)
        elif self.has_engine(entry):
            self._kept.remove(entry)

    def verify_standing_winner(self) -> None:
        winner = self.standing_winner
        if winner:
            self.verify(winner)

    def job(self, route: Route, with_profile: bool = False) -> Job:
        """While no other job is out, this may first have to restore the engine that routes are timed beside."""
        history = self.history
        anchor = self._anchor()
        if anchor and history.passes(anchor):
            self.verify(anchor)
        against = self._engine_to_time_beside(route)
        known, stops_at = "", None
        only: tuple[int, ...] = ()
        to_beat = None
        if route not in history.entries:  # a route that is built again must be checked and timed in full
            known = f" {' '.join(history.by_identity)} "
            if against and history.default:  # the default sets ε
                stops_at, only = history.gate, self.samples_to_check
                to_beat = self._ratio_to_beat()
        if against and len(self._measurer.mix) > 1:  # only the default's profile is of use over several shapes
            with_profile = False
        seed = self._settings.seed + history.next_iter
        limit, usual_ms = self.time_limit, self.usual_ms
        return self._measurer.trial_job(
            route, against, limit, known, usual_ms, seed, with_profile, stops_at, only, to_beat
        )

    def run(self, route: Route) -> Entry:
        while True:
            job = self.job(route)
            self._progress.begin(f"Trying {describe(route)}")
            entry = self.record(route, self._measurer.run(job))
            if entry:
                return entry

    def record(self, route: Route, outcome: Outcome) -> Entry | None:
        """None where the engine was lost on its way here, so that the route must run again."""
        try:
            result = self._measurer.trial_result(outcome)
            if result.failure and route == self.history.anchor:
                raise self.sick(result.error)
            if result.accuracy:
                self._check_reference(route)
            trial = trial_row(self.history, route, result, outcome)
            is_stored = self._store_engine(Entry(route, trial), outcome)
        except FilesLost:
            return None
        finally:
            self._measurer.executor.discard(outcome)
        append(self.history, trial)
        entry = self.history.entries[route]
        if is_stored:
            self._kept.append(entry)
        self.prune()
        if result.timing:
            self._default_times.append(result.timing.default_ms)
        for note in trial.notes:
            self._progress.note(note)
        return entry

    def replace(self, trial: Trial) -> None:
        """Record that a route has turned out worse than its trial said."""
        append(self.history, trial)
        self.prune()

    def rebuild(self, entry: Entry) -> None:
        """Build a route once more, only to record how fast that build is."""
        history = self.history
        assert history.anchor is not None
        against = self.engine(self.at_hand(history.anchor))
        seed = len(history.rebuilds)
        job = self._measurer.trial_job(entry.route, against, self.time_limit, usual_ms=self.usual_ms, seed=seed)
        result = self._run_unrecorded(job)
        ratio = None
        if result.timing and result.accuracy and history.passes_again(entry, result.accuracy):
            ratio = result.timing.ratio
        append(history, Rebuild(of=entry.trial.iter, ratio=ratio))

    def check_health(self) -> None:
        """After a run of failures, find out whether the routes or the machine are to blame."""
        assert self.history.anchor is not None
        self._progress.begin("Trying the default again, after a run of failures")
        result = self._run_unrecorded(self._measurer.trial_job(self.history.anchor, None, self.time_limit))
        if result.failure:
            raise self.sick(result.error)
        append(self.history, HealthCheck(passed=True))

    def sick(self, reason: str | None) -> TunerError:
        """The error that stops a sweep on a sick machine. The latest failures are struck out first."""
        blamed = len(self.history.failures_in_a_row)
        again = ""
        if blamed:
            append(self.history, HealthCheck(passed=False))
            again = f", and the {blamed} route{'s' * (blamed > 1)} that just failed will run again"
        return TunerError(
            f"The default worked before and now fails: {reason}. "
            f"That points to the machine, not the routes. Once it is mended, --continue{again}."
        )

    def prune(self) -> None:
        """Delete the engines that can no longer be of use."""
        current = [entry for entry in self._kept if self._is_current(entry)]
        wanted = worth_keeping(self.history, current)
        needed = self._needed_routes()
        self._kept = [entry for entry in current if entry in wanted or entry.route in needed]
        numbers = [entry.trial.iter for entry in self._kept]
        if self.history.earlier_winner is not None:
            numbers.append(self.history.earlier_winner)
        self._folder.keep_only(numbers)

    def _found_in_folder(self) -> list[Entry]:
        found = []
        for number in self._folder.numbers():
            entry = self.history.by_iter.get(number)
            if not entry or not self._is_current(entry) or not self._folder.holds(entry.trial):
                continue
            if not self._settings.traits.is_outdated(self._folder.engine(entry.trial)):
                found.append(entry)
        return found

    def _is_current(self, entry: Entry) -> bool:
        return self.history.entries.get(entry.route) is entry

    def _is_sound(self, entry: Entry) -> bool:
        """Whether this invocation has built or checked the engine. Files beside a cache may be anyone's."""
        is_own = entry.trial.iter >= self._first_own and entry.trial.twin is None  # a duplicate's file has not been run
        return (is_own and not self.lacks_samples(entry)) or entry in self._checked

    def _anchor(self) -> Entry | None:
        if self.history.anchor is None:
            return None
        return self.history.entries.get(self.history.anchor)

    def _engine_to_time_beside(self, route: Route) -> EngineFiles | None:
        anchor = self.history.anchor
        if anchor is None or route == anchor:
            return None
        return self.engine(self.at_hand(anchor))

    def _ratio_to_beat(self) -> float | None:
        """None for a search that compares each value with a fixed route, and needs small differences however slow."""
        if self.history.header.searching_algorithm != "adaptive" or self._settings.goal.of_size:
            return None
        leader = self.leader
        return leader.ratio if leader else 1.0

    def _needed_routes(self) -> list[Route | None]:
        """Those whose engines are kept however they rank."""
        routes = [self.history.anchor, self.history.baseline]
        winner = self.standing_winner
        if winner:
            routes.append(winner.route)
        return routes

    def _run_unrecorded(self, job: Job) -> TrialResult:
        outcome = self._measurer.run(job)
        self._measurer.executor.discard(outcome)
        return self._measurer.trial_result(outcome)

    def _check_reference(self, route: Route) -> None:
        """Where the default supplies the references and has failed, a route has been compared only with itself."""
        history = self.history
        if DEFAULT_ROUTE in self._measurer.prepared.plan.reference and history.baseline not in (route, history.anchor):
            raise TunerError(
                f"{describe(route)} runs, but nothing can check its outputs: the default route fails, and ONNX Runtime "
                "cannot run the model. Start afresh with --loadRefOutputs and --overwrite, or mend the default and "
                "--continue --retryFailed."
            )

    def _is_worth_storing(self, entry: Entry) -> bool:
        if entry.failed:
            return False
        if self._settings.save_all_engines or self.history.anchor is None or entry.route in self._needed_routes():
            return True
        others = [kept for kept in self._kept if kept.route != entry.route]
        return entry in worth_keeping(self.history, [*others, entry])

    def _store_engine(self, entry: Entry, outcome: Outcome) -> bool:
        if not self._is_worth_storing(entry):
            return False
        folder = self._folder.make_room(entry.trial)
        self._measurer.executor.fetch(outcome, folder)
        for name in outcome.files:
            sync(folder / name)
        sync(folder)
        sync(self._folder.path)
        if self._settings.save_all_engines:
            self._delivery.save_numbered(entry.trial.iter, self.engine(entry))
        return True
