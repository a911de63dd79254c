"""One confirmation: `Blocks` times the finalists, `rules/winner.py` picks among them, and a result row records it."""

import statistics
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from tuner.backends.families import describe
from tuner.core.errors import OutOfTimeError
from tuner.measure.timing.confirm import Speedup
from tuner.measure.timing.estimate import Estimate, Pair
from tuner.measure.timing.luck import MIN_REBUILDS
from tuner.store.history import Entry
from tuner.store.remarks import (
    BusyMachine,
    FewerShapes,
    OtherShapesNotTimed,
    Remark,
    SlowerAtShapes,
    SlowerWhenSustained,
)
from tuner.store.rows import Confirmed, Result, Verdict
from tuner.sweep.blocks import Blocks, DisqualifiedError
from tuner.sweep.budget import other_shapes
from tuner.sweep.rebuilds import is_faster_rebuilt
from tuner.sweep.rules import winner as rules
from tuner.sweep.rules.finalists import depends_on_load, smallest
from tuner.sweep.rules.other_shapes import is_slower
from tuner.sweep.rules.time_plan import FEWEST_BLOCKS
from tuner.sweep.rules.winner import Decision, Finalist
from tuner.sweep.state import Sweep


class Confirmation:
    """Raises DisqualifiedError where the finalists must be chosen again."""

    def __init__(self, sweep: Sweep, finalists: Sequence[Entry]) -> None:
        history = sweep.history
        assert history.anchor is not None
        self._sweep = sweep
        self._finalists = finalists
        self._default = history.passing_default
        self._against = self._default or history.entries[history.anchor]
        self._blocks = Blocks(sweep, self._against)
        self._remarks: list[Remark] = []

    def run(self) -> Result:
        if not self._finalists:
            if self._default is None:
                raise DisqualifiedError
            return self._alone(self._default, "keep-default")
        if self._sweep.settings.goal.of_size:
            return self._smallest()
        if self._default is None and len(self._finalists) == 1:
            return self._alone(self._finalists[0], "no-baseline")
        count = len(self._finalists)
        self._sweep.progress.say(f"Timing {count} finalist{'s' * (count > 1)} afresh.")
        finalists = [self._as_finalist(entry) for entry in self._finalists]
        blocks = self._sweep.budget.effort.blocks
        decision = rules.confirm(finalists, self._block, self._usual_ms(), blocks, self._blocks.usual_pairs)
        if decision.verdict == "faster":
            decision = self._choose(decision)
        return self._result(decision)

    def _choose(self, decision: Decision) -> Decision:
        """The rules by which a confirmed pick gives way to another finalist, in order."""
        sweep, traits = self._sweep, self._sweep.settings.traits
        is_busy = sweep.measurer.load is not None
        if is_busy:
            decision = rules.prefer_calm(decision)
        if sweep.budget.builds.search_chooses:
            decision = rules.prefer_fewer_changes(decision)
            if traits.builds_vary:
                decision = self._test_lead_by_rebuilding(decision, is_busy)
        decision = rules.prefer_faster_recipe(decision)
        if self._default and not traits.on_cpu:
            decision = self._test_under_sustained_load(decision)
        return decision

    def _test_lead_by_rebuilding(self, decision: Decision, is_busy: bool) -> Decision:
        rival = rules.rival_if_lucky(decision, is_busy)
        if rival is None:
            return decision
        pick, minimal = self._finalists[decision.pick], self._finalists[rival.pick]
        keep_seconds = self._sweep.budget.seconds_to_confirm(1) + 2 * MIN_REBUILDS * (pick.trial.trial_time or 0.0)
        if is_faster_rebuilt(self._sweep, pick, minimal, rules.CLUTTER_RISK, keep_seconds) is False:
            return rival
        return decision

    def _test_under_sustained_load(self, decision: Decision) -> Decision:
        """Turns of milliseconds leave a GPU cool. An engine that draws more power may lose once it is capped."""
        untested = list(range(len(self._finalists)))
        while decision.verdict == "faster" and decision.sustained_speedup is None:
            untested.remove(decision.pick)
            entry, paired = self._finalists[decision.pick], decision.finding
            sustained = self._blocks.sustained(entry)
            if rules.fades_when_sustained(paired, sustained):
                self._remarks.append(SlowerWhenSustained(entry.trial.iter, sustained.speedup, paired.speedup))
            decision = rules.after_sustained(decision, sustained, untested)
        return decision

    def _as_finalist(self, entry: Entry) -> Finalist:
        history = self._sweep.history
        return Finalist(
            screened_speedup=self._against.ratio / entry.ratio,
            changes=entry.route.changes,
            is_minimal=entry is history.minimal,
            depends_on_load=depends_on_load(history, entry),
            name=describe(entry.route),
            is_recipe=entry.route in history.recipes,
        )

    def _usual_ms(self) -> float | None:
        """The search has timed only the anchor again and again."""
        if self._against.route == self._sweep.history.anchor:
            return self._sweep.trials.usual_ms
        return None

    def _block(self, number: int, finalist: int) -> list[Pair] | None:
        """A round that the clock ends early is still fair, as no reading has decided where it ends."""
        if finalist == 0:
            self._sweep.measurer.pace()
        try:
            return self._blocks.paired(self._finalists[finalist], number, self._finalists[finalist + 1 :])
        except OutOfTimeError:
            if number % self._sweep.budget.effort.blocks < FEWEST_BLOCKS:
                raise
            return None

    def _smallest(self) -> Result:
        """A size is exact. The winner is checked again, and timed so that the user sees what it costs or saves."""
        pick = smallest(self._sweep.history, self._finalists)
        assert pick
        if self._default is None:
            return self._alone(pick, "no-baseline")
        self._finalists = [pick]
        [finding] = rules.time_round(1, range(self._sweep.budget.effort.blocks), self._block)
        return Result(
            verdict="smaller",
            winner=pick.trial.iter,
            finalists=(_confirmed(pick, finding),),
            time_ms=finding.time_ms,
            default_time_ms=finding.default_ms,
            method=self._blocks.methods[pick],
        )

    def _alone(self, entry: Entry, verdict: Verdict) -> Result:
        time_ms = statistics.median(self._blocks.alone(entry))
        result = Result(verdict=verdict, winner=entry.trial.iter, time_ms=time_ms, method=self._blocks.methods[entry])
        if entry is self._default:
            return replace(result, default_time_ms=time_ms)
        return result

    def _result(self, decision: Decision) -> Result:
        pick, finding = self._finalists[decision.pick], decision.finding
        method = self._blocks.methods[pick]
        if self._default is None:
            return Result(verdict="no-baseline", winner=pick.trial.iter, time_ms=finding.time_ms, method=method)
        result = Result(
            verdict=decision.verdict,
            winner=self._default.trial.iter,
            finalists=tuple(map(_confirmed, self._finalists, decision.findings)),
            time_ms=finding.default_ms,
            default_time_ms=finding.default_ms,
            method=method,
            conditions=self._sweep.measurer.conditions,
            sustained_speedup=decision.sustained_speedup,
        )
        if decision.doubt:
            self._remarks.append(decision.doubt)
        if decision.verdict == "faster":
            result = self._won_by(pick, decision, result)
        return replace(result, remarks=tuple(self._remarks))

    def _won_by(self, pick: Entry, decision: Decision, result: Result) -> Result:
        sweep = self._sweep
        load = sweep.measurer.load
        if load is not None:
            knob = sweep.settings.traits.load_knob(pick.route.changes)
            self._remarks.append(BusyMachine(load, knob, rules_out_pick=decision.finalist.depends_on_load))
            if decision.finalist.depends_on_load:
                return replace(result, verdict="unconfirmed")
        speedups = {}
        if not sweep.times_several_shapes:
            speedups[sweep.history.header.timed_shapes] = decision.finding.speedup
        if len(sweep.measurer.mix) < sweep.budget.usual_shapes:
            self._remarks.append(FewerShapes(len(sweep.measurer.mix), sweep.budget.usual_shapes))
        for shapes, timing in self._by_shapes(pick).items():
            speedups[shapes] = 1 / timing.ratio
            if is_slower(timing):
                self._remarks.append(SlowerAtShapes(shapes, speedups[shapes]))
        return replace(
            result,
            winner=pick.trial.iter,
            time_ms=decision.finding.time_ms,
            shapes=speedups,
            under_load=load is not None,
        )

    def _by_shapes(self, pick: Entry) -> dict[str, Estimate]:
        """The verdict does not rest on these, so it is not lost with them."""
        if not other_shapes(self._sweep.measurer):
            return {}
        if self._sweep.budget.can_time_other_shapes():
            with suppress(OutOfTimeError):
                return self._blocks.by_shapes(pick)
        self._remarks.append(OtherShapesNotTimed())
        return {}


def _confirmed(entry: Entry, finding: Speedup) -> Confirmed:
    return Confirmed(entry.trial.iter, finding.speedup, (finding.low, finding.high), finding.error)
