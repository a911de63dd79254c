"""The way in, which works whether or not Dask is installed."""

from pathlib import Path

from tuner.errors import TunerError
from tuner.progress import Progress
from tuner.settings import Settings
from tuner.workers.protocol import Executor


def open_cluster(settings: Settings, work: Path, progress: Progress) -> Executor:
    try:
        from tuner.cluster.executor import ClusterExecutor
    except ImportError as error:
        flag = "--devices" if settings.devices else "--scheduler"
        raise TunerError(
            f"{flag} needs Dask, which does not load: {error}. Install the tuner with its `cluster` extra."
        ) from None
    return ClusterExecutor(settings, work, progress)
