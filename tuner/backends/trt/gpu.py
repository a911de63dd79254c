"""The CUDA runtime, with its error tuples turned into exceptions."""

import importlib
from typing import Any

from tuner.backends.trt.library import one_line
from tuner.core.errors import DeviceMemoryError, EngineError, TunerError

_BUS_ID_BYTES = 32


class Gpu:
    """One device. Making it raises TunerError, saying why, where there is none to use."""

    def __init__(self, index: int) -> None:
        try:
            self.cuda: Any = importlib.import_module("cuda.bindings.runtime")
        except ImportError as error:
            raise TunerError(
                f"Running engines needs cuda-bindings, which does not load: {one_line(error)}. "
                "Run `pip install cuda-bindings`, or for CUDA 12 `pip install 'cuda-bindings<13'`."
            ) from None
        self.index = index
        count = self._count_devices()
        if index >= count:
            raise TunerError(f"There is no GPU {index}: CUDA sees {count}, numbered from 0. Choose another --device.")
        try:
            self.select()
        except DeviceMemoryError:
            raise
        except EngineError as error:
            raise TunerError(f"GPU {index} cannot be used. {error} Check it with nvidia-smi.") from None

    def _count_devices(self) -> int:
        codes = self.cuda.cudaError_t
        try:
            error, count = self.cuda.cudaGetDeviceCount()
        except RuntimeError as failure:
            raise TunerError(f"CUDA does not start: {one_line(failure)}. Check the driver with nvidia-smi.") from None
        if error == codes.cudaErrorInsufficientDriver:
            if self.driver:
                raise TunerError(
                    f"The NVIDIA driver ({self.driver}) is too old for cuda-bindings. "
                    "Update it or, for CUDA 12, install the tuner's tensorrt-cu12 or cuda12 extra in a new environment."
                )
            raise TunerError(
                "No NVIDIA driver was found. Install one (in a container, pass --gpus all), "
                "or tune for the CPU with --backend onnxruntime."
            )
        if error == codes.cudaErrorNoDevice:
            raise TunerError("The NVIDIA driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
        if error != codes.cudaSuccess:
            raise TunerError(f"CUDA does not start: {self._describe(error)}. Check the driver with nvidia-smi.")
        return int(count)

    @property
    def driver(self) -> str | None:
        _, version = self.cuda.cudaDriverGetVersion()
        return f"CUDA {version // 1000}.{version % 1000 // 10}" if version else None

    @property
    def model(self) -> str:
        return bytes(self.call("cudaGetDeviceProperties", self.index).name).split(b"\0")[0].decode(errors="replace")

    @property
    def bus_id(self) -> str:
        return bytes(self.call("cudaDeviceGetPCIBusId", _BUS_ID_BYTES, self.index)).split(b"\0")[0].decode()

    @property
    def persisting_cache_bytes(self) -> int:
        return int(self.call("cudaGetDeviceProperties", self.index).persistingL2CacheMaxSize)

    def select(self) -> None:
        """The current device belongs to the thread, so every entry point sets it."""
        self.call("cudaSetDevice", self.index)

    def call(self, function: str, *arguments: object) -> Any:
        """The function's result, if it has one."""
        error, *results = getattr(self.cuda, function)(*arguments)
        if error:
            self.cuda.cudaGetLastError()
            is_full = error == self.cuda.cudaError_t.cudaErrorMemoryAllocation
            raise (DeviceMemoryError if is_full else EngineError)(f"{function} failed: {self._describe(error)}.")
        return results[0] if results else None

    def release(self, function: str, handle: object) -> None:
        """After a kernel fault every call fails, and that must not hide the fault itself."""
        if getattr(self.cuda, function)(handle)[0]:
            self.cuda.cudaGetLastError()

    def _describe(self, error: Any) -> str:
        _, text = self.cuda.cudaGetErrorString(error)
        return f"{text.decode() if text else error.name} (CUDA error {int(error)})"


class Memory:
    """A block on the device, or pinned on the host, that grows on demand and loses its contents when it does."""

    def __init__(self, gpu: Gpu, on_host: bool, is_managed: bool = False) -> None:
        self._gpu = gpu
        self._allocate, self._free = ("cudaMallocHost", "cudaFreeHost") if on_host else ("cudaMalloc", "cudaFree")
        self._flags = [gpu.cuda.cudaMemAttachGlobal] if is_managed else []
        if is_managed:
            self._allocate = "cudaMallocManaged"
        self._size = 0
        self.address = 0

    def reserve(self, size: int) -> int:
        # TensorRT wants an address even for an empty tensor.
        size = max(size, 1)
        if size > self._size:
            self.close()
            self.address = int(self._gpu.call(self._allocate, size, *self._flags))
            self._size = size
        return self.address

    def close(self) -> None:
        if self.address:
            self._gpu.release(self._free, self.address)
        self.address = self._size = 0
