"""One job, from inside its own process."""

import errno
import os
import pkgutil
import shutil
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from tuner.core.errors import TunerError
from tuner.core.files import sha256
from tuner.core.plain import Plain, to_json

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_DISK_TEXTS = (*map(os.strerror, _DISK_ERRORS), "Failed to write external initializers")
_MIN_FREE_BYTES = 64 << 10


@dataclass(frozen=True)
class Launch:
    """A job as one machine runs it."""

    function: str
    request: Plain
    folder: str
    """Does not exist yet. The job's output folder and its scratch folder go inside."""
    moved: dict[str, str]
    """The local copy of each input that came from another machine."""
    time_limit: float | None
    verbose: bool
    device: str | None


@dataclass(frozen=True)
class JobContext:
    """A job's folders, and its line to the process that watches it."""

    out: Path
    scratch: Path
    moved: dict[str, str]
    channel: TextIO

    @property
    def kept(self) -> Path:
        """Where a job may leave what saves time for the sweep's later jobs on this machine. It may not exist yet."""
        return self.out.parents[1] / "kept"

    def locate(self, path: str | Path) -> Path:
        return Path(self.moved.get(str(path), path))

    def begin(self, doing: str, time_limit: float | None = None) -> None:
        """Say what the job is doing, so that a crash report can. The limit holds until its next step."""
        print(to_json({"stage": doing, "step_limit": time_limit}), file=self.channel, flush=True)


def is_disk_full(error: BaseException) -> bool:
    """Libraries in C++ pass the reason on as text, or not at all."""
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return True
    if any(text in str(error) for text in _DISK_TEXTS):
        return True
    try:  # a worker's TMPDIR is beside its output
        return shutil.disk_usage(os.environ["TMPDIR"]).free < _MIN_FREE_BYTES
    except (KeyError, OSError):
        return False


def perform(order: Launch, channel: TextIO) -> None:
    context = JobContext(Path(order.folder, "out"), Path(order.folder, "scratch"), order.moved, channel)
    try:
        context.out.mkdir(parents=True)
        context.scratch.mkdir()
        os.environ["TMPDIR"] = str(context.scratch)  # so that a killed library leaves nothing in /tmp
        result = pkgutil.resolve_name(order.function)(order.request, context)
        files = {str(path.relative_to(context.out)): sha256(path) for path in context.out.rglob("*") if path.is_file()}
        message = to_json({"state": "done", "result": result, "files": dict(sorted(files.items()))})
    except BaseException as error:
        message = to_json(_failure(error, context))
    print(message, file=channel, flush=True)


def _failure(error: BaseException, context: JobContext) -> Plain:
    if is_disk_full(error):
        reason = next((text for text in _DISK_TEXTS if text in str(error)), os.strerror(errno.ENOSPC))
        return {"state": "refused", "error": f"Cannot write in {context.out.parents[1]}: {reason}. Free some space."}
    if isinstance(error, TunerError) or type(error).__name__ in ("RouteError", "WorkloadError"):
        return {"state": "refused", "error": str(error)}
    traceback.print_exception(error)
    reason = "out of memory" if isinstance(error, MemoryError) else f"{type(error).__name__}: {error}"
    return {"state": "crashed", "error": reason[:2000]}
