"""The user's own loss: `f(outputs, references) -> float`."""

import importlib
import sys
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tuner.core.errors import EngineError, TunerError, suggestion
from tuner.core.tensors import Tensors
from tuner.core.text import shorten
from tuner.data.options import FunctionName

_MODULE_NAME = "_tuner_accuracy_function"


@dataclass(frozen=True)
class AccuracyFunction:
    """A loaded --accuracyFunction, whose errors become the route's."""

    label: str
    function: Callable[[Tensors, Tensors], object]

    def __call__(self, outputs: Tensors, references: Tensors) -> float:
        try:
            value = self.function(outputs, references)
            array = np.asarray(value)
        except (Exception, SystemExit) as error:
            raise EngineError(f"The accuracy function {self.label} raised {_describe(error)}") from None
        # True and False are refused, since a function that returns "it is close" would pass just the wrong routes.
        if array.size != 1 or array.dtype.kind not in "iuf":
            raise EngineError(
                f"The accuracy function {self.label} returned {shorten(repr(value), 60)}, not one number for the loss"
            )
        return float(array.item())


def load_function(name: FunctionName) -> AccuracyFunction:
    label = f"{name.file or name.module}:{name.function}"
    try:
        module = _run_file(name.file) if name.file else importlib.import_module(name.module or "")
    except (Exception, SystemExit) as error:
        raise TunerError(
            f"Cannot load --accuracyFunction {label}: {_describe(error)}. Check its path and code."
        ) from None
    function = getattr(module, name.function, None)
    if not callable(function):
        hint = suggestion(name.function, [key for key, value in vars(module).items() if callable(value)])
        raise TunerError(f"--accuracyFunction {label} names no function.{hint or ' Check its name.'}")
    return AccuracyFunction(label, function)


def try_function(function: AccuracyFunction, references: Tensors, epsilon: float | None) -> list[str]:
    """Refuse a function that breaks on a perfect route. Returns a note if it would fail one."""
    try:
        loss = function({name: array.copy() for name, array in references.items()}, references)
    except EngineError as error:
        raise TunerError(
            f"{error}. It must take (outputs, references), two dicts of arrays, and give a loss."
        ) from None
    if epsilon is None or loss <= epsilon:
        return []
    return ["The accuracy function fails outputs that equal the reference. It should give a loss: lower is better."]


def _run_file(path: Path) -> types.ModuleType:
    code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    module = sys.modules[_MODULE_NAME] = types.ModuleType(_MODULE_NAME)
    module.__file__ = str(path)
    # Last on the path, so that the file can import its neighbours and they cannot hide a package.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(code, vars(module))
    return module


def _describe(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if frame.filename != __file__ and "importlib" not in frame.filename]
    place = f" ({Path(theirs[0].filename).name}, line {theirs[0].lineno})" if theirs else ""
    return f"{type(error).__name__}: {shorten(' '.join(str(error).split()), 300)}{place}"
