"""Dask's own `scheduler` and `worker` commands as real processes on loopback, forked from one that has loaded Dask."""

import json
import multiprocessing
import os
import pkgutil
import runpy
import sys
import threading
from pathlib import Path

import psutil

from tests.standins.rig import ROOT, wait_until

GUARD = Path(__file__).parent / "guard"
_LOOPBACK = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        __name__,
        "pytest",
        "distributed.cli.dask_scheduler",
        "distributed.cli.dask_worker",
        "tuner.execution.cluster.plugin",
    ]
)


def _serve(command, words, folder, environment):
    import dask

    threading.Thread(target=lambda: (multiprocessing.parent_process().join(), os._exit(0)), daemon=True).start()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 2)
    runpy.run_path(str(GUARD / "sitecustomize.py"))
    dask.config.refresh()
    # Only /health is served, and the other routes load plotting libraries.
    dask.config.set({f"distributed.{node}.http.routes": [] for node in ("scheduler", "worker")})
    sys.modules["tempfile"].tempdir = None
    pkgutil.resolve_name(f"distributed.cli.dask_{command}:main")(words)


class Cluster:
    def __init__(self, folder, *flags, protocol="tcp"):
        self.folder, self._flags = folder, [*_LOOPBACK, f"--protocol={protocol}://", *flags]
        self.processes = {}
        self._start("scheduler", "scheduler", ["--port=0", "--scheduler-file=address.json"], {})
        written = folder / "scheduler" / "address.json"
        wait_until(lambda: written.exists() and written.read_text().endswith("}"))
        self.address = json.loads(written.read_text())["address"]

    def add(self, name, *flags, **environment):
        """A worker in its own folder, on a GPU of its own name, once it has joined."""
        words = [self.address, f"--name={name}", "--no-nanny", "--nthreads=1", "--local-directory=.", *flags]
        self._start("worker", name, words, {"CUDA_VISIBLE_DEVICES": name, "WORKER": name} | environment)
        log = self.folder / name / "log"
        wait_until(lambda: log.exists() and "Registered to" in log.read_text())

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].join()

    def files(self, name):
        """What sweeps hold on a worker."""
        found = [Path(root, file) for root, _, files in os.walk(self.folder / name) for file in files]
        return [path for path in found if any(part.startswith("tuner-") for part in path.parts[-6:-1])]

    def children(self, name):
        return [child for child in psutil.Process(self.processes[name].pid).children(recursive=True) if runs(child)]

    def close(self):
        for name in self.processes:
            self.kill(name)

    def _start(self, command, name, words, environment):
        (self.folder / name).mkdir(parents=True)
        shared = {"PYTHONPATH": str(ROOT), "TMPDIR": str(self.folder), "STRAY_SOCKETS": str(self.folder / "stray")}
        arguments = command, [*words, *self._flags], self.folder / name, {**os.environ, **shared, **environment}
        self.processes[name] = _FORKS.Process(target=_serve, args=arguments)
        self.processes[name].start()


def runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def listening(processes):
    """The addresses on which these processes listen."""
    found = []
    for process in processes:
        try:
            found += [link.laddr.ip for link in process.net_connections() if not link.raddr]
        except psutil.NoSuchProcess:
            continue
    return found
