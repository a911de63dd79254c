"""The jobs that time a finalist afresh, and what becomes of one that fails."""

from collections.abc import Sequence

from msgspec.structs import replace

from tuner.backends.families import describe
from tuner.data.accuracy.bound import why_not_shown
from tuner.measure.messages import BlockResult
from tuner.measure.timing.confirm import (
    BLOCKS,
    SUSTAINED_PAIRS,
    TURN_DURATIONS,
    Sustained,
    pairs_per_block,
    sustained_speedup,
)
from tuner.measure.timing.estimate import Estimate, Pair, estimate
from tuner.store.history import Entry
from tuner.store.rows import Trial
from tuner.sweep.budget import other_shapes
from tuner.sweep.rules.time_plan import samples_for_a_second_look
from tuner.sweep.state import Sweep
from tuner.sweep.trial_row import failed, judged

_SPARE_BYTES = 150 << 20


class DisqualifiedError(Exception):
    """A finalist has failed on a second look. The cache says so, and the finalists are chosen again."""


class StoppedError(Exception):
    """A block was cut short twice, for a reason that says nothing of the engines. Its text is the worker's fate."""


class Blocks:
    """Times engines beside one `against`, each of an engine's blocks in a new process. It decides nothing."""

    def __init__(self, sweep: Sweep, against: Entry) -> None:
        self._sweep = sweep
        self._against = against
        default_ms = sweep.trials.usual_ms or against.trial.gpu_time or 0.0
        reading_ms = max(sweep.measurer.reading_ms(default_ms), 1000 * sweep.budget.reading_seconds())
        self._all_pairs = pairs_per_block(sweep.measurer.effort, reading_ms)
        self._pairs = pairs_per_block(sweep.budget.first_round(sweep.budget.effort).timing, reading_ms)
        self.usual_pairs = BLOCKS * pairs_per_block(sweep.settings.effort, reading_ms)
        """In a round that no time limit has thinned."""
        self.methods: dict[Entry, str | None] = {}
        """How each engine was timed."""
        self._timed_ahead: dict[tuple[Entry, int], list[Pair]] = {}

    def paired(self, entry: Entry, number: int, following: Sequence[Entry] = ()) -> list[Pair]:
        """An engine's first block checks its outputs too. In later ones, the `following` share its process."""
        if (entry, number) in self._timed_ahead:
            return self._timed_ahead.pop((entry, number))
        blocks = self._sweep.budget.effort.blocks
        if number >= blocks:  # the first round has left a doubt
            self._pairs = self._all_pairs
        self._sweep.progress.begin(f"Confirming, block {number % blocks + 1} of {blocks}: {describe(entry.route)}")
        if number > 0 and following and self._time_together([entry, *following], number):
            return self._timed_ahead.pop((entry, number))
        only = self._samples_for_a_second_look(entry) if number == 0 else []
        result = self._run(entry, self._against, check=number == 0, only=only, seed=number)
        if only and not self._is_accurate(result):  # so few samples may miss ε by chance
            self._run(entry, self._against, check=True)
        return list(result.pairs[0])

    def alone(self, entry: Entry) -> list[float]:
        """Check an engine that has nothing to be compared with, and give its times."""
        self._sweep.progress.begin(f"Confirming {describe(entry.route)}")
        result = self._run(entry, None, check=True)
        return [time_ms for _, time_ms in result.pairs[0]]

    def sustained(self, entry: Entry) -> Sustained:
        self._sweep.progress.begin(f"Timing under sustained load: {describe(entry.route)}")
        result = self._run(entry, self._against, turn_seconds=TURN_DURATIONS * self._sweep.measurer.effort.seconds)
        return sustained_speedup(result.pairs[0])

    def by_shapes(self, entry: Entry) -> dict[str, Estimate]:
        samples = other_shapes(self._sweep.measurer)
        self._sweep.progress.begin("Timing the winner at the other shapes")
        result = self._run(entry, self._against, samples=samples)
        plan = self._sweep.measurer.prepared.plan
        timings = {}
        for sample, pairs in zip(samples, result.pairs, strict=True):
            timings[plan.samples[sample].shapes] = estimate(pairs)
        return timings

    def _time_together(self, entries: Sequence[Entry], number: int) -> bool:
        """Beside one session of the default. False where that failed, and nobody is blamed."""
        trials = self._sweep.trials
        first, *others = map(trials.engine, entries)
        limit = trials.time_limit and trials.time_limit * len(entries)
        against = trials.engine(self._against)
        result = self._sweep.measurer.block(
            first, against, self._pairs, limit, others=others, all_fit=self._all_fit(entries), seed=number
        )
        if result.error:
            return False
        for entry, pairs in zip(entries, (result.pairs[0], *result.others), strict=True):
            self._timed_ahead[entry, number] = list(pairs)
        return True

    def _all_fit(self, entries: Sequence[Entry]) -> bool:
        """Whether they take about as much memory together as one more default would."""
        if not self._sweep.settings.traits.on_cpu:
            return False
        together = sum(entry.trial.engine_bytes or 0 for entry in entries)
        return together <= (self._against.trial.engine_bytes or 0) + _SPARE_BYTES

    def _samples_for_a_second_look(self, entry: Entry) -> list[int]:
        """Empty for all. A file that has passed a long check in this run need only show that it still works."""
        count = len(self._sweep.measurer.prepared.plan.samples)
        wanted = samples_for_a_second_look(count, entry.trial.check_time or 0.0)
        if wanted == count or not self._sweep.trials.can_deliver(entry):
            return []
        return [at * count // wanted for at in range(wanted)]

    def _is_accurate(self, result: BlockResult) -> bool:
        return result.accuracy is None or self._sweep.history.gate.passes(result.accuracy.overall)

    def _run(
        self,
        entry: Entry,
        against: Entry | None,
        *,
        check: bool = False,
        only: Sequence[int] = (),
        seed: int = 0,
        samples: Sequence[int] = (),
        turn_seconds: float | None = None,
    ) -> BlockResult:
        trials = self._sweep.trials
        pairs = self._pairs if turn_seconds is None else SUSTAINED_PAIRS
        limit = trials.time_limit
        if limit:
            limit = limit * (1 + len(samples)) + 2 * SUSTAINED_PAIRS * (turn_seconds or 0)
        for _ in range(2):
            result = self._sweep.measurer.block(
                trials.engine(entry),
                trials.engine(against) if against else None,
                pairs,
                limit,
                mixes=[((sample, 1.0),) for sample in samples],
                check=check,
                only=only,
                seed=seed,
                turn_seconds=turn_seconds,
            )
            if not result.was_stopped:
                break
        else:
            raise StoppedError(result.error)
        self._disqualify_if_unsound(entry, result, is_whole=not only)
        self.methods[entry] = result.method
        if check:
            trials.mark_checked(entry)
        return result

    def _disqualify_if_unsound(self, entry: Entry, result: BlockResult, is_whole: bool) -> None:
        history = self._sweep.history
        row = replace(entry.trial, iter=history.next_iter, build_route=str(entry.route), twin=None)
        if result.error:
            if entry is self._against:
                raise self._sweep.trials.sick(result.error)
            self._run(self._against, None)  # stops the sweep if the machine is to blame
            raise self._strike_out(entry, failed(row, "crashed", f"on confirming: {result.error}"))
        if is_whole and result.accuracy and not history.passes_again(entry, result.accuracy):
            row = judged(history, entry.route, row, result.accuracy)
            reason = row.error_message or why_not_shown(history.gate, result.accuracy.bound)
            raise self._strike_out(entry, replace(row, error_message=reason))

    def _strike_out(self, entry: Entry, row: Trial) -> DisqualifiedError:
        self._sweep.progress.note(f"Trial {entry.trial.iter} failed on a second look: {row.error_message}")
        self._sweep.trials.replace(row)
        return DisqualifiedError()
