"""How much of the CPU other programs take. Under load, fewer threads win a race that they lose on a quiet machine."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_BUSY_SHARE = 0.2
"""A judgement: well above what an idle system and the sweep's own parent take, and below one busy core in four."""
_MIN_CORE_SECONDS = 0.5
"""The kernel counts in hundredths of a second, so over less than this one tick is more than 2%."""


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
    busy_ticks = 0
    for name, *ticks in lines:
        if name in cores:
            user, nice, system = map(int, ticks[:3])
            busy_ticks += user + nice + system
    busy_seconds = busy_ticks / os.sysconf("SC_CLK_TCK")
    return CpuUse(busy_seconds - time.process_time(), len(cores) * time.monotonic())


def busy_share(spells: Iterable[CpuUse]) -> float | None:
    """The share that others took, if it is enough to mislead."""
    others = 0.0
    capacity = 0.0
    for spell in spells:
        others += spell.others
        capacity += spell.capacity
    if capacity < _MIN_CORE_SECONDS or others <= _BUSY_SHARE * capacity:
        return None
    return others / capacity
