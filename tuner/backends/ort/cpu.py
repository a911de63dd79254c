"""What this CPU is, as far as it changes an engine's speed, and how much of it this process may use."""

import math
import os
import platform
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

_ROOT = Path("/")
_CGROUP_MOUNT = re.compile(r"^\S+ \S+ \S+ (\S+) (\S+) .* - cgroup(2?) \S+ (\S+)$", re.MULTILINE)
_VECTOR_FLAGS = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX"}
_INT8_FLAGS = {"amx_int8": "AMX", "avx512_vnni": "VNNI", "avx_vnni": "VNNI", "i8mm": "I8MM", "asimddp": "dot product"}


def core_count() -> int:
    """The logical cores that this process can keep busy, by its affinity and its cgroup's quota."""
    return min([len(_allowed()), *_quotas()])


def pool_size() -> int | None:
    """One thread for each physical core within a CPU limit, or None if there is no limit.

    Left alone, the runtime starts a thread for each of the host's cores and pins it there, whatever the limit.
    """
    cores = core_count()
    if cores >= (os.cpu_count() or 1):
        return None
    siblings = (_text(f"sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list") or core for core in _allowed())
    return min(cores, len(set(siblings)))


def description() -> str:
    """Such as 'AMD EPYC (2 cores, AVX-512, VNNI)'."""
    name = _facts().get("model name") or platform.processor() or platform.machine()
    cores = core_count()
    parts = [f"{cores} core{'s' * (cores > 1)}", _best(_VECTOR_FLAGS), _best(_INT8_FLAGS)]
    return f"{name} ({', '.join(filter(None, parts))})"


def _allowed() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _quotas() -> Iterator[int]:
    """In cores, rounded up. See the kernel's cgroup-v2 and sched-bwc documents."""
    for group in _cgroups():
        words = _text(group / "cpu.max").split() or [
            _text(group / f"cpu.cfs_{part}_us") for part in ("quota", "period")
        ]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            yield math.ceil(int(words[0]) / int(words[1]))


def _cgroups() -> Iterator[PurePosixPath]:
    """The folders of this process's cgroups, v1 and v2, and of those above them, whose quotas bind it too."""
    member = re.findall(r"^\d+:([^:]*):(.*)$", _text("proc/self/cgroup"), re.MULTILINE)
    paths = {controller: PurePosixPath(path) for controllers, path in member for controller in controllers.split(",")}
    for root, mount, version, options in _CGROUP_MOUNT.findall(_text("proc/self/mountinfo")):
        path = paths.get("") if version else paths.get("cpu") if "cpu" in options.split(",") else None
        if path is not None:
            # A container may have its own group mounted as the top, yet be told the host's path to it.
            inner = path.relative_to(root) if path.is_relative_to(root) and ".." not in path.parts else PurePosixPath()
            yield from (mount.lstrip("/") / folder for folder in (inner, *inner.parents))


def _text(path: str | PurePosixPath) -> str:
    try:
        return (_ROOT / path).read_text(errors="replace").strip()
    except OSError:
        return ""


def _best(names: dict[str, str]) -> str | None:
    flags = (_facts().get("flags") or _facts().get("Features") or "").split()
    return next((name for flag, name in names.items() if flag in flags), None)


@cache
def _facts() -> dict[str, str]:
    first_core = _text("proc/cpuinfo").partition("\n\n")[0]
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_core.splitlines())}
