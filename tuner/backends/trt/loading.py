"""From a plan to an engine and its execution contexts."""

from pathlib import Path
from typing import Any

from tuner.backends.options import BackendOptions
from tuner.backends.trt.library import Library, Log
from tuner.core.errors import DeviceMemoryError, EngineError

_LOAD_ADVICE = {
    "HostCodeAllowed": "The engine holds host code. If you trust it, give load_engine version_compatible=True.",
    "Cannot find plugin": "Name the plugin's library: load_engine takes static_plugins and dynamic_plugins.",
}


def failure(what: str, log: Log, advice: str = "") -> EngineError:
    return (DeviceMemoryError if log.out_of_memory else EngineError)(f"{what}: {log.reason}.{advice}")


class LoadedPlan:
    """Owns a runtime and an engine. Its contexts must be dropped before it is closed.

    TensorRT frees an object with its last reference. An exception's traceback would keep a local variable, and so the
    device memory, just when the caller wants to try again with more room. So they are kept here.
    """

    def __init__(self, library: Library, settings: BackendOptions) -> None:
        self.library, self.settings = library, settings
        self.engine: Any = None
        self._runtimes: list[Any] = []
        self._runtime_configs: list[Any] = []

    def deserialise(self, path: Path) -> None:
        try:
            plan = path.read_bytes()
        except OSError as error:
            raise EngineError(f"Cannot read the engine {path}: {error.strerror}. Check the path.") from None
        self._start_runtime()
        with self.library.logging() as log:
            self.engine = self._runtimes[-1].deserialize_cuda_engine(plan)
        if self.engine is None:
            raise failure(f"{self.library.edition.title} cannot load {path}", log, log.advice(_LOAD_ADVICE))

    def prepare_to_run(self) -> None:
        if (profile := self.settings.use_profile) >= (count := self.engine.num_optimization_profiles):
            raise EngineError(f"The engine has no profile {profile}: it has {count}, numbered from 0.")

    def new_context(self) -> Any:
        with self.library.logging() as log:
            context = self._create_context()
        if context is None:
            raise failure(f"{self.library.edition.title} cannot make an execution context", log)
        return context

    def close(self) -> None:
        self._runtime_configs.clear()
        self.engine = None
        while self._runtimes:
            self._runtimes.pop()

    def _start_runtime(self) -> None:
        library, settings = self.library, self.settings
        with library.starting():
            runtime = library.trt.Runtime(library.logger)
        self._runtimes.append(runtime)
        if settings.version_compatible or settings.plugins_to_serialize:
            runtime.engine_host_code_allowed = True
        outside = [plugin for plugin in settings.dynamic_plugins if plugin not in settings.plugins_to_serialize]
        library.register_plugins(runtime, outside)

    def _create_context(self) -> Any:
        if not self.library.edition.is_rtx:
            return self.engine.create_execution_context()
        # By default RTX runs generic kernels while it compiles a shape's own, and those would be the ones timed.
        runtime_config = self.engine.create_runtime_config()
        eager = self.library.trt.DynamicShapesKernelSpecializationStrategy.EAGER
        runtime_config.dynamic_shapes_kernel_specialization_strategy = eager
        self._runtime_configs.append(runtime_config)
        return self.engine.create_execution_context(runtime_config)
