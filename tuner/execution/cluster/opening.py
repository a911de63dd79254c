"""The way in, which works whether or not Dask is installed."""

from dataclasses import dataclass
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.execution.protocol import Executor


@dataclass(frozen=True)
class ClusterRequest:
    """Local workers on `devices`, or those of `scheduler`."""

    devices: tuple[int, ...]
    scheduler: str | None
    gpu: int | None
    """Which of its GPUs a worker computes on. None for its CPU."""
    inputs: set[str]
    """The user's files, which local workers read where they lie."""
    verbose: bool


def open_cluster(settings: ClusterRequest, work: Path, progress: Progress) -> Executor:
    try:
        from tuner.execution.cluster.executor import ClusterExecutor
    except ImportError as error:
        flag = "--devices" if settings.devices else "--scheduler"
        raise TunerError(
            f"{flag} needs Dask, which does not load: {error}. Install the tuner with its `cluster` extra."
        ) from None
    return ClusterExecutor(settings, work, progress)
