"""Refusing to write a report over anything that a sweep reads or has made."""

import os
from collections.abc import Mapping
from pathlib import Path

from tuner.cache.history import History
from tuner.errors import TunerError
from tuner.files import check_writable
from tuner.settings.paths import input_paths, output_paths

_SUFFIXES = (".html", ".htm", ".csv")
_STARTS = (b"<!doctype html>", b"iter,status,")


def check_destinations(history: History, paths: Mapping[str, Path]) -> None:
    """`paths` are by flag."""
    taken = {os.path.realpath(history.path): "the tuning cache"}
    for role, inputs in input_paths(history.settings).items():
        taken |= {os.path.realpath(path): f"the sweep's {role}" for path in inputs}
    taken |= {os.path.realpath(path): f"the sweep's {flag}" for flag, path in output_paths(history.settings).items()}
    for flag, path in paths.items():
        real = os.path.realpath(path)
        if real in taken:
            raise TunerError(f"{flag} {path} would replace {taken[real]}. Choose another path.")
        check_writable(path, flag)
        # A cache does not name weight files, kept engines, a folder's samples or a configuration file.
        if not _is_replaceable(Path(real)):
            raise TunerError(f"{flag} {path} would replace a file that is not a report. Choose another path.")
        taken[real] = f"the file of {flag}"


def _is_replaceable(path: Path) -> bool:
    if path.suffix.lower() in _SUFFIXES or not path.exists():
        return True
    with path.open("rb") as file:
        start = file.read(32)
    return not start or start.startswith(_STARTS)
