"""The preloaded process that forks a worker for each job, watches it, and dies with whoever started it.

It reads orders from a socket, a line each, and answers with a line each, after any notes. When the socket closes it
ends the job and itself. It has no threads, so forking is safe. It is also what holds the device's lock, so that the
lock lasts exactly as long as the job, even where the owner is suspended or killed.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import math
import os
import resource
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from tuner.core.plain import Plain, from_plain, to_json
from tuner.core.progress import clock
from tuner.execution.device import LOCK_DIR, identify_cores, identify_gpu, lock_folder, locked
from tuner.execution.waiting import readable
from tuner.execution.worker import Launch, perform

_TAIL_BYTES = 4096
_MAX_IDENTIFY_SECONDS = 300
_MAX_TICK_SECONDS = 0.5
_LOCK_POLL_SECONDS = 0.02
_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)


def main() -> None:
    owner, descriptor, *preload = sys.argv[1:]
    # A scheduler signals every process of a job at once. Only the tuner may react, or a route would get the blame.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    for module in preload:
        with contextlib.suppress(Exception):  # the job that needs the module reports why it is broken
            importlib.import_module(module)
    gc.freeze()
    link = socket.socket(fileno=int(descriptor))
    gpus: dict[str, str] = {}
    with contextlib.suppress(ConnectionError, _OwnerGone), link.makefile("rb") as orders:
        for line in orders:
            order = from_plain(json.loads(line), Launch)
            _send(link, _run_in_turn(order, _devices(order, gpus, link, int(owner)), link, int(owner)))


class _OwnerGone(Exception):
    """Nobody waits for the job any more."""


def _send(link: socket.socket, message: Plain) -> None:
    link.sendall(to_json(message).encode() + b"\n")


def _devices(order: Launch, gpus: dict[str, str], link: socket.socket, owner: int) -> list[str]:
    """The names of what the job must lock. `gpus` remembers those that have been identified."""
    if order.device is None:
        return []
    if order.device == "cpu":
        return identify_cores()
    if order.device not in gpus:
        function, index = f"{identify_gpu.__module__}:{identify_gpu.__name__}", int(order.device.removeprefix("gpu:"))
        query = replace(order, function=function, request={"index": index}, time_limit=_MAX_IDENTIFY_SECONDS)
        answer = _supervise(query, link, owner)
        shutil.rmtree(order.folder, ignore_errors=True)
        if answer["state"] != "done":  # the job itself will say what is wrong with the GPU
            return [f"GPU {index}"]
        gpus[order.device] = answer["result"]
    return [gpus[order.device]]


def _run_in_turn(order: Launch, devices: list[str], link: socket.socket, owner: int) -> Plain:
    """The job's clock starts only once it has its devices."""
    started, minutes = time.monotonic(), 0

    def pause(device: str) -> None:
        nonlocal minutes
        if time.monotonic() - started >= 60 * minutes:
            so_far = f" ({clock(60 * minutes)} so far)" if minutes else ""
            _send(link, {"note": f"Waiting for {device}, which another job is using{so_far}."})
            minutes += 1
        if readable([link.fileno()], _LOCK_POLL_SECONDS) or os.getppid() != owner:
            raise _OwnerGone

    with contextlib.ExitStack() as stack:
        try:
            locks = stack.enter_context(locked(devices, pause)) if devices else []
        except OSError as error:
            locks, problem = [], f"Cannot lock the device in {lock_folder()} ({error.strerror})"
            _send(link, {"note": f"{problem}, so other sweeps may disturb timings. Set {LOCK_DIR} to another folder."})
        return _supervise(order, link, owner, locks)


def _supervise(order: Launch, link: socket.socket, owner: int, locks: Sequence[int] = ()) -> Plain:
    """The job's outcome. `locks` are closed in its process, or something that it leaves running would keep them."""
    messages_in, messages_out = os.pipe()
    output_in, output_out = os.pipe()
    started, helper = time.monotonic(), os.getpid()
    worker = os.fork()
    if worker == 0:
        for descriptor in (link.fileno(), messages_in, output_in, *locks):
            os.close(descriptor)
        _become_worker(order, helper, messages_out, output_out)
    os.close(messages_out)
    os.close(output_out)
    watch = _Watch(messages_in, output_in, order.verbose)
    ending, seconds, last = None, 0.0, started
    step_ends = math.inf
    while not ending:
        is_closed = link.fileno() in watch.read(0.05, link.fileno())
        # A long gap means that the whole job was suspended, which is not the route's doing.
        now = time.monotonic()
        seconds, last = seconds + min(now - last, _MAX_TICK_SECONDS), now
        if (step := watch.new_step()) is not None:
            step_ends = seconds + (step["step_limit"] or math.inf)
        if is_closed or os.getppid() != owner:
            ending = "abandoned"
        elif messages_in not in watch.open or os.waitid(os.P_PID, worker, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            ending = "ended"
        elif order.time_limit is not None and seconds > order.time_limit:
            ending = "timed-out"
        elif seconds > step_ends:
            ending = "step-timed-out"
    status = _end(worker)
    watch.finish()
    if ending == "abandoned":
        shutil.rmtree(order.folder, ignore_errors=True)
        raise _OwnerGone
    shutil.rmtree(Path(order.folder, "scratch"), ignore_errors=True)
    return _outcome(watch, ending, status, order) | {
        "seconds": seconds + time.monotonic() - last,
        "place": order.folder,
    }


def _become_worker(order: Launch, helper: int, messages: int, output: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        if sys.platform == "linux":
            _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            with contextlib.suppress(OSError):  # when memory runs out, the kernel should take the worker
                Path("/proc/self/oom_score_adj").write_text("1000")
        if os.getppid() == helper:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            tempfile.tempdir = None
            os.dup2(output, 1)
            os.dup2(output, 2)
            perform(order, os.fdopen(messages, "w", closefd=False))
            sys.stdout.flush()
            _LIBC.fflush(None)
    finally:
        os._exit(0)


def _end(worker: int) -> int:
    """Kill the worker and all that it started. A worker that is already dying keeps its own exit status."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(worker, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])


class _Watch:
    """Drains a worker's messages, and its output, of which only the end is kept."""

    def __init__(self, messages: int, output: int, verbose: bool) -> None:
        self.open = [messages, output]
        self.messages = bytearray()
        self.tail = b""
        self._output = output
        self._verbose = verbose
        self._seen = 0

    def new_step(self) -> Plain | None:
        """The latest step that the job has begun since the last call."""
        end = self.messages.rfind(b"\n", self._seen) + 1 or self._seen
        lines, self._seen = self.messages[self._seen : end].splitlines(), end
        return next((json.loads(line) for line in reversed(lines) if line.startswith(b'{"stage"')), None)

    def read(self, timeout: float, *others: int) -> list[int]:
        ready = readable([*self.open, *others], timeout)
        for descriptor in [descriptor for descriptor in self.open if descriptor in ready]:
            chunk = os.read(descriptor, 1 << 16)
            if not chunk:
                self.open.remove(descriptor)
                os.close(descriptor)
            elif descriptor == self._output:
                self.tail = (self.tail + chunk)[-_TAIL_BYTES:]
                if self._verbose:
                    with contextlib.suppress(OSError):
                        os.write(2, chunk)
            else:
                self.messages += chunk
        return ready

    def finish(self) -> None:
        # A process that left the worker's group may hold a pipe open for ever.
        deadline = time.monotonic() + 0.5
        while self.open and time.monotonic() < deadline and self.read(0):
            pass
        for descriptor in self.open:
            os.close(descriptor)


def _outcome(watch: _Watch, ending: str, status: int, order: Launch) -> Plain:
    said: Plain = {}
    for line in watch.messages.split(b"\n")[:-1]:
        said |= json.loads(line)
    doing = f" while {said.pop('stage')}" if "stage" in said else ""
    step_limit = said.pop("step_limit", None)
    if said.get("state") == "crashed":
        return said | {"error": f"failed{doing}: {said['error']}"}
    if "state" in said:
        return said
    if ending == "timed-out":
        return {"state": "timed-out", "error": f"stopped{doing} at the limit of {order.time_limit:.4g} s"}
    if ending == "step-timed-out":
        return {"state": "timed-out", "error": f"was stopped{doing}, which did not end within {step_limit:.3g} s"}
    if status == -signal.SIGKILL:
        cause = "killed (SIGKILL, most often for running out of memory)"
    elif status < 0:
        cause = f"crashed ({next((name.name for name in signal.Signals if name == -status), f'signal {-status}')})"
    else:
        cause = f"exited with code {status}"
    last_words = " | ".join(watch.tail.decode(errors="replace").strip().splitlines()[-2:])[-300:]
    return {"state": "crashed", "error": f"{cause}{doing}{': ' + last_words if last_words else ''}"}


if __name__ == "__main__":
    main()
