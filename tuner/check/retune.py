"""A short search after a regression, which starts from the recorded route and leaves the user's caches alone."""

import tempfile
from dataclasses import fields, replace
from pathlib import Path

from routes import Knobs
from routes.expression_edits import narrow
from tuner.check.findings import Retuned
from tuner.core.progress import Progress
from tuner.settings import Settings
from tuner.settings.forms import Given
from tuner.store.explanations import notes_on
from tuner.store.history import History
from tuner.store.route_file import RouteFile, read_route, write_route
from tuner.store.rows import Prior
from tuner.sweep.run import run_sweep

USUAL_TRIALS = 24


def retune(recorded: RouteFile, knobs: Knobs, overrides: Given, update: Path | None, progress: Progress) -> Retuned:
    """`update` is the route file to rewrite, which a result that is unconfirmed or timed under load never does."""
    expression = still_valid(recorded.settings.tune_build_routes, knobs, progress)
    settings = replace(recorded.settings, tune_build_routes=expression)
    progress.say("Tuning again, from the recorded route.")
    with tempfile.TemporaryDirectory(prefix="tuner-") as name:
        saved = Path(name).resolve() / "route.yaml"
        history = _search(settings, overrides, _prior(recorded), saved, progress)
        result = history.result
        assert result
        winner = None if result.winner is None else history.by_iter[result.winner]
        notes = notes_on(history, winner)
        if not saved.exists():
            return Retuned(result.verdict, None, None, None, None, updated=False, notes=notes, remarks=result.remarks)
        found = replace(read_route(saved), settings=settings)
    is_updated = False
    if update and result.verdict != "unconfirmed" and not found.measured.under_load:
        write_route(found, update)
        is_updated = True
    return Retuned(
        result.verdict,
        str(found.route),
        result.speedup,
        result.confirmed.interval if result.confirmed else None,
        found.gate.describe(),
        updated=is_updated,
        under_load=found.measured.under_load,
        notes=notes,
        remarks=result.remarks,
    )


def _search(settings: Settings, overrides: Given, prior: Prior, saved: Path, progress: Progress) -> History:
    """Its cache goes beside `saved`, the route file that it writes."""
    given = {field.name: getattr(settings, field.name) for field in fields(settings)}
    given["tuning_search"] = "adaptive"
    given["max_trials"] = USUAL_TRIALS
    given["tuning_cache_file"] = saved.with_name("retune.jsonl")
    given["save_route"] = saved
    try:
        return run_sweep(given | overrides, progress, prior)
    except KeyboardInterrupt:
        progress.say("A retune's cache is temporary, so it cannot be resumed after all. Run the check again.")
        raise


def still_valid(expression: str | None, knobs: Knobs, progress: Progress) -> str | None:
    """The expression without the knobs and values that are gone. With nothing left, the default space is searched."""
    if expression is None:
        return None
    narrowed = narrow(expression, knobs)
    for sentence in narrowed.sentences():
        progress.note(sentence)
    return narrowed.expression


def _prior(recorded: RouteFile) -> Prior:
    """The recorded route as the winner of an earlier sweep, which the search tries right after the default."""
    speedup = recorded.measured.speedup
    results: list[tuple[str, float | None, float]]
    if speedup:
        results = [("", 1.0, 0.0), (str(recorded.route), 1 / speedup, 0.0)]
    else:
        results = [(str(recorded.route), 1.0, 0.0)]
    return Prior(baseline=str(recorded.default), results=results)
