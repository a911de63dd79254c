"""What each knob did, read from the results of a sweep. All routes must share one baseline."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, count
from typing import TYPE_CHECKING, NamedTuple

from routes.route import Route

if TYPE_CHECKING:
    from routes.surrogate.times import TimeModel

Results = Iterable[tuple[Route, float | None, float]]
_MAX_VARIANCE = 2.5  # Of a least-squares effect, in measurements. A value tried once alone has 2.
_MAX_ERROR = 0.03
_MAX_FITTED = 400
_BEYOND_NOISE = 0.08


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
    columns: defaultdict[tuple[str, str], int] = defaultdict(count(1).__next__)
    cells = [list(map(columns.__getitem__, route.changes.items())) for route in times]
    if not columns:
        return []
    design = np.zeros((len(times), 1 + len(columns)))
    design[:, 0] = 1
    design[np.repeat(np.arange(len(cells)), list(map(len, cells))), np.fromiter(chain.from_iterable(cells), int)] = 1
    inverse = np.linalg.inv(design.T @ design + np.diag([0] + [1e-9] * len(columns)))
    log_times = np.log(list(times.values()))
    fitted = inverse @ (design.T @ log_times)
    slopes = dict(zip(columns, fitted[1:].tolist(), strict=True))
    # Where knobs interact, a few very slow routes would otherwise decide every effect.
    misfit = np.sum((log_times - design @ fitted) ** 2) / max(1, len(times) - len(fitted))
    is_vague = misfit * np.diag(inverse) > _MAX_ERROR**2
    if is_vague.any() or np.diag(inverse).max() > _MAX_VARIANCE:
        # Least squares would smear the effect of a value that was only tested in groups over its group.
        features, model = _sparse_fit(times)
        sparse = dict(zip(features, model.effects.tolist(), strict=True))
        slopes |= {one: slope for one, slope in (sparse | _slopes_alone(times)).items() if is_vague[columns[one]]}
        slopes |= {one: sparse.get(one, 0.0) for one, at in columns.items() if inverse[at, at] > _MAX_VARIANCE}
    trials = design.sum(axis=0)
    effects = [Effect(*setting, math.exp(-slopes[setting]), int(trials[at])) for setting, at in columns.items()]
    return sorted(effects, key=lambda effect: -effect.speedup)


def _slopes_alone(times: dict[Route, float]) -> dict[tuple[str, str], float]:
    """For values that were timed as the only change."""
    baseline = next((time for route, time in times.items() if not route.changes), None)
    alone = {one: time for route, time in times.items() if len(route.changes) == 1 for one in route.changes.items()}
    return {one: math.log(time / baseline) for one, time in alone.items()} if baseline else {}


def unexplained_scatter(results: Results) -> float:
    """The standard deviation of good routes' log times that single values do not explain. Some route must differ."""
    return _sparse_fit(_times(results))[1].unexplained_near_best


def _sparse_fit(times: dict[Route, float]) -> tuple[list[tuple[str, str]], "TimeModel"]:
    import numpy as np

    from routes.surrogate.encoding import Encoding
    from routes.surrogate.priors import hinted_priors
    from routes.surrogate.times import TimeModel

    times = dict(list(times.items())[-_MAX_FITTED:])
    choices: defaultdict[str, list[str]] = defaultdict(list)
    for name, value in chain.from_iterable(route.changes.items() for route in times):
        choices[name].append(value)
    encoding = Encoding(dict.fromkeys(choices, ""), choices)
    rows, log_times = encoding.rows(route.changes for route in times), np.log(list(times.values()))
    model = TimeModel(encoding, rows, log_times - log_times[0], np.zeros(len(rows)), hinted_priors(encoding, {}).time)
    return encoding.features, model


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
        speedup = estimates.get(setting, 1.0)
        if measured := whole in near and whole - {setting} in near:
            # The winner's own time is a lucky one, so that one pair overrules all results only where knobs interact.
            direct = near[whole - {setting}] / near[whole]
            speedup = direct if abs(math.log(direct / speedup)) > _BEYOND_NOISE else speedup
        found[setting[0]] = Contribution(speedup, measured)
    return found


def _times(results: Results) -> dict[Route, float]:
    return {route: time for route, time, _ in results if time is not None and 0 < time < math.inf}
