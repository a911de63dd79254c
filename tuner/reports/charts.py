"""The geometry of the page's charts, in percent of the plot, so that they fit any width without shrinking text."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from routes.effects import Effect
from tuner.reports.axes import LinearAxis, LossAxis, Ticks
from tuner.reports.ranking import Ranked
from tuner.reports.report import SweepReport

_CROWDED = 500
_SLOW = 0.8


@dataclass(frozen=True)
class Dot:
    """A route's place in a plot."""

    x: float
    y: float
    route: Ranked


@dataclass(frozen=True)
class Plot:
    """A scatter of routes."""

    x_ticks: Ticks
    y_ticks: Ticks
    dots: list[Dot]
    steps: list[tuple[float, float]]
    """The corners of a staircase."""
    level: float
    """Where the speed is 1."""
    is_crowded: bool
    limit: float | None = None
    """Where ε is."""


@dataclass(frozen=True)
class Bar:
    """The effect of one change, or of several that were only ever made together."""

    changes: tuple[str, ...]
    speedup: float
    trials: int
    passed: int
    zero: float
    end: float


def speed_against_loss(report: SweepReport) -> Plot | None:
    losses = {each: each.worst for each in report.routes if each.speed and each.worst is not None}
    if not losses:
        return None
    epsilon = report.history.gate.epsilon if report.has_one_rule else 1.0
    axis = LossAxis(losses.values(), epsilon)
    return _plot(report, losses, lambda each: axis.place(losses[each]), axis.ticks, report.front, axis.place(epsilon))


def best_so_far(report: SweepReport) -> Plot | None:
    timed = sorted((each for each in report.routes if each.speed), key=lambda each: each.position)
    if not timed:
        return None
    records: list[Ranked] = []
    for each in timed:
        if each.passes and (not records or (each.speed or 0) > (records[-1].speed or 0)):
            records.append(each)
    axis = LinearAxis(0, len(report.routes), least_step=1)
    return _plot(report, timed, lambda each: axis.place(each.position), axis.ticks, records)


def effect_bars(report: SweepReport) -> list[Bar]:
    """On a logarithmic scale, so that halving and doubling are as long as each other."""
    groups = _inseparable_effects(report)
    sizes = [sum(math.log(effect.speedup) for effect in effects) for effects in groups.values()]
    low, high = min([-0.02, *sizes]), max([0.02, *sizes])
    bars = []
    for (routes, effects), size in zip(groups.items(), sizes, strict=True):
        changes = tuple(f"{effect.knob}={effect.value}" for effect in effects)
        passed = sum(each.passes for each in routes)
        zero, end = 100 * -low / (high - low), 100 * (size - low) / (high - low)
        bars.append(Bar(changes, math.exp(size), len(routes), passed, zero, end))
    return sorted(bars, key=lambda bar: -abs(bar.end - bar.zero))


def _inseparable_effects(report: SweepReport) -> dict[tuple[Ranked, ...], list[Effect]]:
    """By the timed routes that had them. No timing can tell apart the changes that the very same routes had."""
    routes_at: list[list[Ranked]] = [[] for _ in report.all_changes]
    for each, places in report.places.items():
        if each.trial.ratio:
            for place in places:
                routes_at[place].append(each)
    routes_with = dict(zip(report.all_changes, routes_at, strict=True))
    groups: dict[tuple[Ranked, ...], list[Effect]] = {}
    for effect in report.effects:
        groups.setdefault(tuple(routes_with[effect.knob, effect.value]), []).append(effect)
    return groups


def _plot(
    report: SweepReport,
    routes: Iterable[Ranked],
    across: Callable[[Ranked], float],
    x_ticks: Ticks,
    staircase: list[Ranked],
    limit: float | None = None,
) -> Plot:
    speeds = {each: each.speed or 0.0 for each in routes}
    # Routes far too slow to matter sit on the bottom line, and leave the height to the others.
    floor = min(_SLOW, speeds.get(report.pick, 1) * 0.98) if report.pick else 0
    slowest = min(1, *speeds.values())
    axis = LinearAxis(max(floor, slowest * 0.98), max(1, *speeds.values()) * 1.02, "×")
    dots = {each: Dot(across(each), 100 - max(0, axis.place(speed)), each) for each, speed in speeds.items()}
    steps: list[tuple[float, float]] = []
    for dot in map(dots.__getitem__, staircase):
        steps += [(dot.x, steps[-1][1]), (dot.x, dot.y)] if steps else [(dot.x, dot.y)]
    steps += [(max(dot.x for dot in dots.values()), steps[-1][1])] if steps else []
    # Of the dots that would cover each other one is drawn, and the pick is drawn last.
    cell = 2 if len(dots) > _CROWDED else 1
    visible = {(dot.x // cell, dot.y // cell, dot.route.passes): dot for dot in reversed(dots.values())}
    drawn = [dot for dot in visible.values() if dot.route is not report.pick]
    drawn += [dots[report.pick]] if report.pick in dots else []
    y_ticks = [(100 - place, label) for place, label in axis.ticks]
    if axis.place(slowest) < -1e-6:
        y_ticks[0] = 100, "≤" + y_ticks[0][1]
    return Plot(x_ticks, y_ticks, drawn, steps, 100 - axis.place(1), len(drawn) > _CROWDED, limit)
