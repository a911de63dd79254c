"""The way in, which works whether or not Dask is installed."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.core.text import shorten
from tuner.execution.protocol import Executor

_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class ClusterRequest:
    """Local workers on `devices`, or those of `scheduler`."""

    devices: tuple[int, ...]
    scheduler: str | None
    inputs: set[str]
    """The user's files, which local workers read in place, so that plugins and functions find their neighbours."""
    verbose: bool


def open_cluster(request: ClusterRequest, work: Path, progress: Progress) -> Executor:
    try:
        from tuner.execution.cluster.executor import ClusterExecutor

        return ClusterExecutor(request, work, progress)
    except ImportError as error:
        problem = f"{'--devices' if request.devices else '--scheduler'} needs Dask, which does not load: {error}"
        raise TunerError(f"{problem}. Install the tuner with its `cluster` extra.") from None


def connect(address: str, security: Any = None) -> Any:
    """A client. Without `security`, Dask's own settings give the certificates."""
    from dask import config
    from distributed import Client

    if not ((parts := re.fullmatch(r"(tcp://|tls://)?[^\s/]+:(\d{1,5})", address)) and 0 < int(parts[2]) < 1 << 16):
        raise TunerError(f"--scheduler takes an address such as tcp://host:8786 or tls://host:8786, not {address!r}.")
    timeout = config.get(setting := "distributed.comm.timeouts.connect")
    if timeout == config.get(setting, config=config.merge(*config.defaults)):
        timeout = _CONNECT_SECONDS  # Dask's half a minute is long to wait for news of a typing mistake
    try:
        return Client(address, set_as_default=False, direct_to_workers=False, security=security, timeout=timeout)
    except Exception as error:
        uses_tls = parts[1] == "tls://" or re.search("SSL|encryption", f"{error} {error.__cause__!r}")
        check = "Dask's settings under distributed.comm.tls" if uses_tls else "whether it needs tls://"
        problem = f"Cannot reach the Dask scheduler at {address} ({one_line(error.__cause__ or error)})"
        raise TunerError(f"{problem}. Check the address, that it is running, and {check}.") from None


def one_line(error: BaseException) -> str:
    """Without the repr of a connector, with which Dask opens its messages."""
    return shorten(" ".join(str(error).split()).rpartition(">: ")[2] or type(error).__name__, 300)
