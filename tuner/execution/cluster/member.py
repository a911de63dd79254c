"""One worker as the tuner sees it: calls to its station, and files to and from it. All goes by way of the scheduler."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from tuner.core.errors import TunerError
from tuner.core.files import sync
from tuner.core.plain import Plain
from tuner.execution.cluster import station
from tuner.execution.cluster.connection import one_line
from tuner.execution.cluster.messages import CHUNK_BYTES, WorkerFault, has_failed, inside, name_of
from tuner.execution.protocol import FileSet, Job, Outcome

T = TypeVar("T")
_NEWS_SECONDS = 5
"""How long after a broken call the scheduler has to report the worker lost."""


class WorkerGone(Exception):
    """It has been lost or left out."""


async def unless(event: asyncio.Event, work: Awaitable[T]) -> T:
    """Raises WorkerGone if the event comes first."""
    task, watch = asyncio.ensure_future(work), asyncio.ensure_future(event.wait())
    try:
        await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise WorkerGone
        return task.result()
    finally:
        task.cancel()
        watch.cancel()


class Member:
    def __init__(self, client: Any, sweep: str, address: str) -> None:
        self._client, self._sweep = client, sweep
        self.address = self.name = address
        self.gone = asyncio.Event()
        self.has_died = False
        """As opposed to having been retired or left out."""
        self.has_station = False
        self.device: str | None = None
        self.probed: Plain | None = None
        """The request of the probe that gave `platform`."""
        self.platform: Plain = {}
        self.working: set[str] = set()
        """The functions whose latest job here worked."""
        self.false_failures = 0
        """How many jobs in a row have failed here and then worked elsewhere."""

    def record(self, job: Job, outcome: Outcome) -> None:
        if has_failed(outcome):
            self.working.discard(job.function)
        else:
            self.working.add(job.function)
            self.false_failures = 0

    def shares_device_with(self, other: "Member") -> bool:
        return self.device is not None and self.device == other.device

    async def open(self, version: str, gpu: int | None) -> None:
        self.name = await self._run(station.open_station, self._client.id, version, gpu)
        self.has_station = True

    async def close(self) -> None:
        with contextlib.suppress(Exception):  # a station that hears nothing closes once the tuner has gone
            await self._client.run(station.close_station, self._sweep, workers=[self.address])

    async def call(self, method: str, *arguments: object) -> Any:
        return await self._run(station.call, method, arguments)

    async def fail(self, reason: str) -> NoReturn:
        """For trouble that is most often the first sign of a worker's end."""
        await unless(self.gone, asyncio.sleep(_NEWS_SECONDS))
        raise WorkerFault(reason)

    async def send(self, files: FileSet) -> None:
        label = name_of(files)
        for name, sha in files.hashes.items():
            path, digest, offset = Path(files.folder, name), hashlib.sha256(), 0
            while True:
                chunk = await asyncio.to_thread(_read, path, offset)
                digest.update(chunk)
                await self.call("write", label, name, offset, chunk)
                offset += len(chunk)
                if len(chunk) < CHUNK_BYTES:
                    break
            if digest.hexdigest() != sha:
                raise TunerError(f"{path} has changed during the sweep. Put it back and --continue.")
        if damaged := await self.call("accept", label, files.hashes):
            raise WorkerFault(f"{damaged} reached it damaged")

    async def receive(self, key: str, hashes: Mapping[str, str], folder: Path) -> None:
        """An OSError is this machine's."""
        folder.mkdir()
        for name, sha in hashes.items():
            path, digest = inside(folder, name), hashlib.sha256()
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                while True:
                    chunk = await self.call("read", key, name, file.tell())
                    digest.update(chunk)
                    file.write(chunk)
                    if len(chunk) < CHUNK_BYTES:
                        break
            if digest.hexdigest() != sha:
                raise WorkerFault(f"{name} came back from it damaged")
            await asyncio.to_thread(sync, path)

    async def _run(self, function: Callable[..., object], *arguments: object) -> Any:
        """Raises WorkerGone or WorkerFault."""
        if self.gone.is_set():
            raise WorkerGone
        try:
            answers = await unless(
                self.gone, self._client.run(function, self._sweep, *arguments, workers=[self.address])
            )
        except (WorkerGone, WorkerFault):
            raise
        except Exception as error:
            # Dask passes on a failure to unpickle a function as text.
            if isinstance(error, ImportError) or str(error).startswith(("ImportError", "ModuleNotFoundError")):
                raise WorkerFault(f"it needs the same tuner installed ({one_line(error)})") from None
            await self.fail(f"a call to it failed ({one_line(error)})")
        return answers[self.address]


def _read(path: Path, offset: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)
    except OSError as error:
        raise TunerError(f"Cannot read {path}: {error.strerror}. Put it back and --continue.") from None
