"""A stand-in for nvidia-ml-py."""

import types

import simulated_gpu as _gpu

NVML_CLOCK_SM = 1
_DEVICE = _gpu.DEVICE


class NVMLError(Exception):
    pass


def nvmlInit():
    if not _DEVICE.scenario.nvml:
        raise NVMLError("NVML Shared Library Not Found")


def nvmlDeviceGetHandleByPciBusId(pciBusId):
    if pciBusId != f"0000:{_DEVICE.current + 7:02x}:00.0":
        raise NVMLError("Not Found")
    return object()


def nvmlDeviceGetClockInfo(handle, type):
    assert type == NVML_CLOCK_SM
    return _DEVICE.scenario.clock_mhz


def nvmlDeviceGetCurrentClocksEventReasons(handle):
    return _DEVICE.scenario.throttle_bits


def nvmlDeviceGetComputeRunningProcesses(handle):
    """With the ids of a container's host, so none is the caller's own."""
    return [types.SimpleNamespace(pid=(1 << 30) + index) for index in range(1 + _DEVICE.scenario.other_processes)]
