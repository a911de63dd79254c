"""A loaded TensorRT engine: running it and timing it."""

import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tuner.backends.options import BackendOptions
from tuner.backends.trt.bindings import Bindings, failure
from tuner.backends.trt.gpu import Gpu
from tuner.backends.trt.library import Library
from tuner.backends.trt.stopwatch import Stopwatch
from tuner.core.errors import EngineError
from tuner.core.tensors import Tensors

_LOAD_ADVICE = {
    "HostCodeAllowed": "The engine holds host code. If you trust it, give load_engine version_compatible=True.",
    "Cannot find plugin": "Name the plugin's library: load_engine takes static_plugins and dynamic_plugins.",
}


class TensorRtEngine:
    """A deserialised plan with its context and stream."""

    def __init__(self, library: Library, gpu: Gpu, settings: BackendOptions, path: Path) -> None:
        self._gpu, self._settings = gpu, settings
        self._lock = threading.Lock()
        self._timed_inputs: Tensors | None = None
        with ExitStack() as resources:
            self._stream = gpu.call("cudaStreamCreate")
            resources.callback(gpu.release, "cudaStreamDestroy", self._stream)
            # TensorRT frees an object with its last reference. An exception's traceback would keep a local
            # variable, and so the device memory, just when the caller wants to try again with more room.
            objects: dict[str, Any] = {}
            resources.callback(_drop_in_reverse, objects)
            _deserialise(library, settings, path, objects)
            self._bindings = Bindings(
                library, gpu, self._stream, objects["engine"], objects["context"], settings.use_profile
            )
            resources.callback(self._bindings.close)
            self._stopwatch = Stopwatch(gpu, self._stream, self._bindings, settings)
            resources.callback(self._stopwatch.close)
            resources.callback(gpu.release, "cudaStreamSynchronize", self._stream)
            resources.callback(gpu.release, "cudaSetDevice", gpu.index)
            self._release = weakref.finalize(self, resources.pop_all().close)

    @property
    def is_open(self) -> bool:
        return self._release.alive

    @property
    def method(self) -> str:
        settings = self._settings
        launch = "plain enqueues" if settings.no_cuda_graph else "a CUDA graph"
        if self._stopwatch.fell_back:
            launch = "plain enqueues (the engine cannot be captured in a CUDA graph)"
        transfers = "included" if settings.include_data_transfers else "excluded"
        tf32 = "off" if settings.no_tf32 else "on"
        return f"CUDA events around {launch}, transfers {transfers}, TF32 {tf32} by default"

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        with self._in_use():
            self._bind(inputs)
            self._bindings.upload()
            self._bindings.spoil_outputs()
            self._bindings.run()
            self._bindings.download()
            self._gpu.call("cudaStreamSynchronize", self._stream)
            return self._bindings.outputs()

    def time(self, inputs: Tensors, runs: int) -> list[float]:
        with self._in_use():
            if inputs is not self._timed_inputs:
                self._bind(inputs)
                self._stopwatch.prepare()
                self._timed_inputs = inputs
            return self._stopwatch.time(runs)

    def close(self) -> None:
        with self._lock:
            self._release()

    def _bind(self, inputs: Mapping[str, NDArray[Any]]) -> None:
        self._timed_inputs = None
        self._stopwatch.drop_graph()
        self._bindings.bind(inputs)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock:
            if not self.is_open:
                raise EngineError("The engine is closed. Load it again.")
            self._gpu.select()
            try:
                yield
            except BaseException:
                # Work that is still queued must not meet the next call's buffers.
                self._gpu.release("cudaStreamSynchronize", self._stream)
                raise


def _deserialise(library: Library, settings: BackendOptions, path: Path, objects: dict[str, Any]) -> None:
    """Puts a runtime, an engine and a context into `objects`."""
    trt, title = library.trt, library.edition.title
    try:
        plan = path.read_bytes()
    except OSError as error:
        raise EngineError(f"Cannot read the engine {path}: {error.strerror}. Check the path.") from None
    with library.starting():
        objects["runtime"] = trt.Runtime(library.logger)
    if settings.version_compatible or settings.plugins_to_serialize:
        objects["runtime"].engine_host_code_allowed = True
    outside = [plugin for plugin in settings.dynamic_plugins if plugin not in settings.plugins_to_serialize]
    library.register_plugins(objects["runtime"], outside)
    with library.logging() as log:
        objects["engine"] = objects["runtime"].deserialize_cuda_engine(plan)
        if objects["engine"] is None:
            raise failure(f"{title} cannot load {path}", log, log.advice(_LOAD_ADVICE))
        if settings.use_profile >= (count := objects["engine"].num_optimization_profiles):
            raise EngineError(f"The engine has no profile {settings.use_profile}: it has {count}, numbered from 0.")
        objects["context"] = _create_context(library, objects)
        if objects["context"] is None:
            raise failure(f"{title} cannot make an execution context", log)


def _create_context(library: Library, objects: dict[str, Any]) -> Any:
    if not library.edition.is_rtx:
        return objects["engine"].create_execution_context()
    # By default RTX runs generic kernels while it compiles a shape's own, and those would be the ones timed.
    objects["config"] = objects["engine"].create_runtime_config()
    eager = library.trt.DynamicShapesKernelSpecializationStrategy.EAGER
    objects["config"].dynamic_shapes_kernel_specialization_strategy = eager
    return objects["engine"].create_execution_context(objects["config"])


def _drop_in_reverse(objects: dict[str, Any]) -> None:
    while objects:
        objects.popitem()
