"""The files that settings name, and where they are once a folder has moved."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.core.flag_kinds import File
from tuner.measure.options import input_paths
from tuner.settings.forms import map_paths
from tuner.settings.table import FLAGS, Settings

_LIBRARIES = {"plugins": "plugin", "custom operators": "custom operators in", "lean runtime": "lean runtime"}
OUTPUTS = tuple(
    name for name, flag in FLAGS.items() if flag.writes and isinstance(flag.kind, File) and name != "tuning_cache_file"
)
"""The fields that name a file to write, but for the cache itself."""


def output_paths(settings: Settings) -> dict[str, Path]:
    """By flag."""
    paths = {}
    for name in OUTPUTS:
        path = getattr(settings, name)
        if path:
            paths[f"--{FLAGS[name].name}"] = path
    return paths


def paths_read(settings: Settings) -> list[Path]:
    """Every path in the settings that is not written to, so that a new flag's file is safe from the start."""
    paths = []

    def collect(path: Path) -> str:
        paths.append(path)
        return ""

    for name, flag in FLAGS.items():
        value = getattr(settings, name)
        if value and not flag.writes:
            flag.kind.write(value, collect)
    return paths


def follow_move(settings: Settings, old: Path, new: Path) -> Settings:
    """Settings that were stored in the folder `old` and have been found in `new`.

    An input is looked for in the same place relative to the folder, and then where it was. An output may not exist yet,
    so it moves if it lay among what moved.
    """
    if old == new:
        return settings

    def beside(path: Path) -> Path:
        return Path(os.path.normpath(new / os.path.relpath(path, old)))

    inputs = [path for paths in input_paths(settings).values() for path in paths]
    followed = {path for path in inputs if beside(path) != path and os.path.exists(beside(path))}
    root = Path(os.path.commonpath([old, *followed]))
    outputs: dict[str, Any] = {
        name: beside(path) for name in OUTPUTS if (path := getattr(settings, name)) and path.is_relative_to(root)
    }
    moved = map_paths(settings, lambda path: beside(path) if path in followed else path)
    return replace(moved, **outputs)


def code_to_load(settings: Settings) -> list[str]:
    """Whatever these settings make a worker execute, so that a file from somebody else can be seen to ask for it."""
    paths = input_paths(settings)
    code = [f"the {kind} {path}" for role, kind in _LIBRARIES.items() for path in dict.fromkeys(paths.get(role, ()))]
    if function := settings.accuracy_function:
        code.append(f"the accuracy function {function.file or function.module}:{function.function}")
    return code + ["the host code inside each engine"] * bool(settings.version_compatible)
