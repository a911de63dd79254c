"""What each knob did, read from the results of a sweep. All routes must share one baseline."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from routes.route import Route

Results = Iterable[tuple[Route, float | None, float]]


class Effect(NamedTuple):
    """A value's estimated speed-up over the baseline's value, and the number of timed trials that had it."""

    knob: str
    value: str
    speedup: float
    trials: int


class Contribution(NamedTuple):
    """The winner's speed-up over itself without one change; `measured` where that route was timed."""

    speedup: float
    measured: bool


def knob_effects(results: Results) -> list[Effect]:
    """Every changed value that was timed, the most helpful first."""
    import numpy as np

    times = _times(results)
    trials: Counter[tuple[str, str]] = Counter()
    for route in times:
        trials.update(route.changes.items())
    if not trials:
        return []
    columns = {setting: column for column, setting in enumerate(trials, 1)}
    design = np.zeros((len(times), 1 + len(columns)))
    design[:, 0] = 1
    for row, route in zip(design, times, strict=True):
        row[list(map(columns.__getitem__, route.changes.items()))] = 1
    ridge = np.diag([0] + [1e-6] * len(columns))
    slopes = np.linalg.solve(design.T @ design + ridge, design.T @ np.log(list(times.values())))
    effects = [Effect(*setting, math.exp(-slopes[column]), trials[setting]) for setting, column in columns.items()]
    return sorted(effects, key=lambda effect: -effect.speedup)


def contributions(winner: Route, results: Results) -> dict[str, Contribution]:
    """What each of the winner's changes gives."""
    results = list(results)
    changes = winner.changes
    near = {
        frozenset(route.changes.items()): time
        for route, time in _times(results).items()
        if len(changes) - len(route.changes) in (0, 1)
    }
    estimates = {(effect.knob, effect.value): effect.speedup for effect in knob_effects(results)}
    whole = frozenset(changes.items())
    found = {}
    for setting in changes.items():
        if whole in near and whole - {setting} in near:
            found[setting[0]] = Contribution(near[whole - {setting}] / near[whole], measured=True)
        else:
            found[setting[0]] = Contribution(estimates.get(setting, 1.0), measured=False)
    return found


def _times(results: Results) -> dict[Route, float]:
    return {route: time for route, time, _ in results if time is not None and 0 < time < math.inf}
