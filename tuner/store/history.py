"""What a cache says once its rows have been replayed. A running sweep and a report see the same thing."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from routes.route import Route
from tuner.core.errors import TunerError
from tuner.core.plain import Plain
from tuner.data.accuracy.bound import forecast_share, holds
from tuner.data.accuracy.gate import Gate, make_gate
from tuner.data.accuracy.result import Accuracy, Bound, Checked
from tuner.measure.messages import EngineRun
from tuner.settings import Settings
from tuner.settings.forms import field_of, read_settings
from tuner.settings.paths import follow_move
from tuner.settings.table import FLAGS
from tuner.store.held_out_test import HeldOutTest
from tuner.store.migrations.revisions import rules_of, upgrade_settings
from tuner.store.rows import (
    FAILURES,
    Adjusted,
    Delivered,
    Header,
    HealthCheck,
    Hints,
    Prior,
    Rebuild,
    Recipe,
    Renewal,
    Result,
    Row,
    Status,
    Trial,
    Trimming,
)

_JUDGING_SETTINGS = ("accuracy_algorithm", "accuracy_threshold", "accuracy_over", "max_engine_size")
SearchResult = tuple[Route, float | None, float]


@dataclass(frozen=True, slots=True, eq=False)
class Entry:
    """A route with one of its trials."""

    route: Route
    trial: Trial
    """Without its route string, which would be most of a long sweep's memory."""
    is_carried: bool = False
    """It was measured under other rules, and only its time is used."""

    @property
    def failed(self) -> bool:
        return self.trial.status in FAILURES

    @property
    def was_stopped(self) -> bool:
        """Its check ended early, once it could not pass."""
        return self.trial.accuracy is not None and self.trial.accuracy.least is not None

    @property
    def ratio(self) -> float:
        return self.trial.ratio or math.inf


class History:
    """The state of a sweep."""

    def __init__(self, path: Path, header: Header) -> None:
        self.path = path
        self.by_iter: dict[int, Entry] = {}
        self.next_iter = 0
        self.prior: list[SearchResult] = []
        self.delivered: list[Delivered] = []
        self.earlier_results: list[Result] = []
        """The verdicts under other rules, oldest first."""
        self.earlier_winner: int | None = None
        """The trial that won under other rules. Its files stand until it has been weighed under these."""
        self.is_foreign = False
        """trtexec wrote the file, so it is never appended to."""
        self.is_from_torch = False
        """Torch-TensorRT wrote it, in trtexec's format."""
        self.engine_run: EngineRun | None = None
        """What this invocation was asked to show of the winner. It is not stored."""
        self.is_temporary = False
        """The file has gone, with its engines."""
        self.intact_bytes = 0
        self._begin(header)

    def _begin(self, header: Header) -> None:
        """Set all that holds only under one header."""
        self.header = header
        self.rules = rules_of(header)
        self.settings = self._first_settings = self._settings(header.settings, header.folder)
        self.baseline = Route.parse(header.default_build_route)
        self.entries: dict[Route, Entry] = {}
        """Each route's latest trial, in the order of their first."""
        self.told: dict[Route, Entry] = {}
        """What the search goes by. Building a route again for its engine does not change it."""
        self.by_identity: dict[str, Entry] = {}
        self.anchor: Route | None = None
        """The route that every ratio is to: the first that ran."""
        self.failures_in_a_row: list[Entry] = []
        self.hints: dict[str, dict[str, float]] | None = None
        self.recipes: dict[Route, Recipe] = {}
        """In the order in which they were chosen. Some may not have been built yet."""
        self.trimming: Trimming | None = None
        """None again once the search may go on."""
        self.trimmed_from = 0
        """The first trial of that trimming."""
        self.search_ended = False
        self.rebuilds: dict[int, list[float | None]] = {}
        """The ratios of further builds, by the trial that they repeat."""
        self.result: Result | None = None
        """None once anything has happened that could change it."""
        self.results: list[Result] = []
        """Every verdict so far, oldest first."""
        self.notes = dict.fromkeys(header.notes)
        self._to_measure_again: list[Route] = []
        self._owed_for_winner: Route | None = None
        """The route that stands for `earlier_winner`, where that must be measured again before any verdict counts."""
        self._default_accuracy: Accuracy | None = None
        self._gate: Gate | None = None
        self._passing: dict[Entry, bool] = {}
        self._test: HeldOutTest | None = None

    def apply(self, row: Row) -> None:
        """Raises ValueError for a row that contradicts those before it."""
        match row:
            case Trial():
                self.add(self.baseline.derive(row.build_route), row)
            case Adjusted():
                self.adjust(self._settings(row.settings, row.folder))
            case Renewal():
                self._renew(row)
            case Delivered():
                self.delivered.append(row)
            case Prior():
                baseline = Route.parse(row.baseline)
                self.prior = [(baseline.derive(changes), time, loss) for changes, time, loss in row.results]
            case HealthCheck():
                self._apply_health_check(row)
            case Hints():
                self.hints = row.hints
            case Recipe():
                self.recipes.setdefault(self.baseline.with_changes(row.changes), row)
            case Trimming():
                self._apply_trimming(row)
            case Rebuild():
                self.rebuilds.setdefault(row.of, []).append(row.ratio)
            case Result():
                self._apply_result(row)

    def _apply_health_check(self, row: HealthCheck) -> None:
        if not row.passed:
            for entry in self.failures_in_a_row:
                self.entries.pop(entry.route, None)
                self.told.pop(entry.route, None)
        self.failures_in_a_row = []
        self.result = None

    def _apply_trimming(self, row: Trimming) -> None:
        self._require_trials([row.of, row.minimal])
        if row.minimal is None:
            self.trimmed_from = self.next_iter
        self.trimming = row
        self.search_ended = True
        self.result = None

    def _apply_result(self, row: Result) -> None:
        self._require_trials([row.winner, *(finalist.iter for finalist in row.finalists)])
        if row.winner is None:
            is_consistent = row.verdict == "failed"
        else:
            is_consistent = row.verdict != "failed" and not self.by_iter[row.winner].failed
        if not is_consistent:
            raise ValueError("its verdict and its winner disagree")
        if (row.verdict in ("faster", "smaller")) != bool(row.confirmed):
            raise ValueError("its verdict and its timings disagree")
        self.result = row
        self.results.append(row)
        self._forget_test()
        self.search_ended = row.complete
        if row.verdict != "unconfirmed" and self._owed_for_winner not in self.waiting:
            self.earlier_winner = None

    def _require_trials(self, numbers: Iterable[int | None]) -> None:
        for number in numbers:
            if number is not None and number not in self.by_iter:
                raise ValueError("it names a trial that is not there")

    def _renew(self, row: Renewal) -> None:
        self._require_trials(row.carried)
        for result in self.results:
            if result.verdict not in ("unconfirmed", "failed"):
                self.earlier_winner = result.winner
        self.earlier_results += self.results
        self._begin(row.header)
        for number in row.carried:
            self._carry(self.by_iter[number])
        self._to_measure_again = [self.baseline.derive(changes) for changes in row.waiting]
        if row.waiting and self.earlier_winner not in row.carried:
            self._owed_for_winner = self._to_measure_again[0]

    def _carry(self, earlier: Entry) -> None:
        """Keep a trial's time, without its losses and its engine."""
        trial = structs.replace(earlier.trial, accuracy=None, accuracy_loss=None, engine=None, notes=())
        if trial.status == "inaccurate":  # it passed under a later ε
            trial = structs.replace(trial, status="ok", error_message="")
        route = self.baseline.with_changes(earlier.route.changes)
        entry = Entry(route, trial, is_carried=True)
        self.told[route] = self.by_iter[trial.iter] = entry
        self.anchor = self.baseline
        # The default sets ε and is timed beside every route, so it counts as untried until it has run again.
        if route != self.baseline:
            self.entries[route] = entry

    def add(self, route: Route, trial: Trial) -> Entry:
        entry = Entry(route, structs.replace(trial, build_route=""))
        earlier = self.entries.get(route)
        self._index_identity(entry, earlier)
        self.entries[route] = self.by_iter[trial.iter] = entry
        self._forget_test()
        if earlier is None and not self.search_ended:
            self.trimming = None
        told = self.told.get(route)
        if told is None or told.failed or told.is_carried or told.was_stopped:
            self.told[route] = entry
        if trial.ratio and self.anchor is None:
            # A first ratio other than 1 is to a default whose own line has been deleted.
            is_lost = trial.ratio != 1 and not trial.imported and self.default is None
            self.anchor = self.baseline if is_lost else route
        if trial.accuracy and self._default_accuracy is None and route == self.baseline:
            self._default_accuracy = trial.accuracy.overall
            self._forget_judgements()
        if not entry.failed:
            self.failures_in_a_row = []
        elif self.anchor is not None and not trial.imported:
            self.failures_in_a_row.append(entry)
        self.notes.update(dict.fromkeys(trial.notes))
        self.next_iter = max(self.next_iter, trial.iter + 1)
        self.result = None
        return entry

    def _index_identity(self, entry: Entry, earlier: Entry | None) -> None:
        """`earlier` is the trial whose place the entry takes."""
        if earlier and earlier.trial.identity and self.by_identity.get(earlier.trial.identity) is earlier:
            del self.by_identity[earlier.trial.identity]
        if entry.trial.ratio and entry.trial.identity:
            self.by_identity.setdefault(entry.trial.identity, entry)

    def adjust(self, settings: Settings) -> None:
        """Go on under other settings. Another ε, algorithm or size limit judges every route again."""
        old, self.settings = self.settings, settings
        self._passing = {}
        self._test = None
        if any(getattr(old, name) != getattr(settings, name) for name in _JUDGING_SETTINGS):
            self._forget_judgements()
            self.result = self.trimming = None
            self.search_ended = False
        if old.max_trials != settings.max_trials:
            self.search_ended = False

    def _forget_judgements(self) -> None:
        self._gate = None
        self._passing = {}
        self._test = None

    def _forget_test(self) -> None:
        """A new route takes a place in the order of the test, so it can change which others pass."""
        if self._test:
            self._test.fastest = None

    @property
    def waiting(self) -> list[Route]:
        """The routes that were measured only under other rules, best first."""
        return [route for route in self._to_measure_again if route not in self.entries]

    @property
    def gate(self) -> Gate:
        if self._gate is None:
            self._gate = make_gate(self.settings, self._default_accuracy, self.header.reduced_precision)
        return self._gate

    def gate_under(self, epsilon: float) -> Gate:
        """The rule if the sweep were given this ε. An output's own stays."""
        algorithm = None if self.settings.accuracy_function else self.gate.algorithm
        settings = replace(self.settings, accuracy_algorithm=algorithm, accuracy_threshold=epsilon)
        return make_gate(settings, self._default_accuracy, self.header.reduced_precision)

    def gate_once_added(self, route: Route, accuracy: Accuracy) -> Gate:
        """The default's own loss can set ε, also for its own trial."""
        if self._default_accuracy is None and route == self.baseline:
            return make_gate(self.settings, accuracy, self.header.reduced_precision)
        return self.gate

    @property
    def default(self) -> Entry | None:
        return self.entries.get(self.baseline)

    @property
    def passing_default(self) -> Entry | None:
        default = self.default
        if default and self.passes(default):
            return default
        return None

    @property
    def minimal(self) -> Entry | None:
        """The search's winner, less the changes whose absence did not show."""
        if self.trimming is None or self.trimming.minimal is None:
            return None
        return self.entries.get(self.by_iter[self.trimming.minimal].route)

    @property
    def has_tried_nothing(self) -> bool:
        """Whether no route but the default has been built."""
        return all(route == self.baseline for route in self.entries)

    def check_recorded(self) -> None:
        """Refuse a rule that needs a loss which the trials lack, as all of them would seem to miss ε."""
        for entry in self.entries.values():
            checked = entry.trial.accuracy
            if checked and checked.overall.fault is None:
                problem = self.gate.unrecorded(checked.overall)
                if problem:
                    raise TunerError(problem)
                return  # every trial records the same losses

    def size_share(self, trial: Trial) -> float:
        """Of --maxEngineSize."""
        limit = self.settings.max_engine_size
        if not limit or not trial.engine_bytes:
            return 0.0
        return trial.engine_bytes / limit

    def passes(self, entry: Entry) -> bool:
        """Whether it may win. The held-out samples have a say in that, so steer a search by `search_result`."""
        return self.passes_on_samples(entry) and self._is_shown_to_hold(entry)

    def passes_on_samples(self, entry: Entry) -> bool:
        """Remembered while the rule stands, since a long report asks several times of each route."""
        if entry not in self._passing:
            self._passing[entry] = self._passes(entry)
        return self._passing[entry]

    def passes_again(self, entry: Entry, checked: Checked) -> bool:
        """By a later check on all the samples. Its trial may have had fewer, or have run on another machine."""
        if self._needs_bound(entry):
            return holds(self.gate, checked)
        return self.gate.passes(checked.overall)

    def loses_accuracy(self, entry: Entry) -> bool:
        return self._held_out_test.needs_bound(entry.route, entry.trial)

    def bound(self, entry: Entry) -> Bound | None:
        """None for a route that needs none."""
        if self._needs_bound(entry) and entry.trial.accuracy:
            return entry.trial.accuracy.bound
        return None

    @property
    def _held_out_test(self) -> HeldOutTest:
        if self._test is None:
            # A named route or a loaded engine stands where the default would, and must not excuse its own loss.
            is_named = self.settings.set_build_route is not None or self.settings.load_engine is not None
            default = None if is_named else self._default_accuracy
            self._test = HeldOutTest(self.gate, default, self.header.reduced_precision)
        return self._test

    def _needs_bound(self, entry: Entry) -> bool:
        return self.settings.bounds_loss and self.loses_accuracy(entry)

    def _is_shown_to_hold(self, entry: Entry) -> bool:
        if not self._needs_bound(entry):
            return True
        test = self._held_out_test
        if not test.holds(entry.route, entry.trial):
            return False
        if self.entries.get(entry.route) is not entry:  # it is about to be added, or has been built again
            return entry.ratio >= self._fastest_shown({**self.entries, entry.route: entry})
        if test.fastest is None:
            test.fastest = self._fastest_shown(self.entries)
        return entry.ratio >= test.fastest

    def _fastest_shown(self, entries: dict[Route, Entry]) -> float:
        fitting = [(entry.route, entry.trial) for entry in entries.values() if self.size_share(entry.trial) <= 1]
        winners = [self.by_iter[result.winner] for result in self.results if result.winner is not None]
        winners += [entries[winner.route] for winner in winners if winner.route in entries]
        return self._held_out_test.fastest_shown(fitting, [(winner.route, winner.trial) for winner in winners])

    def _passes(self, entry: Entry) -> bool:
        if entry.failed or self.size_share(entry.trial) > 1:
            return False
        if entry.trial.accuracy:
            return self.gate.passes(entry.trial.accuracy.overall)
        return self._unchecked_share(entry.trial) <= 1

    def status(self, entry: Entry) -> Status:
        """Under today's ε, which may not be the one that the row was written under."""
        if entry.failed or entry.trial.status == "duplicate":
            return entry.trial.status
        if self.passes(entry):
            return "ok"
        if self.size_share(entry.trial) > 1:
            return "too-large"
        return "inaccurate"

    def loss(self, entry: Entry) -> dict[str, float] | None:
        if entry.trial.accuracy:
            return self.gate.loss(entry.trial.accuracy.overall)
        return entry.trial.accuracy_loss

    def speedup(self, entry: Entry) -> float | None:
        """As the search measured it, which flatters whichever routes are picked for it."""
        default = self.default
        if entry.trial.ratio is None or default is None or default.trial.ratio is None:
            return None
        return default.trial.ratio / entry.trial.ratio

    def search_result(self, entry: Entry) -> SearchResult:
        """A route, its time, and its loss as a share of ε on the samples that are not held out.

        Where the route needs a bound, the share is what those samples suggest that the bound takes.
        """
        checked = entry.trial.accuracy
        if entry.failed:
            return entry.route, None, 0.0
        if checked is None:
            share = self._unchecked_share(entry.trial)
        elif self._needs_bound(entry):
            share = forecast_share(self.gate, checked)
        else:
            share = self.gate.share(checked.for_search)
        if self.size_share(entry.trial) > 1:
            share = max(share, self.size_share(entry.trial))
        return entry.route, entry.trial.ratio, share

    def _unchecked_share(self, trial: Trial) -> float:
        """trtexec records one algorithm's losses, so its own judgement stands unless only ε has changed."""
        then, now = self._first_settings, self.settings
        epsilon = now.accuracy_threshold
        same_algorithm = (then.accuracy_algorithm or "l0") == (now.accuracy_algorithm or "l0")
        if trial.accuracy_loss and same_algorithm and epsilon is not None and epsilon != then.accuracy_threshold:
            passes = all(loss <= epsilon for loss in trial.accuracy_loss.values())
        else:
            passes = trial.status != "inaccurate"
        return 0.0 if passes else math.inf

    def _settings(self, stored: Plain, folder: str) -> Settings:
        for key in stored:
            name = field_of(key)
            if name and not FLAGS[name].is_stored:
                raise ValueError(f"it holds the setting {key!r}, which the tuner never stores. Remove it")
        then = Path("/", folder)
        settings = read_settings(upgrade_settings(self.header, stored), then)
        return follow_move(settings, then, self.path.parent)
