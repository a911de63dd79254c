"""The cluster behind --devices: a scheduler inside the tuner, and a worker process for each GPU, all on loopback."""

import asyncio
import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dask
from distributed import Scheduler, Security

from tuner.core.errors import TunerError
from tuner.core.own_packages import HOME
from tuner.execution.cluster.connection import Connection
from tuner.execution.cluster.device import VISIBLE, visible_name

LOOPBACK: dict[str, Any] = {
    "host": "127.0.0.1",
    "port": 0,
    # Given "tcp" without the slashes, a worker asks the routing table for its address even though it has a host.
    "protocol": "tcp://",
    "dashboard": False,
    "dashboard_address": "127.0.0.1:0",
}
DASK_SETTINGS: dict[str, Any] = {
    "distributed.scheduler.http.routes": [],
    "distributed.scheduler.idle-timeout": None,
    "distributed.scheduler.no-workers-timeout": None,
    "distributed.worker.http.routes": [],
    "distributed.worker.lifetime.duration": None,
    # Both would wake many times a second beside an engine that is being timed.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
}
"""These override the user's, which are meant for another cluster."""

_MAX_FALSE_STARTS = 3
_START = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); import tuner; del sys.path[0];"
    "from tuner.execution.cluster.own_worker import main; main()"
)


class OwnCluster:
    def __init__(self, devices: Sequence[int], work: Path, verbose: bool) -> None:
        self._visible = {f"device {index}": visible_name(index) for index in devices}
        self._folder, self._verbose = work / "cluster", verbose
        self._scheduler: Any = None
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._false_starts = dict.fromkeys(self._visible, 0)

    async def open(self) -> Connection:
        security = Security(require_encryption=False)
        self._folder.mkdir(exist_ok=True)
        with dask.config.set(DASK_SETTINGS):
            self._scheduler = Scheduler(**LOOPBACK, security=security, local_directory=str(self._folder))
        await self._scheduler
        self._scheduler.http_server.stop()
        for name in self._visible:
            self._start(name)
        return await Connection.open(self._scheduler.address, security)

    async def watch(self) -> None:
        """Replace workers that die. Dask's nanny would, but it outlives a tuner that is killed."""
        while True:
            await asyncio.sleep(0.1)
            for name, process in list(self._processes.items()):
                has_joined = name in self._scheduler.aliases
                if has_joined:
                    self._false_starts[name] = 0
                elif process.poll() is not None:
                    _end(process)
                    self._start(name)

    async def close(self) -> None:
        self.kill_workers()
        if self._scheduler is not None:
            await self._scheduler.close()

    def kill_workers(self) -> None:
        processes, self._processes = self._processes.values(), {}
        for process in processes:
            process.kill()
        for process in processes:
            _end(process)

    def _start(self, name: str) -> None:
        log = self._folder / f"{name}.log"
        if self._false_starts[name] >= _MAX_FALSE_STARTS:
            said = log.read_text(errors="replace").strip().rpartition("\n")[2] or "it gives no reason"
            raise TunerError(f"The worker for {name} does not start: {said}\nRun with --verbose to see all it prints.")
        self._false_starts[name] += 1
        arguments = [str(HOME), self._scheduler.address, name, str(self._folder / name.replace(" ", ""))]
        with log.open("wb") as output:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=None if self._verbose else output,
                env=os.environ | {VISIBLE: self._visible[name]},
                start_new_session=True,
            )


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(0.2)
    if process.stdin:
        process.stdin.close()
