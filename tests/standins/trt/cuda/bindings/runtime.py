"""A stand-in for the CUDA runtime. Every call gives a tuple that starts with an error code, and none raises."""

import enum
import functools

import simulated_gpu as _gpu

_DEVICE = _gpu.DEVICE
_COPY_MS = 0.05

cudaEventDefault = 0
cudaEventBlockingSync = 1
cudaMemAttachGlobal = 1


class cudaError_t(enum.IntEnum):
    cudaSuccess = 0
    cudaErrorInvalidValue = 1
    cudaErrorMemoryAllocation = 2
    cudaErrorInsufficientDriver = 35
    cudaErrorNoDevice = 100
    cudaErrorInvalidDevice = 101
    cudaErrorInvalidResourceHandle = 400
    cudaErrorIllegalState = 401
    cudaErrorNotReady = 600
    cudaErrorIllegalAddress = 700
    cudaErrorStreamCaptureUnsupported = 900
    cudaErrorStreamCaptureInvalidated = 901


class cudaMemcpyKind(enum.IntEnum):
    cudaMemcpyHostToDevice = 1
    cudaMemcpyDeviceToHost = 2


class cudaStreamCaptureMode(enum.IntEnum):
    cudaStreamCaptureModeThreadLocal = 1


class cudaDeviceProp:
    name = b""
    major = property(lambda self: 12)
    minor = property(lambda self: 0)
    persistingL2CacheMaxSize = property(lambda self: 1 << 20)


class _Handle:
    """Like the real handles, it converts to an int and is not one."""

    def __init__(self, thing):
        self._value = _DEVICE.new_handle(thing)

    def __int__(self):
        return self._value


class _Event:
    def __init__(self, flags):
        self.flags, self.stream, self.stamp, self.is_done = flags, None, None, False


class _Graph(list):
    pass


class _Executable(list):
    pass


class _Error(Exception):
    pass


_E = cudaError_t


def _call(results=0, waits=False):
    def decorate(function):
        @functools.wraps(function)
        def call(*arguments):
            _DEVICE.host_ms += _gpu.CALL_MS
            try:
                _require(_DEVICE.scenario.driver >= 13000, _E.cudaErrorInsufficientDriver)
                _require(_DEVICE.scenario.devices, _E.cudaErrorNoDevice)
                _require(not (waits and _DEVICE.forbid_during_capture()), _E.cudaErrorStreamCaptureUnsupported)
                result = None if _DEVICE.faulted else function(*arguments)
                _require(not _DEVICE.faulted, _E.cudaErrorIllegalAddress)
            except (_Error, _gpu.Fault) as error:
                _DEVICE.last_error = error.args[0] if isinstance(error, _Error) else _E.cudaErrorInvalidValue
                return (_DEVICE.last_error, None)[: results + 1]
            return (_E.cudaSuccess, result)[: results + 1]

        return call

    return decorate


def _require(condition, error):
    if not condition:
        raise _Error(error)


def _find(handle, kind):
    thing = _DEVICE.find(handle, kind)
    _require(thing is not None, _E.cudaErrorInvalidResourceHandle)
    return thing


def _destroy(handle, kind):
    _find(handle, kind)
    del _DEVICE.handles[int(handle)]


def _wait_for_device():
    for stream in _DEVICE.streams:
        _DEVICE.drain(stream)


def cudaDriverGetVersion():
    return _E.cudaSuccess, _DEVICE.scenario.driver


def cudaGetLastError():
    error, _DEVICE.last_error = _DEVICE.last_error, 0
    return (_E(error),)


def cudaGetErrorString(error):
    texts = {2: "out of memory", 700: "an illegal memory access was encountered"}
    return _E.cudaSuccess, texts.get(error, error.name).encode()


@_call(results=1)
def cudaGetDeviceCount():
    return _DEVICE.scenario.devices


@_call()
def cudaSetDevice(device):
    _require(0 <= device < _DEVICE.scenario.devices, _E.cudaErrorInvalidDevice)
    _DEVICE.current = device


@_call(results=1)
def cudaGetDeviceProperties(device):
    _require(0 <= device < _DEVICE.scenario.devices, _E.cudaErrorInvalidDevice)
    properties = cudaDeviceProp()
    properties.name = _DEVICE.scenario.model.encode()
    return properties


@_call(results=1)
def cudaDeviceGetPCIBusId(length, device):
    return f"0000:{device + 7:02x}:00.0\0".encode().ljust(length)


@_call(results=1, waits=True)
def cudaMalloc(size):
    _require(_DEVICE.has_room(size), _E.cudaErrorMemoryAllocation)
    return _DEVICE.allocate(size) if size else 0


@_call(results=1, waits=True)
def cudaMallocManaged(size, flags):
    _require(size and flags == cudaMemAttachGlobal, _E.cudaErrorInvalidValue)
    return _DEVICE.allocate(size)


@_call(results=1, waits=True)
def cudaMallocHost(size):
    return _DEVICE.allocate_host(size) if size else 0


@_call(waits=True)
def cudaFree(devPtr):
    _require(devPtr in _DEVICE.device_blocks, _E.cudaErrorInvalidValue)
    _wait_for_device()
    _DEVICE.free(devPtr)


@_call(waits=True)
def cudaFreeHost(ptr):
    _require(ptr in _DEVICE.host_blocks, _E.cudaErrorInvalidValue)
    _wait_for_device()
    del _DEVICE.host_blocks[ptr]


@_call()
def cudaMemcpyAsync(dst, src, count, kind, stream):
    to_host = kind.value == cudaMemcpyKind.cudaMemcpyDeviceToHost

    def views():
        return _DEVICE.view(dst, count, on_host=to_host), _DEVICE.view(src, count, on_host=not to_host)

    def copy():
        target, source = views()
        target[:] = source

    views()
    _DEVICE.submit(_find(stream, _gpu.Stream), copy, _COPY_MS)


@_call()
def cudaMemsetAsync(devPtr, value, count, stream):
    def fill():
        _DEVICE.view(devPtr, count)[:] = bytes([value]) * count

    _DEVICE.view(devPtr, count)
    _DEVICE.submit(_find(stream, _gpu.Stream), fill)


@_call(results=1)
def cudaStreamCreate():
    return _Handle(_gpu.Stream())


@_call(waits=True)
def cudaStreamSynchronize(stream):
    _DEVICE.drain(_find(stream, _gpu.Stream))


@_call()
def cudaStreamDestroy(stream):
    _DEVICE.drain(_find(stream, _gpu.Stream))
    _destroy(stream, _gpu.Stream)


@_call()
def cudaStreamBeginCapture(stream, mode):
    stream = _find(stream, _gpu.Stream)
    _require(stream.captured is None and mode.value == 1, _E.cudaErrorIllegalState)
    stream.captured, stream.capture_is_broken = [], False


@_call(results=1)
def cudaStreamEndCapture(stream):
    stream = _find(stream, _gpu.Stream)
    captured, stream.captured = stream.captured, None
    _require(captured is not None, _E.cudaErrorIllegalState)
    _require(not stream.capture_is_broken and _DEVICE.scenario.graphs != "fail", _E.cudaErrorStreamCaptureInvalidated)
    return _Handle(_Graph([] if _DEVICE.scenario.graphs == "are empty" else captured))


@_call(results=1)
def cudaGraphInstantiate(graph, flags):
    _require(_DEVICE.has_room(_DEVICE.scenario.graph_bytes), _E.cudaErrorMemoryAllocation)
    return _Handle(_Executable(_find(graph, _Graph)))


@_call()
def cudaGraphLaunch(graphExec, stream):
    for work, milliseconds in _find(graphExec, _Executable):
        _DEVICE.submit(_find(stream, _gpu.Stream), work, milliseconds)


@_call()
def cudaGraphDestroy(graph):
    _destroy(graph, _Graph)


@_call()
def cudaGraphExecDestroy(graphExec):
    _destroy(graphExec, _Executable)


@_call(results=1)
def cudaEventCreateWithFlags(flags):
    return _Handle(_Event(flags))


@_call()
def cudaEventRecord(event, stream):
    event, stream = _find(event, _Event), _find(stream, _gpu.Stream)
    _DEVICE.submit(stream, lambda: setattr(event, "is_done", True))
    event.stream, event.stamp, event.is_done = stream, stream.busy_until, False


@_call(waits=True)
def cudaEventSynchronize(event):
    event = _find(event, _Event)
    if event.stream:
        _DEVICE.drain(event.stream, until=lambda: event.is_done)


@_call(results=1)
def cudaEventElapsedTime(start, end):
    start, end = _find(start, _Event), _find(end, _Event)
    _require(start.stream and end.stream, _E.cudaErrorInvalidResourceHandle)
    _require(start.is_done and end.is_done, _E.cudaErrorNotReady)
    if not _DEVICE.scenario.events_work:
        return 0.002
    if tick := _DEVICE.scenario.tick_ms:
        return (end.stamp // tick - start.stamp // tick) * tick
    return end.stamp - start.stamp


@_call()
def cudaEventDestroy(event):
    _destroy(event, _Event)
