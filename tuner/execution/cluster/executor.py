"""The executor that runs jobs on Dask workers. Dask's event loop has a thread of its own, so Ctrl-C acts at once."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import logging
import queue
import shutil
import threading
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from tuner.core.files import write_error
from tuner.core.plain import Plain
from tuner.core.progress import Progress
from tuner.execution.cluster.connection import Connection, check_address
from tuner.execution.cluster.dispatcher import Dispatcher
from tuner.execution.cluster.opening import ClusterRequest
from tuner.execution.cluster.own_cluster import OwnCluster
from tuner.execution.cluster.roster import Roster
from tuner.execution.protocol import Job, Outcome

T = TypeVar("T")
_TICK_SECONDS = 0.25
_FAREWELL_SECONDS = 0.35


class ClusterExecutor:
    def __init__(self, settings: ClusterRequest, work: Path, progress: Progress) -> None:
        if not settings.devices:
            check_address(settings.scheduler or "")
        self._progress = progress
        self._own = OwnCluster(settings.devices, work, settings.verbose) if settings.devices else None
        self._in_place = settings.inputs if self._own else set()
        """Our own workers read the user's files where they are, so plugins and functions find their neighbours."""
        self._news: queue.SimpleQueue[str | tuple[int, Outcome] | None] = queue.SimpleQueue()
        """Notes for the user, and jobs that have ended. None only wakes the reader."""
        self._failure: Exception | None = None
        self._tickets = itertools.count()
        self._out: dict[int, concurrent.futures.Future[None]] = {}
        self._roster = Roster(self._news.put, len(settings.devices))
        self._connection: Connection | None = None
        self._watches: list[asyncio.Task[None]] = []
        self._log = logging.getLogger("distributed")
        self._log_level = self._log.level
        self._log.setLevel(logging.WARNING if settings.verbose else logging.CRITICAL + 1)
        self._loop = asyncio.new_event_loop()
        if not settings.verbose:
            self._loop.set_exception_handler(lambda loop, context: None)
        self._thread = threading.Thread(target=self._loop.run_forever, name="tuner-dask", daemon=True)
        self._thread.start()
        try:
            progress.begin("Starting the workers" if self._own else f"Connecting to {settings.scheduler}")
            self._finish(self._open(settings))
        except BaseException:
            self.close()
            raise

    def slots(self) -> int:
        return max(1, len(self._roster.admitted))

    def require(self, probe: Job, expected: Plain) -> None:
        async def require() -> None:
            self._dispatcher.require(self._travelling(probe), expected)

        self._finish(require())

    def submit(self, job: Job) -> int:
        ticket = next(self._tickets)

        async def run() -> None:
            self._news.put((ticket, await self._dispatcher.run(self._travelling(job))))

        self._out[ticket] = self._begin(self._guarded(run))
        return ticket

    def wait(self, timeout: float) -> tuple[int, Outcome] | None:
        deadline = time.monotonic() + timeout
        while True:
            failure = self._failure
            try:
                # Jobs that ended before a failure are still worth recording.
                news = self._news.get(timeout=0 if failure else max(0.0, deadline - time.monotonic()))
            except queue.Empty:
                if failure:
                    raise failure from None
                return None
            if isinstance(news, str):
                self._progress.note(news)
            elif news and self._out.pop(news[0], None):
                return news
            elif news:
                self.discard(news[1])

    def fetch(self, outcome: Outcome, folder: Path) -> None:
        try:
            self._finish(self._dispatcher.fetch(outcome, folder))
        except BaseException as error:
            shutil.rmtree(folder, ignore_errors=True)
            if isinstance(error, OSError):
                raise write_error(folder, error) from None
            raise
        finally:
            self.discard(outcome)

    def discard(self, outcome: Outcome) -> None:
        self._begin(self._dispatcher.discard(outcome))

    def cancel(self) -> None:
        while self._out:
            self._out.popitem()[1].cancel()

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self.cancel()
        try:
            with contextlib.suppress(TimeoutError):
                self._begin(self._close()).result(3 * _FAREWELL_SECONDS)
        finally:
            if self._own:
                self._own.kill_workers()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(_TICK_SECONDS)
            if not self._thread.is_alive():
                self._loop.close()
            self._log.setLevel(self._log_level)

    def _travelling(self, job: Job) -> Job:
        return replace(job, inputs={path: files for path, files in job.inputs.items() if path not in self._in_place})

    async def _open(self, settings: ClusterRequest) -> None:
        self._connection = await (self._own.open() if self._own else Connection.open(settings.scheduler or ""))
        self._dispatcher = Dispatcher(self._connection, self._roster, settings.gpu)
        watches = [self._dispatcher.watch, *([self._own.watch] if self._own else [])]
        self._watches = [asyncio.create_task(self._guarded(watch)) for watch in watches]

    async def _close(self) -> None:
        for watch in self._watches:
            watch.cancel()
        farewells = []
        if self._watches and self._connection and not self._connection.is_broken:
            farewells.append(self._dispatcher.close)
        if self._connection:
            farewells.append(self._connection.close)
        if self._own:
            farewells.append(self._own.close)
        for farewell in farewells:
            await asyncio.wait([asyncio.ensure_future(farewell())], timeout=_FAREWELL_SECONDS)
        if rest := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in rest:
                task.cancel()
            await asyncio.wait(rest, timeout=_FAREWELL_SECONDS / 5)

    async def _guarded(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        try:
            await work()
        except Exception as error:
            is_lost = self._connection and self._connection.is_broken
            self._failure = self._failure or (self._connection.lost() if self._connection and is_lost else error)
            self._news.put(None)

    def _begin(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _finish(self, work: Coroutine[Any, Any, T]) -> T:
        future = self._begin(work)
        try:
            while not concurrent.futures.wait([future], _TICK_SECONDS).done:
                if self._failure:
                    raise self._failure
                self._progress.tick()
            return future.result()
        finally:
            future.cancel()
