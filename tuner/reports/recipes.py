"""The whole-model recipes that a sweep built, to set beside its winner."""

from dataclasses import dataclass

from tuner.store.history import History
from tuner.store.rows import Result


@dataclass(frozen=True)
class BuiltRecipe:
    """Its fields are JSON keys, so none may change."""

    name: str
    speedup: float | None
    """None where it did not run."""
    passes: bool
    iter: int
    status: str
    engine_bytes: int | None
    is_confirmed: bool
    """It was a finalist, so its speed-up is from fresh timings. Otherwise it is its trial's."""
    is_winner: bool


def built_recipes(history: History, result: Result) -> tuple[BuiltRecipe, ...]:
    fresh = {history.by_iter[finalist.iter].route: finalist.speedup for finalist in result.finalists}
    winner = None
    if result.winner is not None:
        winner = history.by_iter[result.winner].route
    found = []
    for route, recipe in history.recipes.items():
        entry = history.entries.get(route)
        if entry is None:
            continue
        trial = entry.trial
        speedup = history.speedup(entry)
        if history.settings.goal.of_size:  # the ratio is then one of sizes
            speedup = _timed_speedup(trial.gpu_time, trial.default_time)
        found.append(
            BuiltRecipe(
                name=recipe.name,
                speedup=fresh.get(route, speedup),
                passes=history.passes(entry),
                iter=trial.iter,
                status=history.status(entry),
                engine_bytes=trial.engine_bytes,
                is_confirmed=route in fresh,
                is_winner=route == winner,
            )
        )
    return tuple(found)


def _timed_speedup(time_ms: float | None, default_ms: float | None) -> float | None:
    if time_ms and default_ms:
        return default_ms / time_ms
    return None
