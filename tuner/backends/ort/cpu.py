"""What this CPU is, as far as it changes a saved graph or its speed."""

import os
import platform
from functools import cache
from pathlib import Path

_VECTOR_FLAGS = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX"}
_INT8_FLAGS = {"amx_int8": "AMX", "avx512_vnni": "VNNI", "avx_vnni": "VNNI", "i8mm": "I8MM", "asimddp": "dot product"}


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def description() -> str:
    """Such as 'AMD EPYC (2 cores, AVX-512, VNNI)'."""
    name = _facts().get("model name") or platform.processor() or platform.machine()
    cores = core_count()
    parts = [f"{cores} core{'s' * (cores > 1)}", _best(_VECTOR_FLAGS), _best(_INT8_FLAGS)]
    return f"{name} ({', '.join(filter(None, parts))})"


def layout_family() -> str:
    """CPUs of one family lay out blocked convolution weights alike: in sixteens with AVX-512, else in eights."""
    machine = platform.machine().lower().replace("amd64", "x86_64")
    return f"{machine} {'with' if _best(_VECTOR_FLAGS) == 'AVX-512' else 'without'} AVX-512" if _facts() else machine


def _best(names: dict[str, str]) -> str | None:
    flags = (_facts().get("flags") or _facts().get("Features") or "").split()
    return next((name for flag, name in names.items() if flag in flags), None)


@cache
def _facts() -> dict[str, str]:
    try:
        first_core = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
    except OSError:
        return {}
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_core.splitlines())}
