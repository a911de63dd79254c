"""Refusing to write a report over anything that a sweep reads or has made."""

import os
from collections.abc import Mapping
from pathlib import Path

from tuner.cache.history import History
from tuner.errors import TunerError
from tuner.files import check_writable
from tuner.settings.paths import input_paths, output_paths

# The names that say a file is such a report, and how one that the tuner wrote starts.
_KINDS = {
    "--html": ((".html", ".htm"), b"<!doctype html>"),
    "--csv": ((".csv",), b"iter,status,"),
    "--junit": ((".xml",), b"<?xml "),
    "--markdown": ((".md", ".markdown"), b"## tuner check"),
}


def check_destinations(history: History, paths: Mapping[str, Path]) -> None:
    """`paths` are by flag."""
    taken = {os.path.realpath(history.path): "the tuning cache"}
    for role, inputs in input_paths(history.settings).items():
        taken |= {os.path.realpath(path): f"the sweep's {role}" for path in inputs}
    taken |= {os.path.realpath(path): f"the sweep's {flag}" for flag, path in output_paths(history.settings).items()}
    check_reports(paths, taken)


def check_reports(paths: Mapping[str, Path], spoken_for: Mapping[str, str]) -> None:
    """`spoken_for` says what each of some real paths is."""
    taken = dict(spoken_for)
    for flag, path in paths.items():
        real = os.path.realpath(path)
        if real in taken:
            raise TunerError(f"{flag} {path} would replace {taken[real]}. Choose another path.")
        check_writable(path, flag)
        # Settings do not name weights or a folder's samples, and a flag with no value swallows the next file.
        if not _is_replaceable(Path(real), flag):
            raise TunerError(f"{flag} {path} would replace a file that is not a report. Choose another path.")
        taken[real] = f"the file of {flag}"


def _is_replaceable(path: Path, flag: str) -> bool:
    suffixes, usual_start = _KINDS[flag]
    if path.suffix.lower() in suffixes or not path.exists():
        return True
    try:
        with path.open("rb") as file:
            return file.read(len(usual_start)) in (b"", usual_start)
    except OSError:
        return False
