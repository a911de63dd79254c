"""A loaded TensorRT engine: running it, timing it and profiling it."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tuner.backends.options import BackendOptions
from tuner.backends.protocol import Layer
from tuner.backends.trt import inspector
from tuner.backends.trt.bindings import Bindings
from tuner.backends.trt.datatypes import dtype_name
from tuner.backends.trt.gpu import Gpu
from tuner.backends.trt.library import Library
from tuner.backends.trt.loading import LoadedPlan
from tuner.backends.trt.stopwatch import Stopwatch, time_together
from tuner.core.errors import EngineError
from tuner.core.shapes import is_dynamic
from tuner.core.tensors import Bounds, Interface, Profile, Tensors, TensorSpec


class _Execution:
    """A stream with a context and buffers of its own. `resources` frees them."""

    def __init__(self, plan: LoadedPlan, gpu: Gpu, resources: ExitStack) -> None:
        self.stream = gpu.call("cudaStreamCreate")
        resources.callback(gpu.release, "cudaStreamDestroy", self.stream)
        self.bindings = Bindings(plan, gpu, self.stream)
        resources.callback(self.bindings.close)
        self._stopwatch = Stopwatch(gpu, self.stream, self.bindings, plan.settings)
        resources.callback(self._stopwatch.close)
        resources.callback(gpu.release, "cudaStreamSynchronize", self.stream)
        self._timed_inputs: Tensors | None = None

    @property
    def fell_back(self) -> bool:
        return self._stopwatch.fell_back

    def bind(self, inputs: Mapping[str, NDArray[Any]]) -> None:
        self._timed_inputs = None
        self._stopwatch.drop_graph()
        self.bindings.bind(inputs)

    def stopwatch(self, inputs: Tensors) -> Stopwatch:
        if inputs is not self._timed_inputs:
            self.bind(inputs)
            self._stopwatch.prepare()
            self._timed_inputs = inputs
        return self._stopwatch


class TensorRtEngine:
    """A deserialised plan, with a context for each stream that it has been asked to use."""

    def __init__(self, library: Library, gpu: Gpu, settings: BackendOptions, path: Path) -> None:
        self._gpu, self._settings = gpu, settings
        self._lock = threading.Lock()
        self._plan = LoadedPlan(library, settings)
        with ExitStack() as resources:
            resources.callback(self._plan.close)
            self._plan.deserialise(path)
            self._plan.prepare_to_run()
            self._executions = [_Execution(self._plan, gpu, resources)]
            self._other_streams = resources.enter_context(ExitStack())
            resources.callback(gpu.release, "cudaSetDevice", gpu.index)
            self._release = weakref.finalize(self, resources.pop_all().close)

    @property
    def is_open(self) -> bool:
        return self._release.alive

    @property
    def method(self) -> str:
        settings = self._settings
        launch = "plain enqueues" if settings.no_cuda_graph else "a CUDA graph"
        if any(execution.fell_back for execution in self._executions):
            launch = "plain enqueues (the engine cannot be captured in a CUDA graph)"
        transfers = "included" if settings.include_data_transfers else "excluded"
        tf32 = "off" if settings.no_tf32 else "on"
        return f"CUDA events around {launch}, transfers {transfers}, TF32 {tf32} by default"

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        with self._in_use() as execution:
            # An engine may have written into its inputs, so each run starts from a fresh copy of them.
            execution.bind(inputs)
            execution.bindings.upload()
            execution.bindings.spoil_outputs()
            execution.bindings.run()
            return execution.bindings.fetch_outputs()

    def run_as_timed(self, inputs: Tensors) -> Tensors:
        """The outputs of the launch that `time` measures, which is a CUDA graph's where there is one."""
        with self._in_use() as execution:
            stopwatch = execution.stopwatch(inputs)
            execution.bindings.upload()
            execution.bindings.spoil_outputs()
            stopwatch.launch()
            return execution.bindings.fetch_outputs()

    def time(self, inputs: Tensors, runs: int) -> list[float]:
        with self._in_use() as execution:
            return execution.stopwatch(inputs).time(runs)

    def time_streams(self, inputs: Tensors, runs: int, streams: int) -> float:
        with self._in_use():
            try:
                while len(self._executions) < streams:
                    self._executions.append(_Execution(self._plan, self._gpu, self._other_streams))
                stopwatches = [execution.stopwatch(inputs) for execution in self._executions[:streams]]
            except EngineError:
                # Contexts that did not all fit must leave room for the first.
                del self._executions[1:]
                self._other_streams.close()
                raise
            return time_together(self._gpu, stopwatches, runs) / (runs * streams)

    def declared(self) -> tuple[Interface, tuple[Profile, ...]]:
        engine, trt = self._plan.engine, self._plan.library.trt
        inputs: list[TensorSpec] = []
        outputs: list[TensorSpec] = []
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            dims = tuple(None if size < 0 else size for size in engine.get_tensor_shape(name))
            dtype, is_shape = dtype_name(name, engine.get_tensor_dtype(name)), engine.is_shape_inference_io(name)
            (inputs if is_input else outputs).append(TensorSpec(name, dtype, dims, is_input and is_shape))

        def bounds(spec: TensorSpec, index: int) -> Bounds:
            if spec.is_shape:
                return Bounds(*map(tuple, engine.get_tensor_profile_values(index, spec.name)))
            return Bounds(*map(tuple, engine.get_tensor_profile_shape(spec.name, index)))

        dynamic = list(filter(is_dynamic, inputs))
        count = engine.num_optimization_profiles if dynamic else 0
        profiles = tuple({spec.name: bounds(spec, index) for spec in dynamic} for index in range(count))
        return Interface(tuple(inputs), tuple(outputs)), profiles

    def profile(self, inputs: Tensors, runs: int) -> list[Layer]:
        """The profiler stays with the context, so this engine is of no more use for timing."""
        self.run(inputs)
        trt = self._plan.library.trt
        times: list[defaultdict[str, float]] = []

        class Profiler(trt.IProfiler):  # type: ignore[misc,name-defined]
            """A layer inside a loop is reported once for each time round."""

            def report_layer_time(self, layer_name: str, ms: float) -> None:
                times[-1][layer_name] += ms

        with self._in_use() as execution:
            profiler = Profiler()
            execution.bindings.context.profiler = profiler
            for _ in range(runs):
                times.append(defaultdict(float))
                execution.bindings.run()
                self._gpu.call("cudaStreamSynchronize", execution.stream)
            layers = inspector.describe_layers(trt, self._plan.engine)
            return inspector.timed_layers(layers, times, self._plan.engine.num_optimization_profiles)

    def close(self) -> None:
        with self._lock:
            self._release()

    @contextmanager
    def _in_use(self) -> Iterator[_Execution]:
        with self._lock:
            if not self.is_open:
                raise EngineError("The engine is closed. Load it again.")
            self._gpu.select()
            try:
                yield self._executions[0]
            except BaseException:
                # Work that is still queued must not meet the next call's buffers.
                for execution in self._executions:
                    self._gpu.release("cudaStreamSynchronize", execution.stream)
                raise
