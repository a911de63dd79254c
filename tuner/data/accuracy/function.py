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
        if name.file:
            module = _run_file(name.file)
        else:
            module = importlib.import_module(name.module or "")
    except (Exception, SystemExit) as error:
        raise TunerError(
            f"Cannot load --accuracyFunction {label}: {_describe(error)}. Check its path and code."
        ) from None
    function = getattr(module, name.function, None)
    if not callable(function):
        hint = suggestion(name.function, [key for key, value in vars(module).items() if callable(value)])
        raise TunerError(f"--accuracyFunction {label} names no function.{hint or ' Check its name.'}")
    return AccuracyFunction(label, function)


def try_function(function: AccuracyFunction, references: Tensors, epsilon: float | None) -> None:
    """Refuse a function that breaks on a perfect route, or fails one."""
    try:
        loss = function({name: array.copy() for name, array in references.items()}, references)
    except EngineError as error:
        raise TunerError(
            f"{error}. It must take (outputs, references), two dicts of arrays, and give a loss."
        ) from None
    if epsilon is not None and not loss <= epsilon:
        raise TunerError(
            f"The accuracy function {function.label} gives {loss:.3g} for outputs that equal the reference, which is "
            f"above ε = {epsilon:g}. It must give a loss: lower is better."
        )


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
    """The error on one line, with its place in the user's code."""
    message = shorten(" ".join(str(error).split()), 300)
    text = f"{type(error).__name__}: {message}"
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename != __file__ and "importlib" not in frame.filename:
            return f"{text} ({Path(frame.filename).name}, line {frame.lineno})"
    return text
