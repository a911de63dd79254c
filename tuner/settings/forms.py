"""Settings to and from the one plain form that YAML, caches, route files, jobs and `tune` share."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError, suggestion
from tuner.core.flag import Role
from tuner.core.flag_kinds import Locate, Spell, fold
from tuner.core.plain import Plain, to_plain
from tuner.settings.table import FLAGS, Settings

ALIASES = {"onnx": "model", "plugins": "static_plugins", "vc": "version_compatible", "streams": "inf_streams"}
_FIELDS = {fold(name): name for name in FLAGS} | {fold(flag.name): name for name, flag in FLAGS.items()} | ALIASES
_DEFAULTS = Settings()

Given = dict[str, Any]
"""The settings that someone gave, by field name, already read."""


def relative_to(folder: Path) -> Locate:
    def locate(text: str) -> Path:
        path = folder / os.path.expanduser(text)
        # Only the file system knows where ".." leads from a linked folder.
        return Path(os.path.realpath(path.parent), path.name) if ".." in path.parts[:-1] else path

    return locate


def field_of(key: object) -> str | None:
    return _FIELDS.get(fold(key))


def read_given(plain: Mapping[Any, Any], locate: Locate, prefix: str = "") -> Given:
    """`prefix` goes before a setting's name in errors: two dashes for a flag."""
    given: Given = {}
    for key, value in plain.items():
        name = field_of(key)
        if name is None:
            known = [flag.name for flag in FLAGS.values()]
            raise TunerError(f"Unknown setting {key!r}.{suggestion(str(key), known) or ' See `tuner run --help`.'}")
        flag = FLAGS[name]
        if name in given:
            raise TunerError(f"{prefix}{flag.name} is given twice. Keep one.")
        try:
            given[name] = getattr(_DEFAULTS, name) if value is None else flag.kind.read(value, locate)
        except TunerError as error:
            raise TunerError(f"{prefix}{flag.name} {error}") from None
    return given


def read_settings(plain: Mapping[Any, Any], folder: Path) -> Settings:
    return Settings(**read_given(plain, relative_to(folder)))


def write_settings(settings: Settings, spell: Spell = str, roles: Collection[Role] = tuple(Role)) -> Plain:
    """The settings that differ from their defaults, by flag name."""
    return {
        flag.name: to_plain(flag.kind.write(value, spell))
        for name, flag in FLAGS.items()
        if flag.role in roles and (value := getattr(settings, name)) != getattr(_DEFAULTS, name)
    }


def map_paths(settings: Settings, move: Callable[[Path], Path]) -> Settings:
    return read_settings(write_settings(settings, lambda path: str(move(path))), Path("/"))
