"""A GPU's clock, throttling and other users, from NVML."""

import importlib
from typing import Any

from tuner.backends.protocol import DeviceState
from tuner.backends.trt.gpu import Gpu
from tuner.core.errors import EngineError

# By the bits of nvmlClocksEventReasons. Idling, and clocks that a user has fixed, are not throttling.
THROTTLES = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x10: "sync boost",
    0x20: "temperature",
    0x40: "temperature",
    0x80: "power brake",
}


class Monitor:
    """Reads one GPU, and says nothing where nvidia-ml-py or the driver's library is absent."""

    def __init__(self, gpu: Gpu) -> None:
        self._handle: Any = None
        try:
            self._nvml: Any = importlib.import_module("pynvml")
        except ImportError:
            return
        try:
            self._nvml.nvmlInit()
            # NVML numbers the GPUs in another order than CUDA does, and ignores CUDA_VISIBLE_DEVICES.
            self._handle = self._nvml.nvmlDeviceGetHandleByPciBusId(gpu.bus_id)
        except (self._nvml.NVMLError, EngineError):
            return

    def read(self) -> DeviceState | None:
        nvml = self._nvml if self._handle is not None else None
        if nvml is None or (clock := self._ask(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM)) is None:
            return None
        bits = self._ask(nvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
        reasons = dict.fromkeys(reason for bit, reason in THROTTLES.items() if bits & bit)
        # This process is one of them. Its id cannot say which, since in a container NVML gives the host's ids.
        processes = self._ask(nvml.nvmlDeviceGetComputeRunningProcesses) or ()
        return DeviceState(float(clock), tuple(reasons), max(len(processes) - 1, 0))

    def _ask(self, function: Any, *arguments: object) -> Any:
        """Some GPUs, and some drivers, answer only part."""
        try:
            return function(self._handle, *arguments)
        except self._nvml.NVMLError:
            return None
