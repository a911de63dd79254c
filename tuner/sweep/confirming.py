"""From a finished search to a verdict, on fresh timings alone."""

import statistics

from msgspec.structs import replace

from tuner.backends.families import describe
from tuner.measure.messages import BlockResult
from tuner.measure.timing.confirm import BLOCKS, Decision, Finalist, confirm, pairs_per_block, second_choice
from tuner.measure.timing.estimate import Pair, estimate
from tuner.measure.timing.pairing import SAMPLE_MS
from tuner.store.history import Entry
from tuner.store.rows import Confirmed, Result, Verdict
from tuner.sweep.shortlist import FINALISTS, depends_on_load, replayed_shortlist
from tuner.sweep.trial_row import failed, judged
from tuner.sweep.trials import Trials

MAX_OTHER_SHAPES = 8
_MAX_REBUILDS = 2 * FINALISTS


class _Disqualified(Exception):
    """A finalist has failed on a second look. The cache says so, and the finalists are chosen again."""


def seconds_to_confirm(trials: Trials) -> float:
    history, effort = trials.history, trials.measurer.settings.effort
    if history.anchor is None:
        return 0.0
    anchor = history.entries[history.anchor].trial
    default_ms = trials.usual_ms or anchor.gpu_time or 0.0
    timing = 2 * (effort.warm_up_ms + (pairs_per_block(effort, default_ms) + 1) * max(default_ms, SAMPLE_MS)) / 1000
    block = 0.1 + 2 * (anchor.load_time or 0.0) + timing
    samples = trials.measurer.prepared.plan.samples
    checks = len(samples) * default_ms / 1000
    other_shapes = min(MAX_OTHER_SHAPES, len({sample.shapes for sample in samples}) - 1)
    finalists = min(FINALISTS, len(trials.finalists) + 1)
    return 1.2 * (
        BLOCKS * max(effort.seconds, finalists * block) + finalists * checks + 2 * block + other_shapes * timing
    )


def decide(trials: Trials, is_single: bool) -> Result:
    history = trials.history
    if is_single:
        if history.passing_default is None:
            return Result(verdict="failed")
        built = trials.at_hand(history.baseline)
        if not history.passes(built):
            return Result(verdict="failed")
        return Result(verdict="built", winner=built.trial.iter, time_ms=built.trial.gpu_time, method=built.trial.method)
    while any(history.passes(entry) for entry in history.entries.values()):
        try:
            return _Confirmation(trials).run()
        except _Disqualified:
            continue
    return Result(verdict="failed")


class _Confirmation:
    """One round of fresh timings of the finalists."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._history, self._measurer = trials, trials.history, trials.measurer
        self._restore_engines()
        self._default = self._history.passing_default
        assert self._history.anchor is not None
        self._reference = self._default or self._history.entries[self._history.anchor]
        self._finalists = trials.finalists
        default_ms = trials.usual_ms or self._reference.trial.gpu_time or 0.0
        self._pairs = pairs_per_block(self._measurer.settings.effort, default_ms)
        self._methods: dict[Entry, str | None] = {}

    def run(self) -> Result:
        if not self._finalists and self._default is None:
            raise _Disqualified
        if not self._finalists:
            return self._alone(self._reference, "keep-default")
        if self._default is None and len(self._finalists) == 1:
            return self._alone(self._finalists[0], "no-baseline")
        count = len(self._finalists)
        self._measurer.progress.say(f"Timing {count} finalist{'s' * (count > 1)} afresh.")
        finalists = [
            Finalist(self._reference.ratio / entry.ratio, len(entry.route.changes)) for entry in self._finalists
        ]
        usual_ms = self._trials.usual_ms if self._reference.route == self._history.anchor else None
        decision = confirm(finalists, self._time_block, usual_ms)
        if decision.verdict == "faster" and self._wins_by_load(self._finalists[decision.pick]):
            calm = [at for at, entry in enumerate(self._finalists) if not self._wins_by_load(entry)]
            decision = second_choice(finalists, decision, calm, usual_ms)
        return self._result(decision)

    def _restore_engines(self) -> None:
        history, trials = self._history, self._trials
        assert history.anchor is not None
        trials.at_hand(history.anchor)
        if history.passing_default:
            trials.at_hand(history.baseline)
        rebuilds = 0
        while missing := [entry for entry in replayed_shortlist(history) if not trials.has_engine(entry)]:
            if rebuilds >= _MAX_REBUILDS and (trials.finalists or history.passing_default):
                break
            trials.at_hand(missing[0].route)
            rebuilds += 1

    def _time_block(self, block: int, finalist: int) -> list[Pair]:
        entry = self._finalists[finalist]
        if finalist == 0:
            self._measurer.pace()
        self._measurer.progress.begin(f"Confirming, block {block % BLOCKS + 1} of {BLOCKS}: {describe(entry.route)}")
        return list(self._block(entry, self._reference, check=block == 0, seed=block).pairs[0])

    def _block(
        self, entry: Entry, against: Entry | None, check: bool = False, seed: int = 0, samples: tuple[int, ...] = ()
    ) -> BlockResult:
        trials, history = self._trials, self._history
        limit = trials.time_limit and trials.time_limit * (1 + len(samples))
        other = trials.engine(against) if against else None
        result = self._measurer.block(trials.engine(entry), other, self._pairs, limit, samples, check, seed)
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
            return result
        self._measurer.progress.note(f"Trial {entry.trial.iter} failed on a second look: {again.error_message}")
        trials.replace(again)
        raise _Disqualified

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
        )
        if decision.verdict != "faster":
            doubt = f"{describe(pick.route)} could not be confirmed: {decision.doubt}."
            return replace(result, notes=(doubt,) if decision.doubt else ())
        load = self._load_warning(pick)
        if self._wins_by_load(pick):
            advice = "If you deploy under such load, name that knob in --tuneBuildRoutes."
            return replace(result, verdict="unconfirmed", notes=(f"{load[0]} {advice}",))
        shapes, warnings = self._other_shapes(pick)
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
        first_with = {sample.shapes: at for at, sample in reversed(list(enumerate(plan.samples)))}
        del first_with[plan.samples[plan.timed].shapes]
        samples = sorted(first_with.values())
        if len(samples) > MAX_OTHER_SHAPES:
            samples = [samples[at * (len(samples) - 1) // (MAX_OTHER_SHAPES - 1)] for at in range(MAX_OTHER_SHAPES)]
        if not samples:
            return {}, ()
        self._measurer.progress.begin("Timing the winner at the other shapes")
        timed = self._block(winner, self._reference, samples=tuple(samples)).pairs
        found = {plan.samples[at].shapes: estimate(pairs) for at, pairs in zip(samples, timed, strict=True)}
        warnings = tuple(
            f"The winner is slower than the default at {shapes}: {1 / each.ratio:.2f}×."
            for shapes, each in found.items()
            if each.log_ratio > max(2 * each.error, 0.01)
        )
        return {shapes: 1 / each.ratio for shapes, each in found.items()}, warnings
