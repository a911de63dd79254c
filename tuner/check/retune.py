"""A short search after a regression, which starts from the recorded route and leaves the user's caches alone."""

import re
import tempfile
from dataclasses import fields, replace
from pathlib import Path

from routes import Knobs, RouteError, parse
from tuner.check.findings import Retuned
from tuner.core.progress import Progress
from tuner.settings.forms import Given
from tuner.store.route_file import RouteFile, read_route, write_route
from tuner.store.rows import Prior
from tuner.sweep.run import run_sweep

USUAL_TRIALS = 24
_BETWEEN_TERMS = re.compile(r"\s+(?=-[^\s=]+=)")


def retune(recorded: RouteFile, knobs: Knobs, overrides: Given, update: Path | None, progress: Progress) -> Retuned:
    """`update` is the route file to rewrite, which a result that is unconfirmed or timed under load never does."""
    expression = still_valid(recorded.settings.tune_build_routes, knobs, progress)
    settings = replace(recorded.settings, tune_build_routes=expression)
    progress.say("Tuning again, from the recorded route.")
    with tempfile.TemporaryDirectory(prefix="tuner-") as name:
        folder = Path(name).resolve()
        given = {field.name: getattr(settings, field.name) for field in fields(settings)} | {
            "tuning_search": "adaptive",
            "max_trials": USUAL_TRIALS,
            "tuning_cache_file": folder / "retune.jsonl",
            "save_route": folder / "route.yaml",
        }
        try:
            history = run_sweep(given | overrides, progress, _prior(recorded))
        except KeyboardInterrupt:
            progress.say("A retune's cache is temporary, so it cannot be resumed after all. Run the check again.")
            raise
        result = history.result
        assert result
        notes = history.notes_on(None if result.winner is None else history.by_iter[result.winner])
        if result.verdict == "failed":
            return Retuned(result.verdict, None, None, None, None, updated=False, notes=notes)
        found = replace(read_route(folder / "route.yaml"), settings=settings)
    under_load = found.measured.under_load
    update = None if result.verdict == "unconfirmed" or under_load else update
    if update:
        write_route(found, update)
    rule = found.gate.describe()
    return Retuned(
        result.verdict,
        str(found.route),
        result.speedup,
        result.confirmed.interval if result.confirmed else None,
        rule,
        updated=bool(update),
        under_load=under_load,
        notes=notes,
    )


def still_valid(expression: str | None, knobs: Knobs, progress: Progress) -> str | None:
    """The expression without the knobs and values that are gone. With nothing left, the default space is searched."""
    if expression is None or _parses(expression, knobs):
        return expression
    text = " ".join(line.partition("#")[0] for line in expression.replace("\ufeff", "").splitlines())
    kept = []
    for term in _BETWEEN_TERMS.split(text.strip()):
        name, _, listed = term.rpartition("=")
        values = [value for value in listed.strip("[]").split("|") if _parses(f"{name}={value}", knobs)]
        if _parses(term, knobs):
            kept.append(term)
        elif values:
            kept.append(f"{name}=[{'|'.join(values)}]")
            progress.note(f"{term} is now {kept[-1]}.")
        else:
            progress.note(f"{term} is left out of the search, as it is gone.")
    return " ".join(kept) or None


def _parses(expression: str, knobs: Knobs) -> bool:
    try:
        parse(expression, knobs)
    except RouteError:
        return False
    return True


def _prior(recorded: RouteFile) -> Prior:
    """The recorded route as the winner of an earlier sweep, which the search tries right after the default."""
    speedup = recorded.measured.speedup
    default: list[tuple[str, float | None, float]] = [("", 1.0, 0.0)] if speedup else []
    return Prior(baseline=str(recorded.default), results=[*default, (str(recorded.route), 1 / (speedup or 1), 0.0)])
