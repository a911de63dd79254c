"""The build flags whose text has a grammar of its own, and those that a back end must refuse."""

import re

from tuner.backends.options import BackendOptions
from tuner.backends.trt.library import Edition
from tuner.core.errors import TunerError, suggestion
from tuner.core.files import check_writable

_POOLS = {"workspace": "WORKSPACE", "tacticSharedMem": "TACTIC_SHARED_MEMORY"}
_DLA_POOLS = ("dlasram", "dlalocaldram", "dlaglobaldram")
_SIZE = re.compile(r"([0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})\s*(?:([KMG])(?:iB|B)?|(B))?", re.IGNORECASE)
_UNITS = {"B": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_TACTIC_SOURCES = ("EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS")
_REMOVED_SOURCES = ("CUBLAS", "CUBLAS_LT", "CUBLASLT", "CUDNN")


def pool_limits(text: str | None) -> dict[str, int]:
    """Bytes by the name of a MemoryPoolType."""
    pools = {name.lower(): pool for name, pool in _POOLS.items()}
    limits: dict[str, int] = {}
    for item in _items(text):
        name, _, size = (part.strip() for part in item.partition(":"))
        if name.lower() in _DLA_POOLS:
            raise TunerError(f"--memPoolSize names the DLA pool {name}, and the tuner builds for the GPU. Remove it.")
        if name.lower() not in pools:
            raise TunerError(
                f"--memPoolSize takes workspace:SIZE or tacticSharedMem:SIZE, not {item!r}.{suggestion(name, _POOLS)}"
            )
        match = _SIZE.fullmatch(size)
        limit = match and int(float(match[1]) * _UNITS[(match[2] or match[3] or "M").upper()])
        if limit is None or limit >= 1 << 63:
            raise TunerError(f"--memPoolSize takes a size such as {name}:512 (MiB) or {name}:1.5G, not {item!r}.")
        if pools[name.lower()] in limits:
            raise TunerError(f"--memPoolSize names {name} twice. Keep one.")
        limits[pools[name.lower()]] = limit
    return limits


def tactic_changes(text: str | None) -> dict[str, bool]:
    """Whether to add or drop each TacticSource that is named."""
    changes: dict[str, bool] = {}
    for item in _items(text):
        sign, name = item[0], item[1:].upper()
        if sign in "+-" and name in _REMOVED_SOURCES:
            raise TunerError(f"--tacticSources names {name}, which TensorRT 11 no longer has. Remove it.")
        if sign not in "+-" or name not in _TACTIC_SOURCES:
            raise TunerError(f"--tacticSources takes + or - before {' or '.join(_TACTIC_SOURCES)}, not {item!r}.")
        if changes.setdefault(name, sign == "+") != (sign == "+"):
            raise TunerError(f"--tacticSources both adds and drops {name}. Keep one.")
    return changes


def check_options(edition: Edition, settings: BackendOptions) -> None:
    pool_limits(settings.mem_pool_size)
    tactic_changes(settings.tactic_sources)
    if settings.sparsity == "force":
        raise TunerError(
            "--sparsity=force overwrites the model's weights, so its outputs could not be checked. "
            "Prune the model with `polygraphy surgeon prune`, and pass --sparsity=enable."
        )
    if edition.is_rtx and settings.timing_cache_file:
        raise TunerError("TensorRT-RTX has no timing cache. Remove --timingCacheFile.")
    if edition.is_rtx and settings.hardware_compatibility_level not in (None, "none"):
        raise TunerError("TensorRT-RTX engines are portable already. Remove --hardwareCompatibilityLevel.")
    if edition.is_rtx and settings.version_compatible:
        raise TunerError("TensorRT-RTX has no lean runtime to put in an engine. Remove --versionCompatible.")
    if settings.timing_cache_file:
        check_writable(settings.timing_cache_file, "--timingCacheFile")


def _items(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]
