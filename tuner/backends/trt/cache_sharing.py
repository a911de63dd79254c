"""Sharing a timing and compilation cache between routes, where a probe has shown that safe.

Everything here is kept in the user's cache folder, and losing it costs only time.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.backends.options import BackendOptions
from tuner.backends.trt.gpu import Gpu
from tuner.backends.trt.identity import digest
from tuner.backends.trt.library import Library, build_variables
from tuner.core.errors import TunerError
from tuner.core.files import check_writable, replacing, write_text
from tuner.core.own_packages import HOME
from tuner.core.plain import from_plain, to_json

MAX_IDLE_SECONDS = 24 * 3600
MAX_CACHE_BYTES = 256 << 20
MAX_PROBE_SECONDS = 600
# The probe's dozen builds take over a minute, which a smaller budget would not win back.
MIN_TRIALS_TO_PROBE, MIN_SECONDS_TO_PROBE = 20, 2 * MAX_PROBE_SECONDS
_VERDICT = "tactic-probe.json"
_PROBE = (
    "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)];"
    "from tuner.backends.trt.cache_probe import main; main()"
)


@dataclass(frozen=True)
class Verdict:
    """What the probe found on this machine."""

    is_safe: bool
    reason: str


def platform_folder(library: Library, gpu: Gpu) -> Path:
    """One for each TensorRT, GPU model, driver and set of variables that change a build."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "tuner", digest([library.trt.__version__, gpu.model, gpu.driver, build_variables()])[:16])


def read_verdict(folder: Path) -> Verdict | None:
    try:
        return from_plain(json.loads((folder / _VERDICT).read_bytes()), Verdict)
    except (OSError, ValueError):
        return None


def write_verdict(folder: Path, verdict: Verdict) -> None:
    write_text(folder / _VERDICT, to_json(verdict))


def sharing_folder(library: Library, gpu: Gpu | None, settings: BackendOptions) -> Path | None:
    """Where routes keep the cache that they share, if they may."""
    if gpu is None or not _could_share(library, settings):
        return None
    verdict = read_verdict(folder := platform_folder(library, gpu))
    return folder if verdict and verdict.is_safe else None


def probe_once(library: Library, gpu: Gpu | None, settings: BackendOptions) -> tuple[str, ...]:
    """The note on sharing."""
    if gpu is None or not _could_share(library, settings):
        return ()
    folder = platform_folder(library, gpu)
    if not read_verdict(folder) and _repays_probe(settings):
        try:
            check_writable(folder / _VERDICT, "the cache folder")
            _probe_apart(settings, folder)
        except (TunerError, OSError):
            return (f"Routes share no timing cache, since {folder.parent} cannot be written. Set XDG_CACHE_HOME.",)
    if not (verdict := read_verdict(folder)):
        return ()
    if verdict.is_safe:
        return ("Routes share a timing cache, which a probe has shown to be safe here.",)
    return (f"Routes share no timing cache, so they build more slowly: {verdict.reason}.",)


def _repays_probe(settings: BackendOptions) -> bool:
    """Only the default search is sure to be long enough, and only if no budget cuts it short."""
    budgets = (settings.max_trials, MIN_TRIALS_TO_PROBE), (settings.tuning_time_out, MIN_SECONDS_TO_PROBE)
    return not settings.expression and all(budget is None or budget >= least for budget, least in budgets)


def _could_share(library: Library, settings: BackendOptions) -> bool:
    is_single = settings.skip_inference or settings.set_build_route is not None
    has_cache_flag = settings.timing_cache_file or settings.no_builder_cache or settings.error_on_timing_cache_miss
    return not (library.edition.is_rtx or is_single or has_cache_flag)


def _probe_apart(settings: BackendOptions, folder: Path) -> None:
    """In a process of its own, so that a builder that crashes or hangs on it does not end the sweep."""
    command = [sys.executable, "-c", _PROBE, str(HOME)]
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command, input=to_json(settings), text=True, timeout=MAX_PROBE_SECONDS, check=False)
    if not read_verdict(folder):
        write_verdict(folder, Verdict(False, "the probe did not finish. `tuner doctor` tries it again"))


class SweepCache:
    """The cache that the routes of one model share, in a folder of its own.

    The default route empties the folder, so that no timing outlives its sweep. A route that has been built from the
    cache before starts afresh, since a rebuild is meant to show whether its kernels were only lucky.
    """

    def __init__(self, config: Any, folder: Path, settings_key: str, route_key: str | None) -> None:
        """`route_key` is None for the default route."""
        self._path, self._mark = folder / f"{settings_key}.timings", folder / f"{route_key or 'default'}.built"
        self._cache: Any = None
        data = b""
        with contextlib.suppress(OSError):
            for other in {mark.parent for mark in folder.parents[1].glob("*/*/*.built")}:
                if (other == folder and route_key is None) or time.time() - other.stat().st_mtime > MAX_IDLE_SECONDS:
                    shutil.rmtree(other, ignore_errors=True)
            if self._mark.exists():
                return
            data = self._path.read_bytes()
        cache = config.create_timing_cache(data)
        if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False) and len(data) < MAX_CACHE_BYTES:
            self._cache = cache

    def save(self) -> tuple[str, ...]:
        """Of two workers that save at once, one's timings are lost, which costs only time."""
        with contextlib.suppress(OSError, TunerError):
            if self._cache is not None:
                with replacing(self._path) as partial:
                    partial.write_bytes(self._cache.serialize())
            self._mark.touch()
        return ()
