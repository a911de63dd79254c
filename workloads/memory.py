"""Refuses work that cannot fit, before the operating system ends the process for it."""

import contextlib
import os
from pathlib import Path

from workloads.errors import WorkloadError

GIB = 2**30
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_ASSUMED_BYTES = 16 * GIB


def require_memory(needed: int, what: str, fix: str) -> None:
    # Half, since a candidate is timed while the default engine is loaded too.
    allowed = installed_bytes() // 2
    if needed > allowed:
        raise WorkloadError(
            f"{what} needs about {needed // GIB + 1:,} GiB, over half of this machine's memory "
            f"({allowed / GIB:.1f} GiB). {fix}"
        )


def installed_bytes() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else _ASSUMED_BYTES]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # Absent outside a container; "max" without a limit.
            limits.append(int(path.read_text()))
    return min(limits)
