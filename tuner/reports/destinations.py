"""Refusing to write a report over anything that a sweep reads or has made."""

import os
from collections.abc import Mapping
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.files import OverwriteGuard, check_writable
from tuner.measure.options import input_paths
from tuner.settings.paths import output_paths
from tuner.store.history import History

# The names that say a file is such a report, and how one that the tuner wrote starts.
_KINDS = {
    "--html": ((".html", ".htm"), b"<!doctype html>"),
    "--csv": ((".csv",), b"iter,status,"),
    "--junit": ((".xml",), b"<?xml "),
    "--markdown": ((".md", ".markdown"), b"## tuner check"),
}


def check_destinations(history: History, paths: Mapping[str, Path]) -> None:
    """`paths` are by flag."""
    guard = OverwriteGuard()
    guard.protect([history.path], "the tuning cache")
    for role, inputs in input_paths(history.settings).items():
        guard.protect(inputs, f"the sweep's {role}")
    for flag, path in output_paths(history.settings).items():
        guard.protect([path], f"the sweep's {flag}")
    check_reports(paths, guard)


def check_reports(paths: Mapping[str, Path], guard: OverwriteGuard) -> None:
    for flag, path in paths.items():
        guard.claim(flag, path)
        check_writable(path, flag)
        # Settings do not name weights or a folder's samples, and a flag with no value swallows the next file.
        if not _is_replaceable(Path(os.path.realpath(path)), flag):
            raise TunerError(f"{flag} {path} would replace a file that is not a report. Choose another path.")


def _is_replaceable(path: Path, flag: str) -> bool:
    suffixes, usual_start = _KINDS[flag]
    if path.suffix.lower() in suffixes or not path.exists():
        return True
    try:
        with path.open("rb") as file:
            return file.read(len(usual_start)) in (b"", usual_start)
    except OSError:
        return False
