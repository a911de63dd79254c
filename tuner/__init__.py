"""A build-route autotuner for TensorRT and ONNX Runtime. Only the names in `__all__` are public."""

import os

from tuner.api import load_engine, tune
from tuner.core.errors import TunerError

__all__ = ["TunerError", "load_engine", "tune"]

# ONNX Runtime reads this when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
