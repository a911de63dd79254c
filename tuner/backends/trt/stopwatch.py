"""Timing on the device with CUDA events, and with a CUDA graph where the engine can be captured."""

import statistics
from collections.abc import Sequence
from typing import Any

from tuner.backends.options import BackendOptions
from tuner.backends.trt.bindings import Bindings
from tuner.backends.trt.gpu import Gpu
from tuner.core.errors import DeviceMemoryError

_QUEUED_RUNS = 128
_TWO_TICKS_MS = 0.005


def between_ticks(times: list[float]) -> list[float]:
    """Gives the readings around the median their mean, which is finer than a tick. Stalls stay as they are.

    Events' times move in steps of up to 2 µs, so the plain medians of two equal 30 µs engines can be 7% apart.
    """
    middle = statistics.median_low(times)
    mean = statistics.fmean(time for time in times if abs(time - middle) <= _TWO_TICKS_MS)
    return [mean if abs(time - middle) <= _TWO_TICKS_MS else time for time in times]


class Stopwatch:
    """Times the runs of one context."""

    def __init__(self, gpu: Gpu, stream: Any, bindings: Bindings, settings: BackendOptions) -> None:
        self._gpu, self._stream, self._bindings, self._settings = gpu, stream, bindings, settings
        self._events: list[Any] = []
        self._graph: Any = None
        self.fell_back = False

    def prepare(self) -> None:
        """For inputs that have just been bound."""
        self._make_events(2)
        self._bindings.upload()
        # The first run initialises, which must stay out of both the graph and the timings.
        self._bindings.run()
        self._gpu.call("cudaStreamSynchronize", self._stream)
        if not self._settings.no_cuda_graph:
            self._graph = self._capture()
            self.fell_back = self._graph is None

    def _capture(self) -> Any:
        cuda, stream = self._gpu.cuda, self._stream
        # Only TensorRT-RTX can say beforehand.
        is_capturable = getattr(self._bindings.context, "is_stream_capturable", None)
        if is_capturable and not is_capturable(int(stream)):
            return None
        self._gpu.call("cudaStreamBeginCapture", stream, cuda.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
        try:
            enqueued = self._bindings.enqueue()
        finally:
            error, graph = cuda.cudaStreamEndCapture(stream)
        executable = None
        if not error:
            if enqueued:
                error, executable = cuda.cudaGraphInstantiate(graph, 0)
            self._gpu.release("cudaGraphDestroy", graph)
        cuda.cudaGetLastError()
        if error == cuda.cudaError_t.cudaErrorMemoryAllocation:
            # Falling back would time this engine in a slower way than the one beside it.
            raise DeviceMemoryError("The GPU has no memory left for a CUDA graph. Free some, or pass --noCudaGraph.")
        return None if error else executable

    def time(self, runs: int) -> list[float]:
        times: list[float] = []
        while len(times) < runs:
            times += self._time_queued(min(runs - len(times), _QUEUED_RUNS))
        return times and between_ticks(times)

    def _time_queued(self, runs: int) -> list[float]:
        self._make_events(2 * runs)
        # An untimed run takes back the caches from the other engine, and keeps the GPU from waiting on Python.
        self.launch()
        pairs = []
        for run in range(runs):
            start = self.record(2 * run)
            self.launch()
            pairs.append((start, self.record(2 * run + 1)))
        self._gpu.call("cudaEventSynchronize", pairs[-1][1])
        return [float(self._gpu.call("cudaEventElapsedTime", start, end)) for start, end in pairs]

    def _make_events(self, count: int) -> None:
        cuda = self._gpu.cuda
        flags = cuda.cudaEventBlockingSync if self._settings.no_spin_wait else cuda.cudaEventDefault
        while len(self._events) < count:
            self._events.append(self._gpu.call("cudaEventCreateWithFlags", flags))

    def record(self, index: int) -> Any:
        """Queues the event of that number."""
        self._gpu.call("cudaEventRecord", self._events[index], self._stream)
        return self._events[index]

    def launch(self) -> None:
        if self._settings.include_data_transfers:
            self._bindings.upload()
        if self._graph is None:
            self._bindings.run()
        else:
            self._gpu.call("cudaGraphLaunch", self._graph, self._stream)
        if self._settings.include_data_transfers:
            self._bindings.download()

    def drop_graph(self) -> None:
        """A graph holds the shapes and addresses that it was captured with."""
        if self._graph is not None:
            self._gpu.release("cudaGraphExecDestroy", self._graph)
            self._graph = None

    def close(self) -> None:
        self.drop_graph()
        while self._events:
            self._gpu.release("cudaEventDestroy", self._events.pop())


def time_together(gpu: Gpu, stopwatches: Sequence[Stopwatch], runs: int) -> float:
    """Milliseconds for every stream to do `runs` runs, side by side."""
    for stopwatch in stopwatches:
        stopwatch.launch()
    for event in [stopwatch.record(0) for stopwatch in stopwatches]:
        gpu.call("cudaEventSynchronize", event)
    # The streams are idle, so none of them can start before this.
    start = stopwatches[0].record(0)
    for _ in range(runs):
        for stopwatch in stopwatches:
            stopwatch.launch()
    ends = [stopwatch.record(1) for stopwatch in stopwatches]
    for end in ends:
        gpu.call("cudaEventSynchronize", end)
    return max(float(gpu.call("cudaEventElapsedTime", start, end)) for end in ends)
