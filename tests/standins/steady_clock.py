"""The real ONNX Runtime back end with a simulated clock, so that a sweep's verdict does not depend on the machine."""

from dataclasses import replace

from tuner.backends import BACKENDS
from tuner.backends.ort.backend import OnnxRuntimeBackend

REGISTRATION = replace(BACKENDS["onnxruntime"], factory=f"{__name__}:SteadyBackend", preload=(__name__,))
_FIXED_MS, _MS_PER_KIB = 40, 0.2
"""Slow enough that a few runs fill the default second of timing."""


class SteadyBackend(OnnxRuntimeBackend):
    """A run takes the longer, the more bytes its engine has."""

    def load(self, engine, quickly=False):
        loaded = super().load(engine, quickly=quickly)
        milliseconds = _FIXED_MS + _MS_PER_KIB * engine.stat().st_size / 1024
        loaded.time = lambda inputs, runs: [milliseconds] * runs
        return loaded
