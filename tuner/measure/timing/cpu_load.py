"""How much of the CPU other programs take. Under load, fewer threads win a race that they lose on a quiet machine."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_BUSY_SHARE = 0.2
_MIN_CORE_SECONDS = 0.5  # the kernel counts in hundredths of a second


@dataclass(frozen=True)
class CpuUse:
    """In core-seconds, over the cores that this process may use. Zero where the system does not say."""

    others: float = 0.0
    capacity: float = 0.0

    def since(self, earlier: "CpuUse") -> "CpuUse":
        return CpuUse(self.others - earlier.others, self.capacity - earlier.capacity)


def cpu_use() -> CpuUse:
    try:
        cores = {f"cpu{number}" for number in os.sched_getaffinity(0)}
        lines = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    except (AttributeError, OSError):
        return CpuUse()
    user, nice, system = (sum(int(line[at]) for line in lines if line[0] in cores) for at in (1, 2, 3))
    busy = (user + nice + system) / os.sysconf("SC_CLK_TCK")
    return CpuUse(busy - time.process_time(), len(cores) * time.monotonic())


def busy_share(spells: Iterable[CpuUse]) -> float | None:
    """The share that others took, if it is enough to mislead."""
    others, capacity = map(sum, zip((0.0, 0.0), *((spell.others, spell.capacity) for spell in spells), strict=True))
    return others / capacity if capacity >= _MIN_CORE_SECONDS and others > _BUSY_SHARE * capacity else None
