"""The assumptions about TensorRT that `tuner doctor` tries, and what came of each."""

from pathlib import Path

from tuner.backends.protocol import Backend
from tuner.backends.trt.finding import Finding as Finding

EXAMINED_BACKENDS = ("tensorrt", "tensorrt-rtx")
ASSUMPTIONS = {
    "set-up": "TensorRT starts on this GPU",
    "outputs": "an engine gives right outputs",
    "route": "a route is applied",
    "bad value": "a bad value in a route is seen",
    "cache key": "a shared timing cache hides no knob",
    "graph capture": "a run can be captured in a CUDA graph",
    "event timing": "CUDA events time a run",
    "aliasing": "an input can be updated in place",
    "inspector": "the inspector and the profiler name ONNX nodes",
    "clocks": "NVML reports on the GPU",
}
"""The rest are tried only if the first holds."""


def try_assumption(name: str, backend: Backend, folder: Path) -> Finding:
    """In a worker, with a TensorRT back end and an empty folder."""
    from tuner.backends.trt.assumptions import examine
    from tuner.backends.trt.backend import TensorRtBackend

    assert isinstance(backend, TensorRtBackend)
    return examine(name, backend, folder)
