"""Timing the finalists afresh. Nothing that the search measured goes into a verdict."""

import math
import statistics
import time
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from tuner.backends.families import PRECISION, describe
from tuner.measure.messages import BlockResult, was_killed
from tuner.measure.service import Measurer
from tuner.measure.timing.confirm import (
    BLOCKS,
    FASTER,
    Decision,
    Finalist,
    confirm,
    pairs_per_block,
    second_choice,
    summarise,
    sustained_speedup,
)
from tuner.measure.timing.estimate import Pair, estimate
from tuner.measure.timing.luck import BUILD_SPREAD, MIN_REBUILDS
from tuner.measure.timing.pairing import READING_MS
from tuner.settings import Settings
from tuner.store.history import Entry
from tuner.store.rows import Confirmed, Result, Verdict
from tuner.sweep.rebuilding import is_faster_rebuilt
from tuner.sweep.shortlist import FINALISTS, depends_on_load, replayed_shortlist
from tuner.sweep.trial_row import failed, judged
from tuner.sweep.trials import Trials

MAX_OTHER_SHAPES = 8
_Z_95 = 1.96
_MAX_REBUILDS = 2 * FINALISTS
_MAX_LUCK = 6 * BUILD_SPREAD
_CLUTTER_RISK = 0.1
"""Of keeping idle changes. It is high because the other mistake gives up real speed."""
_SUSTAINED_PAIRS, _TURN_DURATIONS = 4, 2


class DisqualifiedError(Exception):
    """A finalist has failed on a second look. The cache says so, and the finalists are chosen again."""


class StoppedError(Exception):
    """A block was cut short again and again, for a reason that says nothing of the engines."""


def seconds_to_confirm(trials: Trials, finalists: int | None = None) -> float:
    history, measurer = trials.history, trials.measurer
    if history.anchor is None:
        return 0.0
    anchor, settings = history.entries[history.anchor].trial, measurer.settings
    effort, default_ms = settings.effort, trials.usual_ms or anchor.gpu_time or 0.0
    reading_ms = max(measurer.reading_ms(default_ms), READING_MS)
    timing = 2 * (effort.warm_up_ms + (pairs_per_block(effort, reading_ms) + 1) * reading_ms) / 1000
    block = 0.1 + 2 * (anchor.load_time or 0.0) + timing
    samples = measurer.prepared.plan.samples
    checks = len(samples) * default_ms / 1000
    finalists = finalists or min(FINALISTS, len(trials.finalists) + 1)
    blocks = BLOCKS * max(effort.seconds, finalists * block) + finalists * checks + 2 * block
    shapes = len(_shapes_to_time(measurer)) * timing / len(measurer.mix)
    sustained = 0.0 if settings.traits.on_cpu else 2 * _SUSTAINED_PAIRS * _TURN_DURATIONS * effort.seconds
    return 1.2 * (blocks + shapes + sustained)


def _shapes_to_time(measurer: Measurer[Settings]) -> list[int]:
    """A sample of each shape at which the winner is timed on its own: those of the mix, then a spread of the rest."""
    samples, mix = measurer.prepared.plan.samples, [sample for sample, _ in measurer.mix]
    first_with = {sample.shapes: at for at, sample in reversed(list(enumerate(samples)))}
    mixed = {samples[at].shapes for at in mix}
    rest = sorted(at for shapes, at in first_with.items() if shapes not in mixed)
    chosen = mix if len(mix) > 1 else []
    if len(rest) > (room := max(0, MAX_OTHER_SHAPES - len(chosen))):
        rest = [rest[at * (len(rest) - 1) // max(1, room - 1)] for at in range(room)]
    return chosen + rest


class Confirmation:
    """One round of fresh timings of the finalists."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._history, self._measurer = trials, trials.history, trials.measurer
        self._restore_engines()
        self._default = self._history.passing_default
        assert self._history.anchor is not None
        self._reference = self._default or self._history.entries[self._history.anchor]
        self._finalists = trials.finalists
        # Better one finalist confirmed than three that the deadline cuts short.
        left = self._measurer.deadline - time.monotonic()
        while len(self._finalists) > 1 and seconds_to_confirm(trials, len(self._finalists)) > left:
            self._finalists.remove(next(each for each in self._finalists[::-1] if each is not self._history.minimal))
        default_ms = trials.usual_ms or self._reference.trial.gpu_time or 0.0
        self._pairs = pairs_per_block(self._measurer.settings.effort, self._measurer.reading_ms(default_ms))
        self._methods: dict[Entry, str | None] = {}

    def run(self) -> Result:
        if not self._finalists and self._default is None:
            raise DisqualifiedError
        if not self._finalists:
            return self._alone(self._reference, "keep-default")
        if self._measurer.settings.goal.of_size:
            return self._smallest()
        if self._default is None and len(self._finalists) == 1:
            return self._alone(self._finalists[0], "no-baseline")
        count = len(self._finalists)
        self._measurer.progress.say(f"Timing {count} finalist{'s' * (count > 1)} afresh.")
        finalists = [
            Finalist(self._reference.ratio / entry.ratio, len(entry.route.changes), entry is self._history.minimal)
            for entry in self._finalists
        ]
        usual_ms = self._trials.usual_ms if self._reference.route == self._history.anchor else None
        decision = confirm(finalists, self._time_block, usual_ms)
        if decision.verdict == "faster" and self._wins_by_load(self._finalists[decision.pick]):
            calm = [at for at, entry in enumerate(self._finalists) if not self._wins_by_load(entry)]
            decision = second_choice(finalists, decision, calm, usual_ms)
        if decision.verdict == "faster" and self._trials.max_routes:
            decision = second_choice(finalists, decision, self._as_fast_with_less(decision), usual_ms)
            minimal = [at for at, each in enumerate(finalists) if each.is_minimal]
            leaner = second_choice(finalists, decision, minimal, usual_ms)
            decision = leaner if self._leads_by_luck(decision, leaner) else decision
        if decision.verdict != "faster" or self._default is None or self._measurer.settings.traits.on_cpu:
            return self._result(decision)
        return self._under_sustained_load(finalists, decision, usual_ms)

    def _as_fast_with_less(self, decision: Decision) -> list[int]:
        """The finalists that are the pick less some changes whose absence does not show. Regions are trimming's job."""
        changes, pick = self._finalists[decision.pick].route.changes, decision.findings[decision.pick]
        return [
            at
            for at, (entry, found) in enumerate(zip(self._finalists, decision.findings, strict=True))
            if entry.route.changes.items() < changes.items()
            and not any(name.startswith(PRECISION) for name in changes.keys() - entry.route.changes.keys())
            and math.log(pick.speedup / found.speedup) <= _Z_95 * math.hypot(pick.error, found.error)
        ]

    def _leads_by_luck(self, decision: Decision, leaner: Decision) -> bool:
        """Whether the pick has more changes than the minimal route, and only this one build of it is faster."""
        pick, rival = self._finalists[decision.pick], self._finalists[leaner.pick]
        extra = pick.route.changes.items() - rival.route.changes.items()
        lead = math.log(decision.findings[decision.pick].speedup / leaner.findings[leaner.pick].speedup)
        if not self._measurer.settings.traits.builds_vary or lead > _MAX_LUCK or self._wins_by_load(rival):
            return False
        if len(pick.route.changes) <= len(rival.route.changes) or any(name.startswith(PRECISION) for name, _ in extra):
            return False
        keep = seconds_to_confirm(self._trials, 1) + 2 * MIN_REBUILDS * (pick.trial.trial_time or 0.0)
        return is_faster_rebuilt(self._trials, pick, rival, _CLUTTER_RISK, keep) is False

    def _smallest(self) -> Result:
        """A size is exact. The winner is checked again, and timed so that the user sees what it costs or saves."""
        close = [entry for entry in self._finalists if entry.ratio <= FASTER * self._finalists[0].ratio]
        self._finalists = [pick := min(close, key=lambda entry: len(entry.route.changes))]
        if self._default is None:
            return self._alone(pick, "no-baseline")
        found = summarise([self._time_block(block, 0) for block in range(BLOCKS)])
        return Result(
            verdict="smaller",
            winner=pick.trial.iter,
            finalists=(Confirmed(pick.trial.iter, found.speedup, (found.low, found.high), found.error),),
            time_ms=found.default_ms / found.speedup,
            default_time_ms=found.default_ms,
            method=self._methods[pick],
        )

    def _under_sustained_load(self, finalists: list[Finalist], decision: Decision, usual_ms: float | None) -> Result:
        """Turns of milliseconds leave a GPU cool. An engine that draws more power may lose once it is capped."""
        rest, notes = set(range(len(finalists))), []
        while decision.pick in rest:
            rest.remove(decision.pick)
            entry, paired = self._finalists[decision.pick], decision.findings[decision.pick]
            self._measurer.progress.begin(f"Timing under sustained load: {describe(entry.route)}")
            speedup, high = sustained_speedup(self._block(entry, self._reference, is_sustained=True).pairs[0])
            if high < paired.low / FASTER:
                figures = f"{speedup:.2f}× under sustained load, against {paired.speedup:.2f}× in short turns"
                notes.append(f"Trial {entry.trial.iter} gives {figures}.")
            if speedup > FASTER or high >= paired.low:
                result = self._result(decision)
                return replace(result, sustained_speedup=speedup, notes=(*result.notes, *notes))
            decision = second_choice(finalists, decision, rest, usual_ms)
        return replace(self._result(Decision("keep-default", decision.pick, decision.findings)), notes=tuple(notes))

    def _restore_engines(self) -> None:
        history, trials = self._history, self._trials
        assert history.anchor is not None
        trials.at_hand(history.anchor)
        if history.passing_default:
            trials.verify(history.passing_default)  # it is delivered where no finalist is confirmed
            trials.at_hand(history.baseline)
        for entry in () if history.header.revision else trials.finalists:
            trials.verify(entry)  # a workload's inputs may have changed since the first release built it
        rebuilds = 0
        while missing := [entry for entry in replayed_shortlist(history) if self._is_worth_rebuilding(entry)]:
            if rebuilds >= _MAX_REBUILDS and (trials.finalists or history.passing_default):
                break
            trials.at_hand(missing[0].route)
            rebuilds += 1

    def _is_worth_rebuilding(self, entry: Entry) -> bool:
        """A lost rival of a minimal route that is at hand must have run faster, or be the one that load cannot sway."""
        history, minimal = self._history, self._history.minimal
        if self._trials.has_engine(entry):
            return False
        if minimal is None or minimal not in self._trials.finalists or depends_on_load(history, minimal):
            return True
        return entry.ratio * FASTER < minimal.ratio

    def _time_block(self, block: int, finalist: int) -> list[Pair]:
        entry = self._finalists[finalist]
        if finalist == 0:
            self._measurer.pace()
        self._measurer.progress.begin(f"Confirming, block {block % BLOCKS + 1} of {BLOCKS}: {describe(entry.route)}")
        return list(self._block(entry, self._reference, check=block == 0, seed=block).pairs[0])

    def _block(
        self,
        entry: Entry,
        against: Entry | None,
        check: bool = False,
        seed: int = 0,
        samples: Sequence[int] = (),
        is_sustained: bool = False,
    ) -> BlockResult:
        trials, history = self._trials, self._history
        turn = _TURN_DURATIONS * self._measurer.settings.duration if is_sustained else None
        limit = trials.time_limit and trials.time_limit * (1 + len(samples)) + 2 * _SUSTAINED_PAIRS * (turn or 0)
        block = partial(
            self._measurer.block,
            trials.engine(entry),
            trials.engine(against) if against else None,
            _SUSTAINED_PAIRS if is_sustained else self._pairs,
            limit,
            mixes=[((sample, 1.0),) for sample in samples],
            check=check,
            seed=seed,
            turn_seconds=turn,
        )
        if (result := block()).was_stopped and (result := block()).was_stopped:
            raise StoppedError(f"was {result.error}" if was_killed(result.error) else f"failed: {result.error}")
        again = replace(entry.trial, iter=history.next_iter, build_route=str(entry.route), twin=None)
        if result.error:
            if entry is self._reference:
                raise trials.sick(result.error)
            self._block(self._reference, None)  # stops the sweep if the machine is to blame
            again = failed(again, "crashed", f"on confirming: {result.error}")
        elif result.accuracy and not history.gate.passes(result.accuracy.overall):
            again = judged(history, entry.route, again, result.accuracy)
        else:
            self._methods[entry] = result.method
            trials.checked.update([entry] * check)
            return result
        self._measurer.progress.note(f"Trial {entry.trial.iter} failed on a second look: {again.error_message}")
        trials.replace(again)
        raise DisqualifiedError

    def _alone(self, entry: Entry, verdict: Verdict) -> Result:
        self._measurer.progress.begin(f"Confirming {describe(entry.route)}")
        result = self._block(entry, None, check=True)
        time_ms = statistics.median(candidate for _, candidate in result.pairs[0])
        default_ms = time_ms if entry is self._default else None
        return Result(
            verdict=verdict, winner=entry.trial.iter, time_ms=time_ms, default_time_ms=default_ms, method=result.method
        )

    def _result(self, decision: Decision) -> Result:
        pick, finding = self._finalists[decision.pick], decision.findings[decision.pick]
        time_ms = finding.default_ms / finding.speedup
        if self._default is None:
            return Result(verdict="no-baseline", winner=pick.trial.iter, time_ms=time_ms, method=self._methods[pick])
        result = Result(
            verdict=decision.verdict,
            winner=self._default.trial.iter,
            finalists=tuple(
                Confirmed(entry.trial.iter, found.speedup, (found.low, found.high), found.error)
                for entry, found in zip(self._finalists, decision.findings, strict=True)
            ),
            time_ms=finding.default_ms,
            default_time_ms=finding.default_ms,
            method=self._methods[pick],
            conditions=self._measurer.conditions,
        )
        if decision.verdict != "faster":
            doubt = f"{describe(pick.route)} could not be confirmed: {decision.doubt}."
            return replace(result, notes=(doubt,) if decision.doubt else ())
        load = self._load_warning(pick)
        if self._wins_by_load(pick):
            advice = "If you deploy under such load, name that knob in --tuneBuildRoutes."
            return replace(result, verdict="unconfirmed", notes=(f"{load[0]} {advice}",))
        shapes, warnings = self._other_shapes(pick)
        if len(self._measurer.mix) == 1:
            shapes = {self._history.header.timed_shapes: finding.speedup} | shapes
        result = replace(result, winner=pick.trial.iter, time_ms=time_ms, shapes=shapes)
        return replace(result, under_load=bool(load), notes=load + warnings)

    def _wins_by_load(self, entry: Entry) -> bool:
        return depends_on_load(self._history, entry) and bool(self._load_warning(entry))

    def _load_warning(self, pick: Entry) -> tuple[str, ...]:
        if (share := self._measurer.load) is None:
            return ()
        knob = self._measurer.settings.traits.load_knob(pick.route.changes)
        risk = f"{knob} may win only under load" if knob else "the speed-up may be overstated"
        return (f"Other programs took {share:.0%} of the CPU, so {risk}.",)

    def _other_shapes(self, winner: Entry) -> tuple[dict[str, float], tuple[str, ...]]:
        plan = self._measurer.prepared.plan
        samples = _shapes_to_time(self._measurer)
        if not samples:
            return {}, ()
        self._measurer.progress.begin("Timing the winner at the other shapes")
        timed = self._block(winner, self._reference, samples=samples).pairs
        found = {plan.samples[at].shapes: estimate(pairs) for at, pairs in zip(samples, timed, strict=True)}
        warnings = tuple(
            f"The winner is slower than the default at {shapes}: {1 / each.ratio:.2f}×."
            for shapes, each in found.items()
            if each.log_ratio > max(2 * each.error, 0.01)
        )
        return {shapes: 1 / each.ratio for shapes, each in found.items()}, warnings
