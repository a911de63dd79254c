"""Deciding what an existing cache means for this invocation: resume it, set it aside, or refuse."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from routes.route import Route
from tuner.core.errors import TunerError
from tuner.core.flag import Role
from tuner.core.text import shell_command
from tuner.measure import fingerprint
from tuner.settings import Settings
from tuner.settings.forms import Given, write_settings
from tuner.store.history import History
from tuner.store.reading import EmptyCacheError, read_cache
from tuner.store.rows import Prior
from tuner.store.trtexec import check_continuable

SUFFIX = ".tuning.jsonl"
MAX_PRIOR_ROUTES = 2000
_AFRESH = "start afresh with --overwrite or another --tuningCacheFile"


@dataclass(frozen=True)
class ExistingCache:
    """At most one of the three is set."""

    resumed: History | None = None
    imported: History | None = None
    is_finished: bool = False


def cache_path(settings: Settings) -> Path:
    if settings.tuning_cache_file:
        return settings.tuning_cache_file.resolve()
    file = settings.model or settings.load_engine
    if name := file.stem if file else settings.workload:
        return Path(Path(name).name + SUFFIX).resolve()
    if not settings.resume:
        raise TunerError("Say what to tune: --model FILE, --workload NAME or --config FILE.")
    found = list(Path.cwd().glob("*" + SUFFIX))
    if len(found) != 1:
        raise TunerError(f"There are {len(found)} tuning caches in this folder. Name one with --tuningCacheFile.")
    return found[0].resolve()


def foreign_history(path: Path, settings: Settings) -> History | None:
    """The cache, if trtexec wrote it and it is to be continued. The sweep then goes on in a file beside it."""
    if not (settings.resume and path.is_file()):
        return None
    with path.open("rb") as file:
        if b'"format_version"' in file.readline(1 << 25):
            return None
    history = _read(path)
    if history is None or not history.is_foreign:
        return None
    check_continuable(history)
    return history


def continuation_of(foreign: Path) -> Path:
    return foreign.with_name(foreign.name + SUFFIX)


def find_existing(path: Path, settings: Settings, foreign: History | None) -> ExistingCache:
    try:
        history = _read(path)
    except TunerError:
        if settings.overwrite and _starts_like_a_cache(path):
            return ExistingCache()
        raise
    if settings.resume:
        if history is None and foreign is None and not (settings.model or settings.workload):
            raise TunerError(f"There is no sweep in {path} to continue. Check the path, or give the whole command.")
        return ExistingCache(resumed=history, imported=None if history else foreign)
    if history is None or settings.overwrite or not history.entries:
        return ExistingCache()
    if history.result is None:
        raise TunerError(
            f"{path} holds an unfinished sweep of {len(history.entries)} routes. "
            "Resume it with --continue, or discard it with --overwrite."
        )
    return ExistingCache(is_finished=True)


def _read(path: Path) -> History | None:
    try:
        return read_cache(path) if path.exists() else None
    except EmptyCacheError:
        return None


def _starts_like_a_cache(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"format_version"' in file.read(200)


def resumed_settings(history: History, given: Given) -> Settings:
    """The stored settings under this invocation's. Files may have moved: the fingerprint judges their content."""
    stored = history.settings
    merged = replace(stored, **{name: value for name, value in given.items() if (name, value) != ("backend", "auto")})
    if (merged.devices or merged.scheduler) and "device" not in given:
        merged = replace(merged, device=None)
    if merged.tuning_search is None:
        merged = replace(merged, tuning_search=stored.tuning_search)
    if _tokens(merged.tune_build_routes) == _tokens(stored.tune_build_routes):
        merged = replace(merged, tune_build_routes=stored.tune_build_routes)
    then, now = (write_settings(each, lambda _: "file", [Role.SWEEP]) for each in (stored, merged))
    if changed := [f"--{name}" for name in then | now if then.get(name) != now.get(name)]:
        raise TunerError(
            f"Cannot continue {history.path} with a different {', '.join(changed)}. "
            f"Give only --continue, --tuningCacheFile and budgets, or {_AFRESH}."
        )
    return merged


def _tokens(expression: str | None) -> list[str]:
    return [word for line in (expression or "").splitlines() for word in line.partition("#")[0].split()]


def check_timed(history: History) -> None:
    """A report can show a route that worked and has no time, but a search cannot compare it."""
    for entry in () if history.settings.skip_inference else history.entries.values():
        if not entry.failed and entry.trial.ratio is None:
            raise TunerError(
                f"The tuning cache {history.path} is damaged: trial {entry.trial.iter} has no ratio. "
                "Delete its line to go on without it."
            )


def check_fingerprint(history: History, now: fingerprint.Fingerprint, whole: bool) -> None:
    """Without `whole`, only the parts in `now` are compared."""
    then = history.header.fingerprint
    if changed := fingerprint.changes(then if whole else {name: then[name] for name in now if name in then}, now):
        raise TunerError(
            f"Cannot continue {history.path}, as these have changed: {'; '.join(changed)}. "
            f"Put them back, or {_AFRESH} (--warmStart can learn from this one)."
        )


def prior_row(path: Path, settings: Settings | None = None) -> Prior:
    """It is stored in the new cache, so that resuming does not depend on the old one.

    Losses are shares of the ε in `settings`, where those give one that the old records can be judged by.
    """
    earlier = read_cache(path)
    if (
        settings
        and settings.accuracy_threshold is not None
        and (earlier.settings.accuracy_function or not settings.accuracy_function)
    ):
        rule = ("accuracy_algorithm", "accuracy_threshold", "accuracy_over", "accuracy_function")
        own = earlier.settings
        earlier.adjust(replace(own, **{name: getattr(settings, name) for name in rule}))
        try:
            earlier.check_recorded()
        except TunerError:
            earlier.adjust(own)
    results = [earlier.search_result(entry) for entry in earlier.entries.values()]
    if len(results) > MAX_PRIOR_ROUTES:
        results.sort(key=lambda result: (bool(result[0].changes), result[2] > 1, result[1] or float("inf")))
    return Prior(
        baseline=str(earlier.baseline),
        results=[(str(Route(route.changes)), time, share) for route, time, share in results[:MAX_PRIOR_ROUTES]],
    )


def resume_command(path: Path, settings: Settings, more: Sequence[str] = ()) -> str:
    place = [f"--devices={','.join(map(str, settings.devices))}"] if settings.devices else []
    place += [f"--scheduler={settings.scheduler}"] if settings.scheduler else []
    retry = ["--retryFailed"] if settings.retry_failed else []
    return shell_command(["tuner", "run", "--continue", "--tuningCacheFile", str(path), *place, *retry, *more])
