"""The outcome of a sweep: the fields that --json prints and `tune` returns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tuner.backends.families import describe, native_route
from tuner.data.accuracy.agreement import agreement, describe_agreement
from tuner.data.accuracy.bound import limits_by_output
from tuner.measure.layers import LayerChange
from tuner.measure.messages import EngineRun
from tuner.measure.timing.conditions import Conditions
from tuner.reports.alternatives import Alternative, alternatives
from tuner.reports.bound_text import sweep_promise
from tuner.reports.ranking import Ranked, rank
from tuner.reports.recipes import BuiltRecipe, built_recipes
from tuner.reports.remarks import remark_text
from tuner.store.explanations import notes_on
from tuner.store.folder import CacheFolder
from tuner.store.history import Entry, History
from tuner.store.remarks import WinnerStands
from tuner.store.rows import STATUSES, Result, Shortfall, Verdict
from tuner.subject.protocol import UNCHECKED
from tuner.subject.recorded.pace import Pace
from tuner.sweep.engine_folder import is_saved_at
from tuner.sweep.rules.finalists import replayed_shortlist
from tuner.sweep.rules.minimal_route import credit_changes
from tuner.sweep.rules.standing import standing_result, upheld

MAX_REASONS = 5


@dataclass(frozen=True)
class Contribution:
    """What one of the winner's changes gains."""

    value: str
    speedup: float
    measured: bool
    """Whether the winner was also tried without this change. If not, the figure is an estimate."""


@dataclass(frozen=True)
class Credit:
    """What some of the winner's changes gain together. All credits multiply to the confirmed speed-up."""

    changes: dict[str, str]
    speedup: float
    interval: tuple[float, float]
    status: str
    """`shown`, `noise` where it cannot be told from none, or `needed` where the route fails without them."""


@dataclass(frozen=True)
class Rival:
    """The best route that did not win, as timed afresh."""

    changes: str
    speedup: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Summary:
    """Its fields are the JSON keys, so none may change."""

    verdict: Verdict
    backend: str
    route: str | None
    native_route: str | None
    changes: dict[str, str]
    speedup: float | None
    interval: tuple[float, float] | None
    estimate: float | None
    """The search's own figure, for a pick that has not been timed afresh."""
    time_ms: float | None
    default_time_ms: float | None
    loss: dict[str, float] | None
    algorithm: str
    epsilon: float
    reference: str | None
    shapes: dict[str, float]
    engine: str | None
    cache: str | None
    trials: dict[str, int]
    contributions: dict[str, Contribution]
    rival: Rival | None
    reasons: dict[str, int]
    """The commonest reasons for which routes could not win."""
    method: str | None
    complete: bool
    notes: tuple[str, ...]
    objective: str
    gain: float | None
    """The default's objective over the winner's. That is the speed-up, unless the objective is size."""
    gain_interval: tuple[float, float] | None
    engine_bytes: int | None
    default_engine_bytes: int | None
    alternatives: tuple[Alternative, ...]
    layers: tuple[LayerChange, ...]
    sustained_speedup: float | None
    conditions: Conditions | None
    reproducible: bool
    credits: tuple[Credit, ...]
    over: str | None
    """--accuracyOver, where it was given."""
    top1_agreement: dict[str, float]
    """For each output that looks like logits, whatever the algorithm."""
    answers: str | None
    """The same in words, with the accuracy where there are labels."""
    engine_run: EngineRun | None
    """What trtexec's reporting flags asked for."""
    confirmed_earlier: bool = False
    """The winner and its figures date from before the latest trials, which have not displaced it."""
    pace: Pace | None = None
    """For a recorded decoder, the winner's time to the first token and its tokens a second."""
    default_pace: Pace | None = None
    recording: str | None = None
    loss_bound: dict[str, float] | None = None
    """For each output, the upper confidence bound on its loss. None where the winner has none, or needs none."""
    confidence: float | None = None
    """Of that bound."""
    promise: str | None = None
    """The same in words, with what the samples covered and what more of them would buy."""
    recipes: tuple[BuiltRecipe, ...] = ()
    shortfall: Shortfall | None = None
    """Where a budget ended the sweep early."""
    tried_nothing: bool = False
    """No route but the default was built, so there is no verdict."""


def summarise(history: History, routes: Sequence[Ranked] | None = None, picked_again: bool = False) -> Summary:
    """`routes` saves ranking them again. `picked_again` is for a report under another rule than the sweep's."""
    routes = rank(history) if routes is None else routes
    recorded = recorded_result(history, picked_again)
    result = recorded or _provisional(history)
    winner = None if result.winner is None else history.by_iter[result.winner]
    confirmed = result.confirmed
    rival = None if confirmed else max(result.finalists, key=lambda finalist: finalist.speedup, default=None)
    counts = Counter(each.status for each in routes)
    reasons = Counter(each.reason for each in sorted(routes, key=lambda each: each.position) if each.reason)
    checked = winner.trial.accuracy if winner and history.header.reference != UNCHECKED else None
    credits = _credits(history, result)
    checked = None if history.settings.workload else checked  # whatever its outputs look like, they are no logits
    size_gain = history.speedup(winner) if winner and result.verdict == "smaller" else None
    bound = history.bound(winner) if winner else None
    return Summary(
        verdict=result.verdict,
        backend=history.settings.backend,
        route=str(winner.route) if winner else None,
        native_route=native_route(_sent(history, winner)) if winner else None,
        changes=winner.route.changes if winner else {},
        speedup=result.speedup,
        interval=confirmed.interval if confirmed else None,
        estimate=history.speedup(winner) if winner and not recorded else None,
        time_ms=result.time_ms,
        default_time_ms=result.default_time_ms,
        loss=history.loss(winner) if winner and history.header.reference != UNCHECKED else None,
        algorithm=history.gate.algorithm,
        epsilon=history.gate.epsilon,
        reference=None if history.header.reference == UNCHECKED else history.header.reference,
        shapes=result.shapes,
        engine=_engine(history, winner, is_delivered=recorded is not None) if winner else None,
        cache=None if history.is_temporary else str(history.path),
        trials={status: counts[status] for status in STATUSES if counts[status] or status != "too-large"},
        contributions=_contributions(history, winner, credits) if winner else {},
        rival=Rival(describe(history.by_iter[rival.iter].route), rival.speedup, rival.interval) if rival else None,
        reasons=dict(reasons.most_common(MAX_REASONS)),
        method=result.method,
        complete=result.complete,
        notes=_notes(history, result, winner),
        objective=history.settings.objective_name,
        gain=size_gain or result.speedup,
        gain_interval=(size_gain, size_gain) if size_gain else confirmed.interval if confirmed else None,
        engine_bytes=_engine_bytes(history, winner),
        default_engine_bytes=_engine_bytes(history, history.default),
        alternatives=tuple(alternatives(history, routes)),
        layers=result.layers,
        sustained_speedup=result.sustained_speedup,
        conditions=result.conditions,
        reproducible=result.reproducible,
        engine_run=history.engine_run,
        credits=credits,
        pace=result.pace,
        default_pace=result.default_pace,
        recording=str(history.settings.recording) if history.settings.recording else None,
        confirmed_earlier=any(isinstance(remark, WinnerStands) for remark in result.remarks),
        loss_bound=limits_by_output(history.gate, bound) if bound else None,
        confidence=bound.confidence if bound else None,
        promise=sweep_promise(history, winner) if winner else None,
        recipes=built_recipes(history, result),
        shortfall=result.shortfall,
        tried_nothing=result.verdict == "unconfirmed" and history.has_tried_nothing,
        over=history.gate.over,
        top1_agreement=agreement(checked, history.settings) if checked else {},
        answers=describe_agreement(checked, history.settings) if checked else None,
    )


def recorded_result(history: History, picked_again: bool = False) -> Result | None:
    """The sweep's verdict or, while a later run has reached none, the earlier one that stands."""
    if history.result or picked_again:
        return history.result
    standing = standing_result(history)
    if standing is None:
        return None
    return upheld(standing, is_settled=False)


def _notes(history: History, result: Result, winner: Entry | None) -> tuple[str, ...]:
    notes = (*notes_on(history, winner), *result.notes, *map(remark_text, result.remarks))
    return tuple(dict.fromkeys(notes))


def _provisional(history: History) -> Result:
    """The pick of a sweep that has not ended, or that is being judged under another ε."""
    default = history.passing_default
    pick = next(iter(replayed_shortlist(history)), default)
    if pick is None:
        return Result(verdict="failed" if history.entries else "unconfirmed", complete=False)
    return Result(
        verdict="unconfirmed",
        winner=pick.trial.iter,
        time_ms=pick.trial.gpu_time,
        default_time_ms=(pick.trial.default_time or default.trial.gpu_time) if default else None,
        method=pick.trial.method,
        complete=False,
    )


def _sent(history: History, winner: Entry) -> Mapping[str, str]:
    """With no expression, the compiler is told only what differs from its defaults."""
    return winner.route if history.settings.expression or history.rules.sends_defaults else winner.route.changes


def _engine(history: History, winner: Entry, is_delivered: bool) -> str | None:
    saved, kept = history.settings.save_engine, CacheFolder(history.path).engine(winner.trial)
    # A later sweep may have saved its own engine under that name.
    with suppress(OSError):
        if is_delivered and saved and is_saved_at(saved, winner.trial):
            return str(saved)
    return str(kept) if kept.is_file() else None


def _engine_bytes(history: History, entry: Entry | None) -> int | None:
    """Where the trial does not record it, its engine may be at hand."""
    if entry is None or entry.trial.engine_bytes:
        return entry.trial.engine_bytes if entry else None
    folder = CacheFolder(history.path).engine_folder(entry.trial)
    with suppress(OSError):
        return sum((folder / name).stat().st_size for name in entry.trial.engine_files) or None
    return None


def _credits(history: History, result: Result) -> tuple[Credit, ...]:
    if result.verdict != "faster" or result.confirmed is None or not result.reproducible:
        return ()
    found = credit_changes(history, history.by_iter[result.confirmed.iter], result.confirmed)
    return tuple(Credit(each.changes, each.speedup, (each.low, each.high), each.status) for each in found)


def _contributions(history: History, winner: Entry, credits: Sequence[Credit]) -> dict[str, Contribution]:
    """The credits by knob, shared evenly within a group."""
    if not history.rules.credits_trimming:
        from tuner.store.migrations.first_contributions import fitted_contributions

        found = fitted_contributions(history, winner.route)
        return {name: Contribution(winner.route[name], each.speedup, each.measured) for name, each in found.items()}

    def was_tried_without(name: str) -> bool:
        return winner.route.with_changes({name: history.baseline[name]}) in history.entries

    return {
        name: Contribution(
            value, each.speedup ** (1 / len(each.changes)), len(each.changes) == 1 and was_tried_without(name)
        )
        for each in credits
        for name, value in each.changes.items()
    }
