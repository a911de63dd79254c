"""The back ends by name. Each is imported only where it is used."""

import pkgutil
from dataclasses import dataclass

from tuner.backends.protocol import Backend
from tuner.settings import Settings


@dataclass(frozen=True)
class Registration:
    factory: str
    """The class, as module:name."""
    preload: tuple[str, ...] = ()
    """Modules worth importing once for all workers. None of them may start threads or touch a device."""

    def open(self, settings: Settings) -> Backend:
        backend: Backend = pkgutil.resolve_name(self.factory)(settings)
        return backend


BACKENDS = {
    "onnxruntime": Registration("tuner.backends.ort.backend:OnnxRuntimeBackend", ("tuner.backends.ort.backend",)),
    "tensorrt": Registration("tuner.backends.trt.backend:TensorRtBackend"),
    "tensorrt-rtx": Registration("tuner.backends.trt.backend:TensorRtRtxBackend"),
}
