"""Seeing jobs through an executor: the deadline, a second try after a kill, and their files and answers."""

import math
import shutil
import time
from pathlib import Path
from typing import TypeVar

from tuner.core.errors import OutOfTimeError, TunerError
from tuner.core.plain import from_plain
from tuner.core.progress import Progress
from tuner.execution.protocol import Executor, FilesLost, Job, Outcome
from tuner.measure.messages import was_killed

T = TypeVar("T")
_TICK_SECONDS = 0.25


class JobQueue:
    """The jobs that are out. It does not know what they do."""

    def __init__(self, executor: Executor, progress: Progress) -> None:
        self.executor = executor
        self.progress = progress
        self._out: dict[int, tuple[int, Job | None]] = {}
        """By the executor's ticket: the ticket that the caller has, and the job if it may have a second try."""
        self.deadline = math.inf
        """On the monotonic clock. Past it, whatever is under way ends with OutOfTimeError."""

    def submit(self, job: Job) -> int:
        ticket = self.executor.submit(job)
        self._out[ticket] = ticket, job
        return ticket

    def next_outcome(self) -> tuple[int, Outcome] | None:
        """The next job to end, or None after a moment. A job that is killed from outside gets a second try."""
        seconds_left = self.deadline - time.monotonic()
        if seconds_left <= 0:
            self.cancel()
            raise OutOfTimeError(f"--tuningTimeOut ran out at this step: {self.progress.doing}. Give it more time.")
        ended = self.executor.wait(min(_TICK_SECONDS, seconds_left))
        if ended is None:
            self.progress.tick()
            return None
        executor_ticket, outcome = ended
        ticket, retry = self._out.pop(executor_ticket)
        if retry and was_killed(outcome.error):
            self.progress.say(f"A worker was {outcome.error}. Trying again.")
            self.executor.discard(outcome)
            self._out[self.executor.submit(retry)] = ticket, None
            return None
        return ticket, outcome

    def cancel(self) -> None:
        self.executor.cancel()
        self._out.clear()

    def run(self, job: Job) -> Outcome:
        """Run one job while no other is out."""
        self.submit(job)
        ended = None
        while ended is None:
            ended = self.next_outcome()
        _, outcome = ended
        return outcome

    def run_and_fetch(self, job: Job, folder: Path) -> Outcome:
        """Also bring its files into `folder`, if it ends well."""
        outcome = self.run(job)
        while outcome.state == "done" and not self._fetch(outcome, folder):
            outcome = self.run(job)
        self.executor.discard(outcome)
        return outcome

    def _fetch(self, outcome: Outcome, folder: Path) -> bool:
        """False where the worker that held the files is gone."""
        shutil.rmtree(folder, ignore_errors=True)
        try:
            self.executor.fetch(outcome, folder)
        except FilesLost:
            return False
        return True


def answer_of(outcome: Outcome, kind: type[T]) -> T:
    if outcome.state == "refused":
        raise TunerError(outcome.error)
    if outcome.state == "timed-out":
        raise TunerError(f"A worker {outcome.error}. Check the model, or raise --trialTimeOut and --tuningTimeOut.")
    if outcome.state != "done":
        raise TunerError(f"A worker {outcome.error}. Run with --verbose to see all that it printed.")
    return from_plain(outcome.result, kind)
