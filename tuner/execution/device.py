"""Which device a job computes on, and the lock through which all jobs of a machine take turns on it."""

import contextlib
import fcntl
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from tuner.core.errors import TunerError
from tuner.core.plain import Plain
from tuner.execution.worker import JobContext

VISIBLE = "CUDA_VISIBLE_DEVICES"
LOCK_DIR = "TUNER_LOCK_DIR"
DEFAULT_LOCK_DIR = "/tmp/tuner-locks"
"""Not under TMPDIR, which differs between users and between batch jobs."""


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


def identify_gpu(request: Plain, context: JobContext) -> str:
    """A job, so that CUDA stays out of its caller. Numbers are a last resort: under Slurm every job's GPU is 0."""
    with contextlib.suppress(ImportError, RuntimeError, AttributeError):
        error, properties = importlib.import_module("cuda.bindings.runtime").cudaGetDeviceProperties(request["index"])
        if not error:
            return f"GPU {bytes(properties.uuid.bytes).hex()}"
    return f"GPU {visible_name(request['index'])}"


def identify_cores() -> list[str]:
    """Each core is locked by itself, so that jobs exclude each other exactly where their cores overlap."""
    return [f"CPU {core}" for core in sorted(os.sched_getaffinity(0))] if hasattr(os, "sched_getaffinity") else ["CPU"]


def lock_folder() -> Path:
    return Path(os.environ.get(LOCK_DIR) or DEFAULT_LOCK_DIR)


@contextlib.contextmanager
def locked(devices: Sequence[str], pause: Callable[[str], None]) -> Iterator[list[int]]:
    """Hold these devices, and give the open lock files. `pause` is called for as long as one is taken, and may raise.

    A waiter holds the device's turnstile, so whoever has just had a turn cannot take the next one too. Everyone locks
    in the same order, which rules out deadlock. The kernel frees the locks of a process that dies.
    """
    folder = lock_folder()
    with contextlib.suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    with contextlib.ExitStack() as held:
        descriptors = []
        for device in sorted(devices):
            name = quote(device.replace(" ", "-"), safe="")
            with _flock(folder / f"{name}.next", device, pause):
                descriptors.append(held.enter_context(_flock(folder / f"{name}.lock", device, pause)))
        yield descriptors


@contextlib.contextmanager
def _flock(path: Path, device: str, pause: Callable[[str], None]) -> Iterator[int]:
    # Another user's file can be locked when open for reading, but in a sticky folder Linux refuses it to O_CREAT.
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o644)
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            pause(device)
        yield descriptor
    finally:
        os.close(descriptor)
