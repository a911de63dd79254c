"""What the first release said that each of a winner's changes gains. Its caches still report these figures.

It had no trimming, and fitted the effects to all trials instead. The figures were not stored, and the search's own
model has moved on, so its method is kept here and must never change.
"""

import math
from collections.abc import Mapping

import numpy as np

from routes.effects import Contribution
from routes.route import Route
from tuner.store.history import History
from tuner.store.migrations.first_sparse_fit import Setting, sparse_slopes

_MAX_VARIANCE = 2.5
_MAX_ERROR = 0.03
_MAX_FITTED = 400
_BEYOND_NOISE = 0.08


def fitted_contributions(history: History, winner: Route) -> dict[str, Contribution]:
    times = {}
    for route, entry in history.entries.items():
        if not entry.failed and entry.trial.ratio:
            times[route] = entry.trial.ratio
    return contributions_from(times, winner)


def contributions_from(times: Mapping[Route, float], winner: Route) -> dict[str, Contribution]:
    if not winner.changes:
        return {}
    slopes = _slopes(times)
    by_changes = {frozenset(route.changes.items()): time for route, time in times.items()}
    whole = frozenset(winner.changes.items())
    found = {}
    for setting in winner.changes.items():
        speedup = math.exp(-slopes.get(setting, 0.0))
        without = whole - {setting}
        is_measured = whole in by_changes and without in by_changes
        if is_measured:
            # The winner's own time is a lucky one, so that one pair overrules all results only where knobs interact.
            direct = by_changes[without] / by_changes[whole]
            if abs(math.log(direct / speedup)) > _BEYOND_NOISE:
                speedup = direct
        found[setting[0]] = Contribution(speedup, is_measured)
    return found


def _slopes(times: Mapping[Route, float]) -> dict[Setting, float]:
    """Each value's effect on log time: by least squares where that is clear, and else from the sparse fit."""
    columns: dict[Setting, int] = {}
    for route in times:
        for setting in route.changes.items():
            columns.setdefault(setting, len(columns) + 1)
    if not columns:
        return {}
    design = np.zeros((len(times), 1 + len(columns)))
    design[:, 0] = 1
    for row, route in enumerate(times):
        design[row, [columns[setting] for setting in route.changes.items()]] = 1
    inverse = np.linalg.inv(design.T @ design + np.diag([0] + [1e-9] * len(columns)))
    log_times = np.log(list(times.values()))
    fitted = inverse @ (design.T @ log_times)
    slopes = dict(zip(columns, fitted[1:].tolist(), strict=True))

    variances = np.diag(inverse)
    misfit = np.sum((log_times - design @ fitted) ** 2) / max(1, len(times) - len(fitted))
    is_vague = misfit * variances > _MAX_ERROR**2
    if not is_vague.any() and variances.max() <= _MAX_VARIANCE:
        return slopes
    sparse = sparse_slopes(dict(list(times.items())[-_MAX_FITTED:]))
    clearer = sparse | _slopes_alone(times)
    for setting, column in columns.items():
        if variances[column] > _MAX_VARIANCE:
            slopes[setting] = sparse.get(setting, 0.0)
        elif is_vague[column] and setting in clearer:
            slopes[setting] = clearer[setting]
    return slopes


def _slopes_alone(times: Mapping[Route, float]) -> dict[Setting, float]:
    """Of the values that were tried with no other change."""
    defaults = [time for route, time in times.items() if not route.changes]
    slopes = {}
    for route, time in times.items():
        if defaults and len(route.changes) == 1:
            [setting] = route.changes.items()
            slopes[setting] = math.log(time / defaults[0])
    return slopes
