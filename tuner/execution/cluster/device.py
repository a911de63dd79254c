"""Which device a worker computes on, and the lock that the workers on one device take turns with."""

import hashlib
import importlib
import os
import socket
import tempfile
from pathlib import Path

from filelock import BaseFileLock, FileLock

from tuner.core.errors import TunerError
from tuner.core.plain import Plain
from tuner.execution.worker import JobContext

VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible_name(index: int) -> str:
    """What CUDA_VISIBLE_DEVICES must be for a process to see only this process's GPU `index`."""
    if VISIBLE not in os.environ:
        return str(index)
    names = [name.strip() for name in os.environ[VISIBLE].split(",") if name.strip()]
    if index >= len(names):
        raise TunerError(
            f"There is no device {index}: {VISIBLE}={os.environ[VISIBLE]} lists {len(names)}, numbered from 0. "
            "Choose among those, or unset it."
        )
    return names[index]


def identify_gpu(request: Plain, place: JobContext) -> str:
    """A job, so that CUDA stays out of the worker. Numbers are a last resort: under Slurm every job's GPU is 0."""
    try:
        error, properties = importlib.import_module("cuda.bindings.runtime").cudaGetDeviceProperties(request["index"])
        if not error:
            return f"GPU {bytes(properties.uuid.bytes).hex()}"
    except (ImportError, RuntimeError, AttributeError):
        pass
    return f"GPU {visible_name(request['index'])}"


def identify_cpu() -> str:
    return f"CPU {sorted(os.sched_getaffinity(0))}" if hasattr(os, "sched_getaffinity") else "CPU"


def device_lock(device: str) -> BaseFileLock:
    """The host and the user are in its name because the temporary folder may be shared with others."""
    name = hashlib.sha256(f"{socket.gethostname()} {os.getuid()} {device}".encode()).hexdigest()[:16]
    return FileLock(Path(tempfile.gettempdir(), f"tuner-device-{name}.lock"), thread_local=False)
