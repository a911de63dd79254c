"""What runs on the cluster: a worker plugin for each sweep, and the tasks and calls that use it."""

import asyncio
import contextlib
import shutil
import threading
import time
from pathlib import Path
from typing import Any

from distributed import WorkerPlugin, get_worker

from tuner.core.own_packages import code_digest
from tuner.execution.cluster.files import copy_of, missing
from tuner.execution.launcher import Launcher
from tuner.execution.protocol import FileSet, Job, Outcome
from tuner.execution.worker import is_disk_full


async def install(sweep: str, client: str, dask_worker: Any) -> tuple[str, str, Path]:
    """Gives the worker's name, the digest of its tuner, and the sweep's folder on it."""
    await dask_worker.plugin_add(plugin := SweepPlugin(sweep, client, dask_worker), name=sweep)
    # `set_resources` would tell the scheduler too, which must wait until the worker has been checked.
    dask_worker.state.total_resources[sweep] = dask_worker.state.available_resources[sweep] = 1
    return str(dask_worker.name), await asyncio.to_thread(code_digest), plugin.folder


async def uninstall(sweep: str, dask_worker: Any) -> None:
    await dask_worker.plugin_remove(name=sweep)


def set_resource(sweep: str, amounts: dict[str, int], dask_scheduler: Any) -> None:
    for address in amounts.keys() & dask_scheduler.workers.keys():
        dask_scheduler.add_resources(address, {sweep: amounts[address]})
        # Dask looks again at tasks that no worker could run only when one joins.
        runnable = dask_scheduler.bulk_schedule_unrunnable_after_adding_worker(dask_scheduler.workers[address])
        dask_scheduler.transitions(runnable, f"{sweep}-{time.time()}")


def run_job(sweep: str, name: str, job: Job) -> tuple[str, Outcome | list[FileSet] | str]:
    """The worker's address, with the job's outcome, or the files that it lacks, or a fault of the worker's own."""
    try:
        return get_worker().contact_address, get_worker().plugins[sweep].run(name, job)
    except (OSError, KeyError) as error:
        return get_worker().contact_address, str(error)


def stay_busy() -> None:
    """A task that lasts until it is released. An adaptive cluster retires a worker that has none."""
    while _is_wanted():
        time.sleep(0.01)


def _is_wanted() -> bool:
    """Dask cannot interrupt a thread: it only marks the task."""
    worker = get_worker()
    is_open = worker.status.name not in ("closing", "closed")
    return bool(is_open and worker.state.tasks[worker.get_current_task()].state in ("executing", "resumed"))


class SweepPlugin(WorkerPlugin):  # type: ignore[misc]
    """Keeps one sweep's files and fork server on a worker, and removes them when the sweep ends."""

    def __init__(self, sweep: str, client: str, worker: Any) -> None:
        self.folder = Path(worker.local_directory, sweep).absolute()
        self._sweep, self._worker, self._launcher = sweep, worker, Launcher()
        self._busy, self._is_closed = threading.Lock(), False
        self._watch = asyncio.create_task(self._end_with(client))

    async def teardown(self, worker: Any) -> None:
        self._is_closed = True
        await asyncio.to_thread(self._tidy_up)

    def run(self, name: str, job: Job) -> Outcome | list[FileSet]:
        with self._busy, contextlib.ExitStack() as stack:
            if absent := missing(job.inputs.values(), self.folder):
                return absent
            self._tell(running=name)
            stack.callback(self._tell, running="")
            outcome = self._launch(job, self.folder / name)
            if outcome.state == "refused" and is_disk_full(Exception(outcome.error)):
                raise OSError(outcome.error)
            if outcome.failure and job.control and (reason := self._launch(job.control, self.folder / "again").failure):
                raise OSError(f"an engine that works elsewhere fails on it: {reason}")
            return outcome

    def _launch(self, job: Job, folder: Path) -> Outcome:
        shutil.rmtree(folder, ignore_errors=True)  # Dask runs a task again if its result is lost
        copies = {path: str(copy_of(files, self.folder, path)) for path, files in job.inputs.items()}
        self._launcher.start(job, folder, copies)
        while (outcome := self._launcher.poll(0.1, lambda note: self._tell(note=note))) is None:
            if self._is_closed or not _is_wanted():
                self._launcher.close()
                raise OSError("it is closing")
        return outcome

    def _tell(self, **news: str) -> None:
        self._worker.log_event(self._sweep, {"address": self._worker.contact_address, **news})

    async def _end_with(self, client: str) -> None:
        """A tuner that is killed cannot uninstall its plugins."""
        while not self._is_closed:
            await asyncio.sleep(2)
            with contextlib.suppress(OSError, RuntimeError):  # a worker that has lost its scheduler closes anyway
                events = [] if self._busy.locked() else await self._worker.scheduler.events(topic=client)
                if not self._is_closed and any(event.get("action") == "remove-client" for _, event in events):
                    await uninstall(self._sweep, self._worker)

    def _tidy_up(self) -> None:
        with self._busy:
            self._launcher.close()
            shutil.rmtree(self.folder, ignore_errors=True)
