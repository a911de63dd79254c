"""The settings that have parts: shapes, profiles, sample files and accuracy rules."""

import math
import os
from collections.abc import Mapping
from typing import Any

from tuner.core.errors import TunerError, suggestion
from tuner.core.lists import split_pairs
from tuner.data.accuracy.table import ALGORITHMS
from tuner.data.options import FunctionName, OutputRule, ProfileText, TensorFile
from tuner.settings.kinds import Choice, Kind, Locate, Number, Spell, Switch, as_list, as_path, as_text

ALGORITHM = Choice(ALGORITHMS, {"cosine": "cos"})
EPSILON = Number("EPS", most=math.inf)


def fold(key: object) -> str:
    """A key without the case, dashes and underscores that people vary."""
    return str(key).strip().lower().replace("_", "").replace("-", "")


def _read_parts(value: Any, kinds: Mapping[str, Kind], locate: Locate) -> list[Any]:
    """The values of a small mapping, in the order of `kinds`, with None for those left out."""
    if not isinstance(value, Mapping):
        raise TunerError(f"takes entries with the keys {', '.join(kinds)}.")
    names = {fold(name): name for name in kinds}
    parts: dict[str, Any] = {}
    for key, item in value.items():
        name = names.get(fold(key))
        if name is None:
            raise TunerError(f"has no key {key!r}; it takes {', '.join(kinds)}.{suggestion(str(key), kinds)}")
        if name in parts:
            raise TunerError(f"has the key {name} twice. Keep one.")
        parts[name] = kinds[name].read(item, locate)
    return [parts.get(name) for name in kinds]


class ShapeText(Kind):
    """Kept as trtexec's text, since only the model can say whether it is right. YAML may give a mapping."""

    metavar = "NAME:1x3,..."
    repeatable = True

    def read(self, value: Any, locate: Locate) -> str:
        if isinstance(value, Mapping):
            value = [f"'{name}':{'x'.join(map(as_text, as_list(dims))) or 'scalar'}" for name, dims in value.items()]
        return ",".join(as_text(item) for item in as_list(value))


class TensorName(Kind):
    """The name of one of the model's inputs."""

    metavar = "INPUT"


class Profiles(Kind):
    """The shape flags of several profiles."""

    metavar = "N"
    repeatable = True
    keys = ("minShapes", "optShapes", "maxShapes")

    def read(self, value: Any, locate: Locate) -> tuple[ProfileText, ...]:
        kinds = dict.fromkeys(self.keys, ShapeText())
        return tuple(ProfileText(*_read_parts(item, kinds, locate)) for item in as_list(value))

    def write(self, value: tuple[ProfileText, ...], spell: Spell) -> list[dict[str, str]]:
        rows = [zip(self.keys, (profile.min, profile.opt, profile.max), strict=True) for profile in value]
        return [{key: text for key, text in row if text is not None} for row in rows]


class SampleFiles(Kind):
    """One entry for each use of the flag: trtexec's text, a mapping from name to path, or a list of bare paths."""

    metavar = "NAME:FILE,...|FILE|DIR"
    repeatable = True

    def read(self, value: Any, locate: Locate) -> tuple[tuple[TensorFile, ...], ...]:
        return tuple(
            tuple(TensorFile(name, as_path(path, locate)) for name, path in self._pairs(entry, locate))
            for entry in as_list(value)
        )

    @staticmethod
    def _pairs(entry: Any, locate: Locate) -> list[tuple[str | None, Any]]:
        if isinstance(entry, Mapping):
            return [(as_text(name), path) for name, path in entry.items()]
        if isinstance(entry, list | tuple):
            return [(None, path) for path in entry]
        if isinstance(entry, os.PathLike) or os.path.exists(as_path(entry, locate)):
            return [(None, entry)]
        pairs = split_pairs(as_text(entry))
        names = [name for name, _ in pairs]
        if len(names) > 1 and (None in names or len(set(names)) < len(names)):
            raise TunerError(f"takes one sample, as name:file,name:file, not {entry!r}. Repeat the flag for more.")
        return list(pairs)

    def write(self, value: tuple[tuple[TensorFile, ...], ...], spell: Spell) -> list[Any]:
        entries: list[Any] = []
        for files in value:
            paths = [spell(file.path) for file in files]
            if any(file.name is not None for file in files):
                entries.append({file.name: path for file, path in zip(files, paths, strict=True)})
            else:
                is_plain = len(paths) == 1 and split_pairs(paths[0].replace("'", ":").replace('"', ":")) == [
                    (None, paths[0])
                ]
                entries.append(paths[0] if is_plain else paths)
        return entries


class OutputRules(Kind):
    """A mapping from outputs to their own accuracy settings."""

    def read(self, value: Any, locate: Locate) -> tuple[OutputRule, ...]:
        if not isinstance(value, Mapping):
            raise TunerError("takes a mapping from output names to accuracyAlgorithm, accuracyThreshold or ignore.")
        kinds = {"accuracyAlgorithm": ALGORITHM, "accuracyThreshold": EPSILON, "ignore": Switch()}
        rules = []
        for name, entry in value.items():
            algorithm, threshold, ignore = _read_parts({"ignore": True} if entry == "ignore" else entry, kinds, locate)
            rules.append(OutputRule(as_text(name), algorithm, threshold, bool(ignore)))
        return tuple(rules)

    def write(self, value: tuple[OutputRule, ...], spell: Spell) -> dict[str, Any]:
        written = {}
        for rule in value:
            entry = {"accuracyAlgorithm": rule.algorithm, "accuracyThreshold": rule.threshold}
            written[rule.name] = {key: item for key, item in entry.items() if item is not None}
            written[rule.name] |= {"ignore": True} if rule.ignore else {}
        return written


class Function(Kind):
    """The name of a Python function."""

    metavar = "MODULE:FUNCTION"

    def read(self, value: Any, locate: Locate) -> FunctionName:
        source, _, function = as_text(value).rpartition(":")
        if source.endswith(".py") and function.isidentifier():
            return FunctionName(function, file=locate(source))
        if not all(part.isidentifier() for part in (*source.split("."), function)):
            raise TunerError(f"takes module:function or file.py:function, not {value!r}.")
        # A module beside the user is pinned to its file, so that a sweep resumes from any folder.
        beside = locate(source.replace(".", "/") + ".py")
        return FunctionName(function, file=beside) if os.path.isfile(beside) else FunctionName(function, module=source)

    def write(self, value: FunctionName, spell: Spell) -> str:
        return f"{spell(value.file) if value.file else value.module}:{value.function}"
