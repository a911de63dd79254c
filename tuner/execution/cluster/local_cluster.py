"""The cluster behind --devices: a scheduler, and a nanny for each GPU, on loopback and behind throwaway certificates.

It has a process of its own, because nannies change their parent's environment and import its main script again.
"""

import asyncio
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import dask
from distributed import Nanny, Scheduler, Security

from tuner.core.errors import TunerError
from tuner.core.own_packages import HOME
from tuner.execution.cluster.request import ClusterRequest
from tuner.execution.device import VISIBLE, visible_name

# Given "tls" without the slashes, a worker asks the routing table for its address even though it has a host.
_LOOPBACK = {"host": "127.0.0.1", "protocol": "tls://", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
_DASK_SETTINGS: dict[str, Any] = {
    "scheduler.http.routes": [],
    "scheduler.idle-timeout": None,
    "scheduler.no-workers-timeout": None,
    "nanny.pre-spawn-environ": {},  # or builds would get OMP_NUM_THREADS=1
    "worker.http.routes": [],
    "worker.preload": ["def dask_setup(worker): worker.http_server.stop()"],  # TLS does not cover that port
    "worker.lifetime.duration": None,
    "worker.profile.enabled": False,  # this and the tick would wake many times a second beside a timing
    "admin.tick.interval": "500ms",
}
_START = f"import sys; sys.path[0] = sys.argv[1]; import asyncio, {__name__} as own; asyncio.run(own.serve())"


@contextlib.contextmanager
def local_cluster(request: ClusterRequest, work: Path) -> Iterator[tuple[str, Any]]:
    """Its address and credentials. It ends when its standard input closes, so it cannot outlive the tuner."""
    workers = [{"name": f"device {index}", "env": {VISIBLE: visible_name(index)}} for index in request.devices]
    security, log = Security.temporary(), work / "cluster.log"
    command = [sys.executable, "-Wignore:resource_tracker", "-c", _START, str(HOME)]
    with log.open("wb") as file:
        errors = None if request.verbose else file
        process = Popen(command, bufsize=0, stdin=PIPE, stdout=PIPE, stderr=errors, start_new_session=True)
    with process:
        assert process.stdin and process.stdout
        keys = {name: getattr(security, name) for name in Security.__slots__ if name.endswith(("file", "key", "cert"))}
        process.stdin.write(json.dumps([workers, keys, str(work.absolute() / "cluster")]).encode() + b"\n")
        if not (address := next((line for line in process.stdout if line.startswith(b"tls://")), None)):
            said = log.read_text(errors="replace").strip().rpartition("\n")[2] or "they give no reason"
            raise TunerError(f"The workers do not start: {said}. Run with --verbose to see all that they print.")
        yield address.decode().strip(), security


async def serve() -> None:
    workers, keys, folder = json.loads(input())
    shared = _LOOPBACK | {"security": Security(require_encryption=True, **keys), "local_directory": folder}
    asyncio.get_running_loop().add_reader(0, os._exit, 0)  # Dask's workers end with their parent
    dask.config.set({f"distributed.{name}": value for name, value in _DASK_SETTINGS.items()})
    scheduler = await Scheduler(port=0, **shared)
    scheduler.http_server.stop()
    nannies = [Nanny(scheduler.address, nthreads=1, memory_limit=0, **own, **shared) for own in workers]
    await asyncio.gather(*nannies)
    print(scheduler.address, flush=True)
    await asyncio.gather(*(nanny.finished() for nanny in nannies))
