"""The back ends by name, each with its traits. No other layer asks which one is in use."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tuner.backends.options import BACKEND_NAMES, BackendOptions
from tuner.backends.ort.metadata import is_for_one_cpu
from tuner.backends.ort.options import FUSIONS, ORT, SESSION_KNOBS, THREADING
from tuner.backends.ort.usage import snippet
from tuner.backends.protocol import Backend
from tuner.backends.reference import use_custom_ops
from tuner.core.files import starts_with
from tuner.graph.wire_format import is_onnx_file

BUILDER = "-builder:"
"""The prefix of the knobs that set TensorRT's builder configuration."""


@dataclass(frozen=True)
class Registration:
    """A back end, and what can be known of it without importing it."""

    factory: str
    """The class, as module:name."""
    preload: tuple[str, ...] = ()
    """Modules worth importing once for all workers. None of them may start threads or touch a device."""
    knob_prefixes: tuple[str, ...] = ()
    """How the names of its knobs start, in lower case. Only TensorRT's native knobs have no prefix."""
    on_cpu: bool = False
    """Its device is the cores that a process may use, where other programs disturb timings. Otherwise it is a GPU."""
    gives_references: bool = False
    """References come from the same runtime, so inputs or sizes that defeat them would defeat every route too."""
    takes_any_shape: bool = False
    """Its engines run at any shape that the model takes, so they are built for no range of shapes."""
    builds_vary: bool = False
    """One route can give a faster or a slower engine each time."""
    load_knobs: tuple[str, ...] = ()
    """The knobs whose effect depends on what else the device is doing."""
    session_knobs: tuple[str, ...] = ()
    """How the names start of the knobs that take effect only where an engine is opened with its options."""
    lossless_settings: tuple[tuple[str, str], ...] = ()
    """The knobs, each with a value, that an engineer would set before lowering any precision."""
    usage: Callable[[str, Mapping[str, str]], str] | None = None
    """Gives the code that opens an engine of a route without this package."""
    is_engine: Callable[[Path], bool] = lambda path: False
    """Whether a file is one of its engines, which alone a path from a cache may replace."""
    opens: Callable[[Path], bool] | None = None
    """Whether a file is its to load, where that holds of more files than its own engines."""
    is_outdated: Callable[[Path], bool] = lambda path: False
    """Whether an engine that a sweep has kept must be built again before it is delivered."""

    def open(self, settings: BackendOptions) -> Backend:
        use_custom_ops(settings.custom_ops)  # references need them, whatever builds the engines
        backend: Backend = pkgutil.resolve_name(self.factory)(settings)
        return backend

    def load_knob(self, changes: Mapping[str, str]) -> str | None:
        """The first of these changes that load disturbs, as name=value."""
        if not any(name in changes for name in self.load_knobs):  # a route may have hundreds
            return None
        return next(f"{name}={value}" for name, value in changes.items() if name in self.load_knobs)


def _is_plan(path: Path) -> bool:
    return starts_with(path, b"ftrt", b"ptrt", b"vtrt")


def _is_rtx_plan(path: Path) -> bool:
    return starts_with(path, b"vtrt")


def _is_tensorrt_plan(path: Path) -> bool:
    return starts_with(path, b"ftrt", b"ptrt")


def _is_model(path: Path) -> bool:
    """One that starts with its IR version counts even if it is cut short, so that the runtime says what is wrong."""
    return starts_with(path, b"\x08") or is_onnx_file(path)


def _is_tuned_graph(path: Path) -> bool:
    """A model of the user's own is not an engine. An engine ends with its route, as metadata."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - (1 << 20)))
        return b"tuner.route" in file.read() and is_onnx_file(path)


_ORT, _TRT = "tuner.backends.ort.backend", "tuner.backends.trt.backend"
BACKENDS = {
    "tensorrt": Registration(
        f"{_TRT}:TensorRtBackend",
        knob_prefixes=(BUILDER,),
        builds_vary=True,
        is_engine=_is_plan,
        opens=_is_tensorrt_plan,
    ),
    "tensorrt-rtx": Registration(
        f"{_TRT}:TensorRtRtxBackend", knob_prefixes=(BUILDER,), is_engine=_is_plan, opens=_is_rtx_plan
    ),
    "onnxruntime": Registration(
        f"{_ORT}:OnnxRuntimeBackend",
        (_ORT,),
        knob_prefixes=(ORT,),
        on_cpu=True,
        gives_references=True,
        takes_any_shape=True,
        load_knobs=THREADING,
        session_knobs=SESSION_KNOBS,
        lossless_settings=((FUSIONS, "on"),),
        usage=snippet,
        is_outdated=is_for_one_cpu,
        is_engine=_is_tuned_graph,
        opens=_is_model,
    ),
}
BACKEND_NAMES.maps.insert(0, BACKENDS)


def traits_of(name: str) -> Registration:
    """`auto` has none yet."""
    return BACKENDS.get(name) or Registration("")
