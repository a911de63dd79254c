"""The executor that runs jobs on this machine, one at a time, so that nothing disturbs a timing."""

import itertools
import shutil
from collections import deque
from collections.abc import Callable
from pathlib import Path

from tuner.core.plain import Plain
from tuner.execution.launcher import Launcher
from tuner.execution.protocol import Job, Outcome


class LocalExecutor:
    """A queue in front of one launcher."""

    def __init__(self, folder: Path, note: Callable[[str], None]) -> None:
        self._folder, self._note = folder, note
        self._host = Launcher()
        self._tickets = itertools.count()
        self._queue: deque[tuple[int, Job]] = deque()
        self._running: int | None = None

    def slots(self) -> int:
        return 1

    def require(self, probe: Job, expected: Plain) -> None:
        """There is one machine, and the sweep's own preparation describes it."""

    def submit(self, job: Job) -> int:
        ticket = next(self._tickets)
        self._queue.append((ticket, job))
        return ticket

    def wait(self, timeout: float) -> tuple[int, Outcome] | None:
        if self._running is None:
            if not self._queue:
                return None
            self._running, job = self._queue.popleft()
            self._host.start(job, self._folder / f"job{self._running}")
        outcome = self._host.poll(timeout, self._note)
        if outcome is None:
            return None
        ticket, self._running = self._running, None
        return ticket, outcome

    def fetch(self, outcome: Outcome, folder: Path) -> None:
        Path(outcome.place, "out").rename(folder)
        self.discard(outcome)

    def discard(self, outcome: Outcome) -> None:
        if outcome.place:
            shutil.rmtree(outcome.place, ignore_errors=True)

    def cancel(self) -> None:
        self._queue.clear()
        if self._running is not None:
            self._running = None
            self._host.close()

    def close(self) -> None:
        self.cancel()
        self._host.close()
