"""The flags that say which samples to use and how to judge the outputs, and how their values are read."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.backends.options import BackendOptions
from tuner.core.errors import TunerError
from tuner.core.flag import Role, flag
from tuner.core.flag_kinds import Choice, Kind, Locate, Number, Spell, Switch, as_list, as_path, as_text, read_parts
from tuner.core.lists import split_pairs
from tuner.core.shape_flags import ProfileText, ShapeText
from tuner.data.accuracy.table import ALGORITHMS, OVER

ALGORITHM = Choice(ALGORITHMS, {"cosine": "cos"})
EPSILON = Number("EPS", most=math.inf)
_ADJUST, _SHAPES = Role.ADJUSTABLE, ShapeText()


@dataclass(frozen=True)
class TensorFile:
    """A path in --loadInputs, --loadRefOutputs or --loadLabels."""

    name: str | None
    """None where the path was given bare: a folder, a file of named tensors, or the model's only tensor."""
    path: Path


@dataclass(frozen=True)
class OutputRule:
    """One output's own accuracy settings. None means the sweep's."""

    name: str
    """It may hold `*`."""
    algorithm: str | None = None
    threshold: float | None = None
    ignore: bool = False


@dataclass(frozen=True)
class FunctionName:
    """Where --accuracyFunction is to be found."""

    function: str
    module: str | None = None
    """An importable module, where it is not a file of the user's."""
    file: Path | None = None


class TensorName(Kind):
    """The name of one of the model's inputs."""

    metavar = "INPUT"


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
            algorithm, threshold, ignore = read_parts({"ignore": True} if entry == "ignore" else entry, kinds, locate)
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


# fmt: off
@dataclass(frozen=True, kw_only=True)
class DataOptions(BackendOptions):
    """Shapes, samples and ε."""

    shapes: str | None = flag("shapes", _SHAPES, "The input shapes to time.")
    min_shapes: str | None = flag("minShapes", _SHAPES, "The smallest shapes that the engine must take.")
    opt_shapes: str | None = flag("optShapes", _SHAPES, "The shapes to optimise for.")
    max_shapes: str | None = flag("maxShapes", _SHAPES, "The largest shapes that the engine must take.")
    load_inputs: tuple[tuple[TensorFile, ...], ...] = flag(
        "loadInputs", SampleFiles(), "One sample, or a folder of them. Repeatable.", ())
    load_ref_outputs: tuple[tuple[TensorFile, ...], ...] = flag(
        "loadRefOutputs", SampleFiles(), "The expected outputs of the n-th sample. Repeatable.", ())
    load_labels: tuple[tuple[TensorFile, ...], ...] = flag(
        "loadLabels", SampleFiles(), "The right answers, in order. ε is then the drop in accuracy.", ())

    accuracy_algorithm: str | None = flag(
        "accuracyAlgorithm", ALGORITHM,
        "How outputs are compared with their references. It needs an ε, unless --tunePrecision has a default one "
        "for it. Default: l0.", role=_ADJUST)
    accuracy_threshold: float | None = flag("accuracyThreshold", EPSILON,
                                            "ε: a route passes when loss ≤ ε. Default: as good as the default route, "
                                            "or with --tunePrecision, what suits each output.",
                                            role=_ADJUST)
    accuracy_over: str | None = flag(
        "accuracyOver", Choice(OVER),
        "How the samples' losses combine. Default: mean for top1, kl, detection and drop, else worst.", role=_ADJUST)
    accuracy_confidence: float = flag("accuracyConfidence", Number("P", most=0.999),
                                      "How sure a precision search must be that ε holds on fresh inputs. "
                                      "Default: 0.95. 0 judges the samples alone.", 0.95)
    held_out_samples: int | None = flag(
        "heldOutSamples", Number(whole=True),
        "How many samples to keep from the search, to bound the loss. Default: two thirds, in a precision search.")
    accuracy_mask: str | None = flag("accuracyMask", TensorName(),
                                     "The input that marks padding. Padded positions are not compared.")
    atol: float | None = flag("atol", Number("X"), "l0's absolute tolerance. Default: 1e-5.")
    rtol: float | None = flag("rtol", Number("X"), "l0's relative tolerance. Default: 1e-5.")
    accuracy_function: FunctionName | None = flag("accuracyFunction", Function(),
                                                  "A Python function that computes your own loss.")
    outputs: tuple[OutputRule, ...] = flag("outputs", OutputRules(), "Accuracy settings per output.", ())
# fmt: on

    @property
    def bounds_loss(self) -> bool:
        """Once prepared, a sweep's settings state how many samples it holds out."""
        return bool(self.accuracy_confidence and self.held_out_samples)

    @property
    def all_profiles(self) -> tuple[ProfileText, ...]:
        """At least one profile, whose bounds may all be missing."""
        return self.profiles or (ProfileText(self.min_shapes, self.opt_shapes, self.max_shapes),)
