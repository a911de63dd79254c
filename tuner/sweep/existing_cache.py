"""What an existing cache means for this invocation: it is resumed, set aside, or a reason to refuse."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from routes.expression_edits import on_one_line
from tuner.core.errors import TunerError
from tuner.core.flag import Role
from tuner.core.plain import Plain
from tuner.core.text import shell_command
from tuner.data.accuracy.defaults import is_completion_of
from tuner.measure import fingerprint
from tuner.settings import Settings
from tuner.settings.forms import Given, write_settings
from tuner.store.folder import PREPARED
from tuner.store.history import History
from tuner.store.reading import EmptyCacheError, read_cache
from tuner.store.trtexec import check_continuable
from tuner.subject.kinds import kind_of, subject_name

SUFFIX = ".tuning.jsonl"
_OUR_MARK = b'"format_version"'
"""A key of our header that trtexec's lacks."""
_MAX_HEADER_BYTES = 1 << 25
_AFRESH = "start afresh with --overwrite or another --tuningCacheFile"


@dataclass(frozen=True)
class ExistingCache:
    """At most one of the three is set."""

    resumed: History | None = None
    imported: History | None = None
    is_finished: bool = False

    @property
    def continued(self) -> History | None:
        return self.resumed or self.imported


def cache_path(settings: Settings) -> Path:
    if settings.tuning_cache_file:
        return settings.tuning_cache_file.resolve()
    kind = kind_of(settings)
    if kind:
        subject = kind.named_in(settings)
        name = subject.stem if isinstance(subject, Path) else subject_name(settings)
        return Path(name + SUFFIX).resolve()
    if not settings.resume:
        raise TunerError("Say what to tune: --model FILE, --recording DIR, --workload NAME or --config FILE.")
    found = list(Path.cwd().glob("*" + SUFFIX))
    if not found:  # a sweep that ended while it was preparing has no cache yet
        found = [kept.parent.with_suffix("") for kept in Path.cwd().glob(f"*{SUFFIX}.engines/{PREPARED}")]
    if len(found) != 1:
        raise TunerError(f"There are {len(found)} tuning caches in this folder. Name one with --tuningCacheFile.")
    return found[0].resolve()


def foreign_history(path: Path, settings: Settings) -> History | None:
    """The cache, if trtexec wrote it and it is to be continued. The sweep then goes on in a file beside it."""
    if not (settings.resume and path.is_file()):
        return None
    with path.open("rb") as file:
        if _OUR_MARK in file.readline(_MAX_HEADER_BYTES):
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
        if history:
            return ExistingCache(resumed=history)
        if foreign is None and kind_of(settings) is None:
            raise TunerError(f"There is no sweep in {path} to continue. Check the path, or give the whole command.")
        return ExistingCache(imported=foreign)
    if history is None or settings.overwrite or not history.entries:
        return ExistingCache()
    if history.result is None:
        raise TunerError(
            f"{path} holds an unfinished sweep of {len(history.entries)} routes. "
            "Resume it with --continue, or discard it with --overwrite."
        )
    return ExistingCache(is_finished=True)


def _read(path: Path) -> History | None:
    if not path.exists():
        return None
    try:
        return read_cache(path)
    except EmptyCacheError:
        return None


def _starts_like_a_cache(path: Path) -> bool:
    with path.open("rb") as file:
        return _OUR_MARK in file.read(200)


def resumed_settings(history: History, given: Given) -> Settings:
    """The stored settings under this invocation's. Files may have moved: the fingerprint judges their content."""
    stored = history.settings
    merged = replace(stored, **given)
    if merged.backend == "auto":
        merged = replace(merged, backend=stored.backend)
    if (merged.devices or merged.scheduler) and "device" not in given:
        merged = replace(merged, device=None)
    if merged.tuning_search is None:
        merged = replace(merged, tuning_search=stored.tuning_search)
    if on_one_line(merged.tune_build_routes or "") == on_one_line(stored.tune_build_routes or ""):
        merged = replace(merged, tune_build_routes=stored.tune_build_routes)
    had_default_losses = stored.tune_precision and "accuracy_threshold" not in given
    if had_default_losses and is_completion_of(stored.outputs, merged.outputs):
        merged = replace(merged, outputs=stored.outputs)
    then = _defining(stored)
    now = _defining(merged)
    changed = [f"--{name}" for name in then | now if then.get(name) != now.get(name)]
    if changed:
        raise TunerError(
            f"Cannot continue {history.path} with a different {', '.join(changed)}. "
            f"Give only --continue, --tuningCacheFile, budgets and the timing effort, or {_AFRESH}."
        )
    return merged


def _defining(settings: Settings) -> Plain:
    """The settings that make a sweep what it is, with every path as the same word."""
    return write_settings(settings, lambda _: "file", [Role.SWEEP])


def check_fingerprint(history: History, now: fingerprint.Fingerprint, whole: bool) -> None:
    """Without `whole`, only the parts in `now` are compared."""
    then = history.header.fingerprint
    if not whole:
        then = {name: then[name] for name in now if name in then}
    changed = fingerprint.changes(then, now)
    if changed:
        raise TunerError(
            f"Cannot continue {history.path}, as these have changed: {'; '.join(changed)}. "
            f"Put them back, or {_AFRESH} (--warmStart can learn from this one)."
        )


def resume_command(path: Path, settings: Settings, more: Sequence[str] = ()) -> str:
    words = ["tuner", "run", "--continue", "--tuningCacheFile", str(path)]
    if settings.devices:
        words.append(f"--devices={','.join(map(str, settings.devices))}")
    if settings.scheduler:
        words.append(f"--scheduler={settings.scheduler}")
    if settings.retry_failed:
        words.append("--retryFailed")
    return shell_command([*words, *more])
