"""The executor seam. Jobs are plain data in and out, with their files named by hash."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from tuner.core.plain import Plain


@dataclass(frozen=True)
class FileSet:
    """Files that must stay together, such as a model and its weights."""

    folder: str
    hashes: dict[str, str]
    """SHA-256 by path within the folder."""


@dataclass(frozen=True)
class Job:
    """A call to make in a process of its own."""

    function: str
    """As module:name. It takes the request and a JobContext, and returns plain data or dataclasses."""
    request: Plain
    inputs: dict[str, FileSet] = field(default_factory=dict)
    """By the path that the request names: the set's folder, or a file in it."""
    time_limit: float | None = None
    preload: tuple[str, ...] = ()
    verbose: bool = False
    control: "Job | None" = None
    """A job that is known to work, and reads only this one's inputs. A cluster drops a worker on which both fail."""
    device: str | None = None
    """What it must have to itself: `cpu` for the cores that it may use, or `gpu:N`. None where it needs no device."""


@dataclass(frozen=True)
class Outcome:
    """How a job ended."""

    state: Literal["done", "refused", "crashed", "timed-out"]
    """A job is refused for bad input or a full disk, which is no route's fault."""
    result: Any = None
    error: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    """SHA-256 of what the job left in its output folder."""
    seconds: float = 0.0
    place: str = ""
    """Where those files lie, in a form that only the executor reads."""

    @property
    def failure(self) -> str | None:
        """Why it failed, be it in its process or by its own account."""
        return self.error or (self.result.get("error") if isinstance(self.result, dict) else None)


class FilesLost(Exception):
    """The worker that held a job's files is gone, so the job must run again."""


class Executor(Protocol):
    """Runs jobs, here or on a cluster."""

    def slots(self) -> int:
        """How many jobs are worth having out at once just now. At least 1."""

    def require(self, probe: Job, expected: Plain) -> None:
        """From now on use only workers on which the probe's result holds these values.

        Where none are expected yet, use those of the commonest kind among the workers on which it runs.
        """

    def submit(self, job: Job) -> int:
        """Queue a job, and give its ticket."""

    def wait(self, timeout: float) -> tuple[int, Outcome] | None:
        """The next job to end, or None if none does in time. Raises TunerError where no job can run any more."""

    def fetch(self, outcome: Outcome, folder: Path) -> None:
        """Move a job's files into a folder that does not exist yet. Raises FilesLost."""

    def discard(self, outcome: Outcome) -> None:
        """Delete a job's files, unless they have been fetched."""

    def cancel(self) -> None:
        """End every job that is out. None of them is reported."""

    def close(self) -> None:
        """Cancel, and leave no process behind, within a second."""
