"""The owner's end of a helper process: one job at a time."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from tuner.core.own_packages import HOME
from tuner.core.plain import Plain, from_plain, to_json
from tuner.execution.protocol import Job, Outcome
from tuner.execution.waiting import readable
from tuner.execution.worker import Launch

# Our own packages are imported before anything on the user's path can take their names.
_START = (
    "import sys; sys.path[:] = sys.argv.pop(1), *filter(None, sys.path); import routes, workloads, tuner;"
    "del sys.path[0]; from tuner.execution.fork_server import main; main()"
)


class Launcher:
    """Starts jobs through a fork server, and replaces one that dies."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = {"ORT_DISABLE_TELEMETRY": "1", **os.environ, **(environment or {})}
        # `dask worker` sets this. It makes the allocator hand memory back after every run, which would be timed too.
        self._environment.pop("MALLOC_TRIM_THRESHOLD_", None)
        self._helper: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._running: tuple[Launch, tuple[str, ...]] | None = None
        self._answer = bytearray()
        self._restarted = False

    def start(self, job: Job, folder: Path, moved: Mapping[str, str] | None = None) -> None:
        """The job's files will be in `folder`/out."""
        copies = dict(moved or {})
        order = Launch(job.function, job.request, str(folder), copies, job.time_limit, job.verbose, job.device)
        self._restarted = False
        self._send(order, job.preload)

    def poll(self, timeout: float, note: Callable[[str], None]) -> Outcome | None:
        """`note` is told, for the user, when the job has to wait for its device."""
        assert self._helper and self._running
        link = self._helper[1]
        while readable([link.fileno()], timeout):
            try:
                chunk = link.recv(1 << 20)
            except ConnectionError:
                chunk = b""
            if not chunk:
                return self._recover(*self._running)
            self._answer += chunk
            if b"\n" not in chunk:
                continue
            *lines, self._answer = self._answer.split(b"\n")
            for message in map(json.loads, lines):
                if "note" not in message:
                    moved, self._running = self._running[0].moved, None
                    return _with_original_paths(message, moved)
                note(message["note"])
        return None

    def close(self) -> None:
        """End the job, if any, and the helper. The next job starts a new one."""
        if self._helper:
            process, link = self._helper
            self._helper = None
            link.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.7 if self._running else 0)
            process.kill()
            process.wait()
        self._running = None

    def _send(self, order: Launch, preload: tuple[str, ...]) -> None:
        if not self._helper:
            ours, theirs = socket.socketpair()
            arguments = [str(HOME), str(os.getpid()), str(theirs.fileno()), *preload]
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-c", _START, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=self._environment,
                    start_new_session=True,
                )
            self._helper = process, ours
        self._running = order, preload
        self._answer.clear()
        with contextlib.suppress(ConnectionError):  # `poll` finds a dead helper
            self._helper[1].sendall(to_json(order).encode() + b"\n")

    def _recover(self, order: Launch, preload: tuple[str, ...]) -> Outcome | None:
        """A helper's death is not the job's doing, so the job gets a second one."""
        self.close()
        shutil.rmtree(order.folder, ignore_errors=True)
        if self._restarted:
            return Outcome("refused", error="Worker processes keep dying. Check that this machine has memory to spare.")
        self._restarted = True
        self._send(order, preload)
        return None


def _with_original_paths(outcome: Plain, moved: Mapping[str, str]) -> Outcome:
    """Errors and notes must name the user's files, not this machine's copies of them."""
    text = to_json(outcome)
    for path in sorted(moved, key=lambda path: -len(moved[path])):
        text = text.replace(to_json(moved[path])[1:-1], to_json(path)[1:-1])
    return from_plain(json.loads(text), Outcome)
