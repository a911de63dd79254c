"""Putting the TensorRT and CUDA stand-ins of `trt/` in place of the real modules, here or in a `tuner` process."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import polygraphy.config
import pytest

FOLDER = Path(__file__).with_name("trt")
_REPLACED = ("tensorrt", "tensorrt_rtx", "cuda", "pynvml", "simulated_gpu")
_standins = {}
_homes = tempfile.TemporaryDirectory(prefix="standin-")


def _take(packages):
    names = [name for name in sys.modules if any(name == p or name.startswith(f"{p}.") for p in packages)]
    return {name: sys.modules.pop(name) for name in names}


class _CurrentTensorRt:
    def __getattr__(self, name):
        return getattr(sys.modules["tensorrt_rtx" if polygraphy.config.USE_TENSORRT_RTX else "tensorrt"], name)


def unbind_polygraphy():
    """Polygraphy binds itself to one TensorRT for the life of a process, and tests need several."""
    for name in ("config", "loader", "util"):
        importlib.import_module(f"polygraphy.backend.trt.{name}").trt = _CurrentTensorRt()


def _new_cache_home():
    """What a probe finds on one simulated machine must not reach another, or the user's own."""
    return tempfile.mkdtemp(dir=_homes.name)


@contextmanager
def simulated(**scenario):
    """Yields the simulated device. `scenario` holds fields of `simulated_gpu.Scenario`."""
    unbind_polygraphy()
    real = _take(_REPLACED)
    sys.modules.update(_standins)
    sys.path.insert(0, str(FOLDER))
    try:
        device = importlib.import_module("simulated_gpu").DEVICE
        device.reset(**scenario)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", _new_cache_home())
            yield device
    finally:
        sys.path.remove(str(FOLDER))
        _standins.update(_take(_REPLACED))
        sys.modules.update(real)


def variables(**scenario):
    """What leads another process to the stand-ins."""
    paths = [str(FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "PYTHONPATH": os.pathsep.join(paths),
        "STANDIN_GPU": json.dumps(scenario),
        "XDG_CACHE_HOME": _new_cache_home(),
    }


def environment(**scenario):
    return os.environ | variables(**scenario)


def run_tuner(arguments, folder, env=None):
    command = [sys.executable, "-m", "tuner", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)


def plan_header(path):
    """What the stand-in recorded of the build that made a plan."""
    return json.loads(path.read_bytes().split(b"\n", 2)[1])
