"""Jobs as Dask tasks, and whom to blame when one fails. Whatever blocks has a thread, so Ctrl-C acts at once."""

import contextlib
import itertools
import logging
import shutil
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Any
from uuid import uuid4

from distributed.utils import silence_logging_cmgr

from tuner.core.errors import TunerError
from tuner.core.files import write_error
from tuner.core.plain import Plain
from tuner.core.progress import Progress
from tuner.execution.cluster import plugin
from tuner.execution.cluster.connection import connect, one_line
from tuner.execution.cluster.local_cluster import local_cluster
from tuner.execution.cluster.pool import RemoteWorker, WorkerPool, run_task
from tuner.execution.cluster.request import ClusterRequest
from tuner.execution.protocol import FilesLost, Job, Outcome
from tuner.execution.waiting import in_thread

MAX_WORKERS_KILLED, MAX_FALSE_FAILURES = 3, 2
MAX_PROBE_SECONDS, MAX_QUEUED_SECONDS = 600, 2


class ClusterExecutor:
    """Runs jobs on the workers of a Dask scheduler."""

    def __init__(self, request: ClusterRequest, work: Path, progress: Progress) -> None:
        self._progress, self._in_place = progress, request.inputs if request.devices else set()
        self._spare = 0 if request.devices else 1  # an adaptive cluster grows only while a task is waiting
        self._tickets, self._notes, self._deaths = itertools.count(), deque[str](), Counter[str]()
        self._out: dict[futures.Future[Any], tuple[int, Event]] = {}
        self._holders: dict[str, RemoteWorker] = {}
        self._running, self._begun = dict[str, str](), set[str]()
        progress.begin("Starting the workers" if request.devices else f"Connecting to {request.scheduler}")
        with contextlib.ExitStack() as stack:
            stack.enter_context(silence_logging_cmgr(logging.WARNING if request.verbose else logging.CRITICAL + 1))
            own = stack.enter_context(local_cluster(request, work)) if request.devices else None
            self._client = connect(*own) if own else connect(request.scheduler or "")
            self._pool = WorkerPool(self._client, self._attempt, self._notes.append)
            stack.callback(lambda: futures.wait([in_thread(self._pool.close)], 0.5))
            for topic in self._pool.sweep, "all":
                self._client.subscribe_topic(topic, self._on_event)
            self._watch = in_thread(self._pool.watch, self._out)
            self._stack = stack.pop_all()

    def slots(self) -> int:
        return max(1, len(self._pool.admitted) + self._spare)

    def require(self, probe: Job, expected: Plain) -> None:
        self._pool.probe, self._pool.expected = self._travelling(replace(probe, time_limit=MAX_PROBE_SECONDS)), expected
        self._finish(self._pool.update)

    def submit(self, job: Job) -> int:
        ticket, cancelled = next(self._tickets), Event()
        self._out[in_thread(self._run, self._travelling(job), cancelled)] = ticket, cancelled
        return ticket

    def wait(self, timeout: float) -> tuple[int, Outcome] | None:
        ended = futures.wait([*self._out, self._watch], timeout, futures.FIRST_COMPLETED).done
        while self._notes:
            self._progress.note(self._notes.popleft())
        if not ended:
            return None
        future = min(ended, key=lambda future: bool(future.exception()))  # outcomes are recorded before a failure
        outcome = self._result(future)
        return self._out.pop(future)[0], outcome

    def fetch(self, outcome: Outcome, folder: Path) -> None:
        try:
            self._finish(self._holders[outcome.place].download, outcome, folder)
        except BaseException as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise (write_error(folder, error) if isinstance(error, OSError) else error) from None
        finally:
            self.discard(outcome)

    def discard(self, outcome: Outcome) -> None:
        if worker := self._holders.pop(outcome.place, None):
            in_thread(worker.call, shutil.rmtree, outcome.place, True)

    def cancel(self) -> None:
        while self._out:
            self._out.popitem()[1][1].set()

    def close(self) -> None:
        self.cancel()
        self._stack.close()

    def _run(self, job: Job, cancelled: Event) -> Outcome:
        """A failure is believed only of a worker whose last such job worked, or once another agrees.

        A GPU with room to run an engine but not to build one fails at once, and so would be handed nearly every route.
        """
        outcome = self._attempt(job, cancelled)
        if not (worker := self._holders.get(outcome.place)) or worker.record(job, outcome) or not outcome.failure:
            return outcome
        while not cancelled.is_set() and (others := self._pool.apart_from(worker, job.function)):
            with contextlib.suppress(FilesLost):
                second = self._attempt(job, cancelled, others)
                self._holders.get(second.place, worker).record(job, second)
                self.discard(second if second.failure else outcome)
                worker.false_failures += not second.failure
                if worker.false_failures >= MAX_FALSE_FAILURES:
                    worker.leave_out(f"jobs that work elsewhere keep failing on it: {outcome.failure}")
                return outcome if second.failure else second
        return outcome

    def _attempt(self, job: Job, stop: Event, only: Sequence[RemoteWorker] = ()) -> Outcome:
        """Submit a task until a worker has the job's files. Raises FilesLost if stopped, or if all of `only` go."""
        name, chosen = uuid4().hex, only

        def is_over(waited: float = 0) -> bool:
            # Dask moves a queued task to an idle worker only if it is not pinned, and its worker has one thread.
            are_busy = {bool(self._running.get(worker.address)) for worker in only or self._pool.admitted}
            is_stranded = waited > MAX_QUEUED_SECONDS and name not in self._begun and len(are_busy) == 2
            return is_stranded or stop.is_set() or self._deaths[name] >= MAX_WORKERS_KILLED

        while not is_over() and not (only and all(worker.gone.is_set() for worker in only)):
            resources = {} if job is self._pool.probe else {self._pool.sweep: 1}
            arguments = plugin.run_job, self._pool.sweep, name, job
            address, answer = run_task(self._client, arguments, chosen, is_over, resources) or ("", None)
            chosen, worker = only, self._pool.workers.get(address)
            if worker and isinstance(answer, Outcome):
                self._holders[answer.place] = worker
                return answer
            if worker and isinstance(answer, list):
                chosen = [worker] if worker.upload(answer) else only
            elif worker:
                worker.leave_out(str(answer))
                self._pool.update()
        if self._deaths[name] < MAX_WORKERS_KILLED:
            raise FilesLost
        return Outcome("crashed", error=f"was given up after {self._deaths[name]} workers died while running it")

    def _on_event(self, event: tuple[float, Any]) -> None:
        """Dask's own count of deaths would also blame a task that was only queued on the worker."""
        match event[1]:
            case {"note": note, "address": address} if worker := self._pool.workers.get(address):
                self._notes.append(f"Worker {worker.name}: {note}")
            case {"running": name, "address": address}:
                self._running[address] = name
                self._begun.add(name)
            case {"action": "remove-worker", "worker": address, "expected": False}:
                self._begun.discard(name := self._running.pop(address, ""))
                self._deaths[name] += 1

    def _travelling(self, job: Job) -> Job:
        inputs = {path: files for path, files in job.inputs.items() if path not in self._in_place}
        return replace(job, inputs=inputs, control=job.control and self._travelling(job.control))

    def _finish(self, function: Callable[..., None], *arguments: object) -> None:
        future = in_thread(function, *arguments)
        while not futures.wait([future, self._watch], 0.25, futures.FIRST_COMPLETED).done:
            self._progress.tick()
        self._result(future if future.done() else self._watch)

    def _result(self, future: futures.Future[Any]) -> Any:
        if (error := future.exception()) and self._pool.is_lost():  # Dask has many ways of saying so
            problem = f"The Dask scheduler at {self._pool.address} has been lost. Every finished trial is in the cache."
            raise TunerError(f"{problem} Resume with --continue, on a cluster or without one.")
        if error and not isinstance(error, TunerError | FilesLost | OSError):
            raise TunerError(f"Dask cannot run the tasks: {one_line(error)}. Does the scheduler have the same tuner?")
        return future.result()
