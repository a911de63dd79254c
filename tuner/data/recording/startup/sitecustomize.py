"""Python runs this as it starts, since `tuner record` puts this folder first on PYTHONPATH.

It waits for the program to import ONNX Runtime, and only then loads the recorder.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every Python that the program starts
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_SESSIONS_MODULE = "onnxruntime.capi.onnxruntime_inference_collection"
_PACKAGE = "_tuner_recording"


class _RuntimeFinder:
    """Has the module of ONNX Runtime's sessions loaded as usual, and then watched."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _SESSIONS_MODULE:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_watch(module: ModuleType) -> None:
            execute(module)
            _load_hooks().watch(module)

        spec.loader.exec_module = execute_and_watch
        return spec


def _load_hooks() -> Any:
    """Under a name of their own, as this interpreter may lack the tuner or have another version of it."""
    start = os.path.join(os.path.dirname(_HERE), "__init__.py")
    spec: Any = importlib.util.spec_from_file_location(_PACKAGE, start)
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{_PACKAGE}.hooks")


def _run_hidden_sitecustomize() -> None:
    """The interpreter may have one of its own, which this file has displaced."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec: Any = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = importlib.util.module_from_spec(spec)
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _RuntimeFinder())
    _run_hidden_sitecustomize()
