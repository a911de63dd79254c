"""A sweep's presence on one Dask worker.

Dask runs `perform` as a task. Once that has the device to itself it claims its job, naming the files that it lacks,
and waits. The tuner sends them through `call`, and then tells it to begin.
"""

import asyncio
import contextlib
import json
import shutil
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from distributed import WorkerPlugin, get_worker
from filelock import BaseFileLock, Timeout

from tuner.core.plain import from_plain, to_json
from tuner.execution.cluster.device import device_lock, identify_cpu, identify_gpu
from tuner.execution.cluster.messages import (
    CHUNK_BYTES,
    Assignment,
    Claim,
    Report,
    WorkerFault,
    has_failed,
    inside,
    reason_of,
    tuner_version,
    with_users_paths,
)
from tuner.execution.cluster.store import Store
from tuner.execution.launcher import Launcher
from tuner.execution.protocol import Job, Outcome
from tuner.execution.worker import is_disk_full

_POLL_SECONDS = 0.02
_LOOKOUT_SECONDS = 2
_IDENTIFY_SECONDS = 300
_COLLECTION_SECONDS = 5
"""How long a CPU stays reserved for a job whose files nobody is reading."""


class _Abandoned(Exception):
    """The task has been cancelled, or the sweep is over."""


async def open_station(sweep: str, client: str, version: str, gpu: int | None, dask_worker: Any) -> str:
    """Gives the worker's name. `gpu` is None where jobs compute on the CPU."""
    if (own := await asyncio.to_thread(tuner_version)) != version:
        raise WorkerFault(f"it has tuner {own}, and the sweep has {version}")
    await dask_worker.plugin_add(Station(sweep, client, gpu, dask_worker), name=sweep)
    return str(dask_worker.name)


async def close_station(sweep: str, dask_worker: Any) -> None:
    if sweep in dask_worker.plugins:
        await dask_worker.plugin_remove(name=sweep)


async def call(sweep: str, method: str, arguments: tuple[object, ...], dask_worker: Any) -> object:
    action = getattr(_station(sweep, dask_worker), method)
    if asyncio.iscoroutinefunction(action):
        return await action(*arguments)
    try:
        return await asyncio.to_thread(action, *arguments)
    except (OSError, ValueError) as error:
        raise WorkerFault(str(error)) from None


def perform(sweep: str, assignment: str) -> str:
    worker = get_worker()
    try:
        station = _station(sweep, worker)
        outcome = station.perform(worker.get_current_task(), from_plain(json.loads(assignment), Assignment))
    except (WorkerFault, OSError) as error:
        return to_json(Report(worker.contact_address, fault=str(error)))
    except _Abandoned:
        return to_json(Report(worker.contact_address))
    return to_json(Report(worker.contact_address, outcome))


def _station(sweep: str, worker: Any) -> "Station":
    if sweep not in worker.plugins:
        raise WorkerFault("it is closing, or the sweep's plugin has been removed from it")
    station: Station = worker.plugins[sweep]
    return station


class Station(WorkerPlugin):  # type: ignore[misc]
    def __init__(self, sweep: str, client: str, gpu: int | None, worker: Any) -> None:
        self._sweep, self._gpu, self._worker = sweep, gpu, worker
        self._folder = Path(worker.local_directory, sweep).absolute()
        self._store = Store(self._folder / "inputs")
        self._host = Launcher()
        self._busy = threading.Lock()
        self._device: str | None = identify_cpu() if gpu is None else None
        self._starts: dict[str, threading.Event] = {}
        self._cancelled: set[str] = set()
        self._is_closed = False
        self._last_read = 0.0
        self._watching = asyncio.create_task(self._close_once_gone(client))

    def transition(self, key: str, start: str, finish: str, **details: object) -> None:
        if start == "executing" and finish in ("released", "cancelled") and str(key).startswith(self._sweep):
            self._cancelled.add(key)

    async def teardown(self, worker: Any) -> None:
        self._is_closed = True
        await asyncio.to_thread(self._tidy_up)

    def write(self, files: str, name: str, offset: int, chunk: bytes) -> None:
        self._store.write(files, name, offset, chunk)

    def accept(self, files: str, hashes: Mapping[str, str]) -> str | None:
        return self._store.accept(files, hashes)

    async def begin(self, key: str) -> None:
        if start := self._starts.get(key):
            start.set()

    def read(self, key: str, name: str, offset: int) -> bytes:
        self._last_read = time.monotonic()
        with inside(inside(self._folder, key) / "out", name).open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)

    def discard(self, key: str) -> None:
        shutil.rmtree(inside(self._folder, key), ignore_errors=True)

    def perform(self, key: str, assignment: Assignment) -> Outcome:
        with self._busy, contextlib.ExitStack() as on_failure:
            on_failure.callback(self._cancelled.discard, key)
            on_failure.callback(self.discard, key)
            lock = self._take_device(key, assignment.job)
            on_failure.callback(lock.release)
            moved = self._claim(key, assignment, lock.lock_file)
            outcome = with_users_paths(self._run_checked(key, assignment.job, moved), moved)
            on_failure.pop_all()
        if outcome.files and self._gpu is None:
            threading.Thread(target=self._release_once_collected, args=(key, lock), daemon=True).start()
        else:
            lock.release()
        return replace(outcome, place=key)

    async def _close_once_gone(self, client: str) -> None:
        """A tuner that is killed cannot ask for this. Dask cancels its tasks, so only an idle station has to look."""
        while not self._is_closed:
            await asyncio.sleep(_LOOKOUT_SECONDS)
            if self._is_closed or self._busy.locked():
                continue
            with contextlib.suppress(OSError, RuntimeError):  # a worker that has lost its scheduler closes anyway
                events = await self._worker.scheduler.events(topic=client)
                if any(event.get("action") == "remove-client" for _, event in events):
                    await close_station(self._sweep, self._worker)

    def _take_device(self, key: str, job: Job) -> BaseFileLock:
        if self._device is None:
            name = f"{identify_gpu.__module__}:{identify_gpu.__name__}"
            found = self._run_aside(key, Job(name, {"index": self._gpu}, {}, _IDENTIFY_SECONDS, job.preload), {})
            if has_failed(found):
                raise WorkerFault(reason_of(found))
            self._device = str(found.result)
        lock = device_lock(self._device)
        while True:
            self._check_wanted(key)
            with contextlib.suppress(Timeout):
                lock.acquire(timeout=2 * _POLL_SECONDS, poll_interval=_POLL_SECONDS)
                return lock

    def _claim(self, key: str, assignment: Assignment, device: str) -> dict[str, str]:
        """The local path of each input, once all are here."""
        missing = self._store.make_room({files for files, _ in assignment.inputs.values()})
        start = self._starts[key] = threading.Event()
        try:
            self._worker.log_event(self._sweep, to_json(Claim(key, self._worker.contact_address, device, missing)))
            while not start.wait(_POLL_SECONDS):
                self._check_wanted(key)
        finally:
            del self._starts[key]
        return {path: str(self._store.locate(*place)) for path, place in assignment.inputs.items()}

    def _run_checked(self, key: str, job: Job, moved: dict[str, str]) -> Outcome:
        """Raises WorkerFault where a failure is this worker's doing."""
        outcome = self._run(key, job, self._folder / key, moved)
        if outcome.state == "refused" and is_disk_full(Exception(outcome.error)):
            raise WorkerFault(outcome.error)
        if has_failed(outcome) and job.control and has_failed(control := self._run_aside(key, job.control, moved)):
            raise WorkerFault(f"an engine that works elsewhere fails on it: {reason_of(control)}")
        return outcome

    def _run_aside(self, key: str, job: Job, moved: dict[str, str]) -> Outcome:
        try:
            return self._run(key, job, self._folder / "aside", moved)
        finally:
            self.discard("aside")

    def _run(self, key: str, job: Job, folder: Path, moved: dict[str, str]) -> Outcome:
        self._check_wanted(key)
        self._host.start(job, folder, moved)
        try:
            while (outcome := self._host.poll(5 * _POLL_SECONDS)) is None:
                self._check_wanted(key)
        except _Abandoned:
            self._host.close()
            raise
        return outcome

    def _check_wanted(self, key: str) -> None:
        if self._is_closed or key in self._cancelled:
            raise _Abandoned

    def _release_once_collected(self, key: str, lock: BaseFileLock) -> None:
        """Sending files would disturb the next job's timings on a CPU, so that job waits."""
        self._last_read = time.monotonic()
        while (self._folder / key).exists() and time.monotonic() - self._last_read < _COLLECTION_SECONDS:
            time.sleep(_POLL_SECONDS / 2)
        lock.release()

    def _tidy_up(self) -> None:
        with self._busy:
            self._host.close()
            shutil.rmtree(self._folder, ignore_errors=True)
