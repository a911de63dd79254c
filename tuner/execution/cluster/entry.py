"""The way in, which works whether or not Dask is installed."""

from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.execution.cluster.request import ClusterRequest
from tuner.execution.protocol import Executor


def open_cluster(request: ClusterRequest, work: Path, progress: Progress) -> Executor:
    try:
        from tuner.execution.cluster.executor import ClusterExecutor

        return ClusterExecutor(request, work, progress)
    except ImportError as error:
        problem = f"{'--devices' if request.devices else '--scheduler'} needs Dask, which does not load: {error}"
        raise TunerError(f"{problem}. Install the tuner with its `cluster` extra.") from None
