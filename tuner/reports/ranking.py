"""A sweep's routes in order of merit, and the front of those that nothing beats in both speed and loss."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from routes.route import Route
from tuner.data.accuracy.bound import limits_by_output, tightest
from tuner.data.accuracy.gate import Gate, Limit
from tuner.store.explanations import why_not
from tuner.store.history import Entry, History
from tuner.store.rows import Status, Trial


@dataclass(frozen=True, slots=True, eq=False)
class Ranked:
    """A route as a row of the report."""

    route: Route
    trial: Trial
    position: int
    """In the order that routes were first built, from 1."""
    status: Status
    passes: bool
    fits: bool
    """Within --maxEngineSize."""
    speedup: float | None
    """As the search measured it. None where the default has no time."""
    speed: float | None
    """The speed-up, or failing that the speed over the first route that ran."""
    loss: dict[str, float] | None
    worst: float | None
    """The largest loss, or the largest share of ε where outputs have rules of their own. Where the route
    has a bound, it is that.

    NaN fails under any ε, and infinity under any finite one.
    """
    reason: str | None

    @property
    def samples_not_run(self) -> int:
        """With any, its check was stopped once it could not pass, and its losses are those of the other samples."""
        return self.trial.accuracy.overall.not_run if self.trial.accuracy else 0

    loss_bound: dict[str, float] | None = None


def has_one_rule(gate: Gate) -> bool:
    return all(limit == Limit(gate.algorithm, gate.epsilon) for limit in gate.limits.values())


def rank(history: History) -> list[Ranked]:
    """Those that pass, then those that miss ε, each fastest first, and then the failures."""
    one_rule = has_one_rule(history.gate)
    routes = [_ranked(history, entry, at, one_rule) for at, entry in enumerate(history.entries.values(), 1)]
    return sorted(routes, key=lambda each: (not each.passes, -(each.speed or 0), each.status == "duplicate"))


def pareto_front(routes: Iterable[Ranked]) -> list[Ranked]:
    """From the most accurate to the fastest."""
    points = [(each.worst, -each.speed, each) for each in routes if each.speed and each.worst is not None and each.fits]
    front: list[Ranked] = []
    fastest = 0.0
    for _, negated, each in sorted((point for point in points if point[0] < math.inf), key=lambda point: point[:2]):
        if -negated > fastest:
            fastest = -negated
            front.append(each)
    return front


def _ranked(history: History, entry: Entry, position: int, one_rule: bool) -> Ranked:
    trial, passes, loss = entry.trial, history.passes(entry), history.loss(entry)
    speedup = history.speedup(entry)
    accuracy = trial.accuracy.overall if trial.accuracy else None
    if (accuracy and accuracy.fault) or (loss and any(map(math.isnan, loss.values()))):
        worst: float | None = math.nan
    elif accuracy and not passes and history.gate.fails_a_guard(accuracy):
        worst = math.inf
    elif accuracy and not one_rule:
        worst = history.gate.share(accuracy)
    else:
        worst = max(loss.values()) if loss else None
    bound = history.bound(entry)
    closest = tightest(history.gate, bound.limits) if bound else None
    if closest and worst is not None and not math.isnan(worst):
        worst = max(worst, closest.loss_or_nan if one_rule else closest.share)
    return Ranked(
        route=entry.route,
        trial=trial,
        position=position,
        status=history.status(entry),
        passes=passes,
        fits=history.size_share(trial) <= 1,
        speedup=speedup,
        speed=speedup or (1 / trial.ratio if trial.ratio else None),
        loss=loss,
        worst=worst,
        reason=None if passes else why_not(history, entry),
        loss_bound=limits_by_output(history.gate, bound) if bound else None,
    )
