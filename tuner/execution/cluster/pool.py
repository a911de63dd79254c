"""Which workers a sweep may use. They are given a Dask resource that its tasks need, and Dask does the rest."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from concurrent import futures
from pathlib import Path
from threading import Event, Lock
from typing import Any
from uuid import uuid4

import distributed
from dask import config, utils

from tuner.core.errors import TunerError
from tuner.core.files import sha256, sync
from tuner.core.own_packages import code_digest
from tuner.core.plain import Plain, to_json
from tuner.core.progress import clock
from tuner.execution.cluster import files, plugin
from tuner.execution.cluster.connection import one_line
from tuner.execution.protocol import FileSet, FilesLost, Job, Outcome
from tuner.execution.waiting import in_thread

MAX_WAIT_SECONDS, MAX_SILENCE_SECONDS, MAX_GATHERING_SECONDS = 3600, 120, 30
GRACE_SECONDS = 5  # for a worker that suits to join, or for the scheduler to report one lost


def run_task(
    client: Any, call: Sequence[Any], only: Sequence["RemoteWorker"], stop: Callable[..., bool], needs: object = None
) -> Any:
    """None where Dask has lost the workers that could run it, or where `stop` says so, given the seconds so far."""
    future = client.submit(*call, workers=[worker.address for worker in only] or None, resources=needs, pure=False)
    done, started = Event(), time.monotonic()
    future.add_done_callback(lambda _: done.set())
    with contextlib.suppress(distributed.KilledWorker), contextlib.ExitStack() as stack:
        stack.callback(future.release)
        while not (stop(time.monotonic() - started) or (only and all(worker.gone.is_set() for worker in only))):
            if done.wait(0.1):
                with contextlib.suppress(distributed.TimeoutError):  # the result was lost, and Dask computes it again
                    return future.result(GRACE_SECONDS)
    return None


class RemoteWorker:
    """One worker as the tuner sees it. Everything goes by way of the scheduler."""

    def __init__(self, client: Any, address: str, note: Callable[[str], None]) -> None:
        self._client, self.address, self.name, self._note = client, address, address, note
        self.folder, self.fault, self.false_failures = Path(), "", 0
        self.gone, self._receiving = Event(), Lock()
        self.working: dict[str, bool] = {}
        self.probed: Plain | None = None
        self.platform: Plain | None = None

    def record(self, job: Job, outcome: Outcome) -> bool:
        """Gives whether its previous job of this kind worked."""
        was_working = self.working.get(job.function, False)
        self.working[job.function] = not outcome.failure
        self.false_failures = self.false_failures if outcome.failure else 0
        return was_working

    def leave_out(self, reason: str) -> None:
        if not self.gone.is_set():
            self.fault = reason.rstrip(".")
            self._note(f"Worker {self.name} is left out: {self.fault}.")
            self.gone.set()

    def call(self, function: Callable[..., object], *arguments: object) -> Any:
        """At once, where a task would queue behind a build. Raises FilesLost."""
        with self._blamed():
            future = in_thread(lambda: self._client.run(function, *arguments, workers=[self.address]))
            while not (futures.wait([future], 0.1).done or self.gone.is_set()):
                pass  # the scheduler would keep trying to reach a dead worker for half a minute
            return future.result(0)[self.address]

    def upload(self, sets: Sequence[FileSet]) -> bool:
        """False where it has failed, or another job has sent them meanwhile and so will take this worker."""
        with self._receiving, contextlib.suppress(FilesLost), self._blamed():
            if sets := self.call(files.missing, sets, self.folder):
                for chunk in files.chunks(sets, self.folder):
                    [data] = self._client.scatter([chunk], [self.address], hash=False)
                    run_task(self._client, (files.write, data), [self], lambda _: False)
                self.call(files.accept, sets, self.folder)
                return True
        return False

    def download(self, outcome: Outcome, folder: Path) -> None:
        """Raises FilesLost. An OSError is this machine's."""
        folder.mkdir()
        with contextlib.ExitStack() as stack:
            stack.callback(self._client.submit(plugin.stay_busy, workers=[self.address], pure=False).release)
            for name, sha in outcome.files.items():
                path, source, size = folder / name, Path(outcome.place, "out", name), files.CHUNK_BYTES
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    while size == files.CHUNK_BYTES:
                        size = file.write(self.call(files.read, source, file.tell()))
                if sha256(path) != sha:
                    self.leave_out(f"{name} came back from it damaged")
                    raise FilesLost
                sync(path)

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (TunerError, FilesLost):
            raise
        except Exception as error:
            if "ModuleNotFoundError" in repr(error):
                self.leave_out(f"it needs the same tuner installed ({one_line(error)})")
            elif not self.gone.wait(GRACE_SECONDS):  # a broken call is most often the first sign of a worker's end
                self.leave_out(f"a call to it failed ({one_line(error)})")
            raise FilesLost from None


class WorkerPool:
    """The scheduler's workers, and those among them that hold the sweep's resource."""

    def __init__(self, client: Any, attempt: Callable[..., Outcome], note: Callable[[str], None]) -> None:
        self._client, self._attempt, self._note, self._lock = client, attempt, note, Lock()
        self.address, self._stream, self._digest = client.scheduler.address, client.scheduler_comm, code_digest()
        self.sweep, self._has_lost_one, self._first_probed = f"tuner-{uuid4().hex[:12]}", False, 0.0
        self.workers: dict[str, RemoteWorker] = {}
        self.admitted: set[RemoteWorker] = set()
        self.probe: Job | None = None
        self.expected: Plain = {}

    def is_lost(self) -> bool:
        """Dask may connect again by itself, but by then it has dropped every task."""
        return not self._stream or self._client.scheduler_comm is not self._stream or self._stream.comm.closed()

    def watch(self, jobs: Sized) -> None:
        """Follow the scheduler's workers. Ends only by raising, once no job can run any more."""
        checks, last_in_use = list[futures.Future[Any]](), time.monotonic()
        with contextlib.suppress(OSError, distributed.TimeoutError):
            while not self.is_lost():
                addresses = self._client.nthreads(callback_timeout=MAX_SILENCE_SECONDS).keys()
                for worker in map(self.workers.pop, self.workers.keys() - addresses):
                    if worker in self.admitted:
                        self._has_lost_one = True
                        self._note(f"Worker {worker.name} has gone. Whatever it was running will run again.")
                    worker.gone.set()
                for address in addresses - self.workers.keys():
                    self.workers[address] = RemoteWorker(self._client, address, self._note)
                    checks.append(in_thread(self._check, self.workers[address]))
                checks = [check for check in checks if not check.done() or check.result()]
                self.update()
                faults = [worker.fault for worker in self.workers.values()]
                if not (jobs and all(faults)):
                    last_in_use = time.monotonic()
                elif (waited := time.monotonic() - last_in_use) > 1:
                    self._check_wait(waited, faults)
                time.sleep(0.5 if addresses and len(self.admitted) == faults.count("") else 0.1)
        self._stream = None
        raise ConnectionError

    def update(self) -> None:
        """Give the resource to those that suit, and take it from the others."""
        with self._lock:
            suited = set(self._suited())
            if changes := {worker.address: int(worker in suited) for worker in suited ^ self.admitted}:
                self._client.run_on_scheduler(plugin.set_resource, self.sweep, changes)
            self.admitted = suited

    def apart_from(self, doubted: RemoteWorker, function: str) -> list[RemoteWorker]:
        """The other workers. Where such a job last worked on some of them, only those."""
        others = [other for other in self.admitted if other is not doubted and not other.gone.is_set()]
        return [other for other in others if other.working.get(function)] or others

    def close(self) -> None:
        with contextlib.closing(self._client):
            for topic in self.sweep, "all":  # or the scheduler would log its failure to reach this client
                self._client.unsubscribe_topic(topic)
            for worker in list(self.workers.values()):
                worker.gone.set()
            if not self.is_lost():
                self._client.run(plugin.uninstall, self.sweep, on_error="ignore")

    def _check(self, worker: RemoteWorker) -> None:
        """Probe a worker, and again whenever the probe changes."""
        with contextlib.suppress(FilesLost):
            worker.name, digest, worker.folder = worker.call(plugin.install, self.sweep, self._client.id)
            if digest != self._digest:
                worker.leave_out(f"it has tuner {digest}, and the sweep has {self._digest}")
            worker.platform = {}
            while not worker.gone.wait(0.1):
                if (probe := self.probe) and probe.request != worker.probed:
                    if (outcome := self._attempt(probe, worker.gone, [worker])).failure:
                        worker.leave_out(outcome.failure)
                    worker.platform, worker.probed = outcome.result, probe.request

    def _suited(self) -> list[RemoteWorker]:
        present = sorted((each for each in list(self.workers.values()) if not each.fault), key=lambda each: each.name)
        request = self.probe and self.probe.request
        kinds = {each: each.platform for each in present if each.platform is not None and each.probed == request}
        if self.expected or not self.probe or not kinds:
            for worker, found in kinds.items():
                for name in (name for name, value in self.expected.items() if found.get(name) != value):
                    worker.leave_out(f"its {name} is {found.get(name)}, and the sweep's is {self.expected[name]}")
            return [worker for worker in kinds if not worker.fault]
        self._first_probed = self._first_probed or time.monotonic()
        if len(kinds) < len(present) and time.monotonic() - self._first_probed < MAX_GATHERING_SECONDS:
            return []
        commonest = statistics.mode(map(to_json, kinds.values()))
        return [worker for worker, found in kinds.items() if to_json(found) == commonest]

    def _check_wait(self, waited: float, faults: list[str]) -> None:
        limit = utils.parse_timedelta(config.get("distributed.scheduler.no-workers-timeout", None) or MAX_WAIT_SECONDS)
        if waited > GRACE_SECONDS and faults and not self._has_lost_one:
            raise TunerError(f"No worker can run this sweep: {faults[-1]}. Mend that, then run it with --continue.")
        if waited > limit:
            raise TunerError(f"No worker has been at hand for {clock(waited)}. Start one, then --continue.")
        if self._has_lost_one or not faults:
            self._note(f"No worker is at hand. Waiting up to {clock(limit)} for one to join.")
