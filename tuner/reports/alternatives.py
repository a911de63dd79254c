"""What another ε would buy or cost, from the routes that the search has already timed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context, Decimal

from tuner.backends.families import describe
from tuner.data.accuracy.bound import bounded
from tuner.data.accuracy.gate import Gate
from tuner.data.accuracy.table import LOSSES
from tuner.reports.ranking import Ranked, has_one_rule, pareto_front
from tuner.store.history import History

MAX_LOOSER, MAX_TIGHTER = 3, 2
_WORTH_OFFERING = 1.02
_CLEARLY_TIGHTER = 3
_MARKER = math.ulp(0.0)
"""An ε that nobody gives, which shows the outputs that follow the sweep's."""


@dataclass(frozen=True)
class Alternative:
    """The best route under another ε."""

    epsilon: float
    estimate: float | None
    """Its gain in the search, which has not been confirmed."""
    time_ms: float | None
    engine_bytes: int | None
    iter: int
    changes: str
    is_rough: bool = False
    """Its check was stopped early, so it may need a looser ε than this."""


def alternatives(history: History, routes: Sequence[Ranked]) -> list[Alternative]:
    """From the tightest to the loosest."""
    if not has_one_rule(history.gate):
        gate = history.gate_under(_MARKER)
        routes = [replace(each, worst=_epsilon_needed(gate, each)) for each in routes]
    front, epsilon = pareto_front(routes), history.gate.epsilon
    within = [each for each in front if each.passes]
    tighter: list[Ranked] = []
    loss = min(epsilon, _least_epsilon(within[-1])) if within else 0.0
    for each in reversed(within[:-1]):
        if _least_epsilon(each) < loss / _CLEARLY_TIGHTER and (each.speed or 0) > _WORTH_OFFERING:
            tighter.insert(0, each)
            loss = _least_epsilon(each)
    looser: dict[float, Ranked] = {}
    best = within[-1].speed or 0.0 if within else 0.0
    for each in front:
        if (each.worst or 0) <= epsilon or not _may_be_given(history.gate, _rounded_up(each)):
            continue
        if each.speed and each.speed > best * _WORTH_OFFERING:
            looser[_rounded_up(each)], best = each, each.speed
    steps = list(looser.values())
    return [
        Alternative(
            _rounded_up(each),
            each.speedup,
            each.trial.gpu_time,
            each.trial.engine_bytes,
            each.trial.iter,
            describe(each.route),
            is_rough=each.samples_not_run > 0,
        )
        for each in (*tighter[-MAX_TIGHTER:], *steps[:-1][: MAX_LOOSER - 1], *steps[-1:])
    ]


def _may_be_given(gate: Gate, epsilon: float) -> bool:
    """An ε that unrelated outputs could pass is refused, so it is not offered."""
    return gate.algorithm not in LOSSES or epsilon <= LOSSES[gate.algorithm].loosest


def _epsilon_needed(gate: Gate, route: Ranked) -> float | None:
    """None where no ε would admit it, as when it fails an output's own, or where no output follows the sweep's."""
    checked = route.trial.accuracy
    if checked is None or checked.overall.fault:
        return None
    judged = list(gate.judged(checked.overall))
    if checked.bound and route.loss_bound:
        judged += bounded(gate, checked.bound.limits)
    losses = []
    for each in judged:
        if each.epsilon == _MARKER and each.loss is not None and not math.isnan(each.loss):
            losses.append(each.loss)
        elif each.share > 1:
            return None
    return max(losses, default=None)


def _least_epsilon(route: Ranked) -> float:
    """A drop in accuracy can be negative, and ε cannot."""
    return max(0.0, route.worst or 0.0)


def _rounded_up(route: Ranked) -> float:
    return float(Context(2, ROUND_CEILING).plus(Decimal(repr(_least_epsilon(route)))))
