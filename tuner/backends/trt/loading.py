"""From a plan to an engine and its execution contexts."""

from pathlib import Path
from typing import Any

from tuner.backends.options import BackendOptions
from tuner.backends.trt import options, releases
from tuner.backends.trt.library import Library, Log
from tuner.core.errors import DeviceMemoryError, EngineError, TunerError

_LOAD_ADVICE = {
    "HostCodeAllowed": (
        "The engine holds host code. If you trust it, pass --versionCompatible, or load_engine version_compatible=True."
    ),
    "Cannot find plugin": (
        "Name its library in --staticPlugins or --dynamicPlugins (for load_engine, static_plugins or dynamic_plugins)."
    ),
}
ALLOCATION_STRATEGIES = {"static": "STATIC", "profile": "ON_PROFILE_CHANGE", "runtime": "USER_MANAGED"}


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
        if self._lacks_weights():
            self._refit()
        if (budget := self.settings.weight_streaming_budget) is not None:
            self._stream_weights(budget)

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
        self._adopt(runtime)
        if settings.lean_dll_path:
            with library.logging() as log:
                runtime = runtime.load_runtime(str(settings.lean_dll_path))
            if runtime is None:
                raise TunerError(f"Cannot load --leanDLLPath {settings.lean_dll_path}: {log.reason}. Check the path.")
            self._adopt(runtime)
        outside = [plugin for plugin in settings.dynamic_plugins if plugin not in settings.plugins_to_serialize]
        library.register_plugins(runtime, outside)

    def _adopt(self, runtime: Any) -> None:
        trt, settings = self.library.trt, self.settings
        self._runtimes.append(runtime)
        if settings.version_compatible or settings.plugins_to_serialize:
            runtime.engine_host_code_allowed = True
        if settings.tempdir:
            runtime.temporary_directory = str(settings.tempdir)
        for name, is_allowed in options.tempfile_changes(settings.tempfile_controls).items():
            flags, bit = runtime.tempfile_control_flags, 1 << int(getattr(trt.TempfileControlFlag, name))
            runtime.tempfile_control_flags = flags | bit if is_allowed else flags & ~bit

    def _lacks_weights(self) -> bool:
        if not self.engine.refittable:
            return False
        if not releases.has(self.library.trt, releases.ENGINE_STATISTICS):
            # Such a release cannot say, and an engine without its weights would give wrong outputs.
            return self.settings.strips_weights or not self.settings.refit
        stripped = self.library.trt.EngineStat.STRIPPED_WEIGHTS_SIZE
        return self.settings.strips_weights or bool(self.engine.get_engine_stat(stripped) > 0)

    def _refit(self) -> None:
        library, trt, model = self.library, self.library.trt, self.settings.model
        if model is None:
            raise EngineError(
                "The engine was, or may have been, built without its weights. Refit it from its ONNX model first, "
                "as --loadEngine does when it is given --onnx."
            )
        with library.logging() as log:
            refitter = trt.Refitter(self.engine, library.logger)
            # The parser owns the weights until they have been copied.
            weights = trt.OnnxParserRefitter(refitter, library.logger)
            is_whole = weights.refit_from_file(str(model)) and refitter.refit_cuda_engine()
        del weights, refitter
        if not is_whole:
            raise failure(f"{library.edition.title} cannot refit the engine from {model}", log)

    def _stream_weights(self, budget: str) -> None:
        if not (streamable := self.engine.streamable_weights_size):
            return
        with self.library.logging() as log:
            if budget == options.AUTOMATIC_STREAMING:
                size = self.engine.get_weight_streaming_automatic_budget()
            else:
                size = options.streaming_budget(budget, streamable)
            self.engine.weight_streaming_budget_v2 = size
        if log.errors:
            raise failure("The engine refuses --weightStreamingBudget", log)

    def _create_context(self) -> Any:
        trt, name = self.library.trt, ALLOCATION_STRATEGIES[self.settings.allocation_strategy or "static"]
        strategy = getattr(trt.ExecutionContextAllocationStrategy, name)
        if not self.library.edition.is_rtx:
            return self.engine.create_execution_context(strategy)
        runtime_config = self.engine.create_runtime_config()
        runtime_config.set_execution_context_allocation_strategy(strategy)
        # By default RTX runs generic kernels while it compiles a shape's own, and those would be the ones timed.
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        runtime_config.dynamic_shapes_kernel_specialization_strategy = eager
        self._runtime_configs.append(runtime_config)
        return self.engine.create_execution_context(runtime_config)
