"""The back ends by name, each with its traits. No other layer asks which one is in use."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tuner.backends.options import BackendOptions
from tuner.backends.ort.options import THREADING
from tuner.backends.ort.usage import snippet
from tuner.backends.protocol import Backend


@dataclass(frozen=True)
class Registration:
    """A back end, and what can be known of it without importing it."""

    factory: str
    """The class, as module:name."""
    preload: tuple[str, ...] = ()
    """Modules worth importing once for all workers. None of them may start threads or touch a device."""
    on_cpu: bool = False
    """Its device is the cores that a process may use, where other programs disturb timings. Otherwise it is a GPU."""
    builds_vary: bool = False
    """One route can give a faster or a slower engine each time."""
    load_knobs: tuple[str, ...] = ()
    """The knobs whose effect depends on what else the device is doing."""
    usage: Callable[[str, Mapping[str, str]], str] | None = None
    """Gives the code that opens an engine of a route without this package."""

    def open(self, settings: BackendOptions) -> Backend:
        backend: Backend = pkgutil.resolve_name(self.factory)(settings)
        return backend

    def load_knob(self, changes: Mapping[str, str]) -> str | None:
        """The first of these changes that load disturbs, as name=value."""
        return next((f"{name}={value}" for name, value in changes.items() if name in self.load_knobs), None)


_ORT, _TRT = "tuner.backends.ort.backend", "tuner.backends.trt.backend"
BACKENDS = {
    "tensorrt": Registration(f"{_TRT}:TensorRtBackend", builds_vary=True),
    "tensorrt-rtx": Registration(f"{_TRT}:TensorRtRtxBackend"),
    "onnxruntime": Registration(
        f"{_ORT}:OnnxRuntimeBackend", (_ORT,), on_cpu=True, load_knobs=THREADING, usage=snippet
    ),
}
