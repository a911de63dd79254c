"""The flags whose text has a grammar of its own, and those that a back end must refuse."""

import re
from collections.abc import Mapping

from tuner.backends.options import BackendOptions
from tuner.backends.trt.library import Edition
from tuner.core.errors import TunerError, suggestion
from tuner.core.files import check_writable

POOLS = {"workspace": "WORKSPACE", "tacticSharedMem": "TACTIC_SHARED_MEMORY"}
_DLA_POOLS = ("dlasram", "dlalocaldram", "dlaglobaldram")
_SIZE = re.compile(r"([0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})\s*(?:([KMG])(?:iB|B)?|(B))?", re.IGNORECASE)
_UNITS = {"B": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
TACTIC_SOURCES = ("EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS")
_SOURCES_OF_10 = ("CUBLAS", "CUBLAS_LT", "CUDNN")
PREVIEW_FEATURES = {
    "aliasedPluginIO1003": "ALIASED_PLUGIN_IO_10_03",
    "runtimeActivationResize": "RUNTIME_ACTIVATION_RESIZE_10_10",
}
TEMPFILE_CONTROLS = {"in_memory": "ALLOW_IN_MEMORY_FILES", "temporary": "ALLOW_TEMPORARY_FILES"}
IO_FORMATS = {"chw": "LINEAR"} | {
    name.lower(): name
    for name in "CHW2 CHW4 CHW16 CHW32 CDHW32 HWC HWC8 HWC16 DHWC DHWC8".split()  # noqa: SIM905
}
IO_TYPES = {"fp32": "FLOAT", "fp16": "HALF"} | {
    name: name.upper() for name in ("bf16", "fp8", "int8", "int32", "int64", "uint8", "bool")
}
NO_STREAMING, AUTOMATIC_STREAMING = "-2", "-1"


def pool_limits(text: str | None) -> dict[str, int]:
    """Bytes by the name of a MemoryPoolType."""
    pools = {name.lower(): pool for name, pool in POOLS.items()}
    limits: dict[str, int] = {}
    for item in items(text):
        name, _, size = (part.strip() for part in item.partition(":"))
        if name.lower() in _DLA_POOLS:
            raise TunerError(f"--memPoolSize names the DLA pool {name}, and the tuner builds for the GPU. Remove it.")
        if name.lower() not in pools:
            raise TunerError(
                f"--memPoolSize takes workspace:SIZE or tacticSharedMem:SIZE, not {item!r}.{suggestion(name, POOLS)}"
            )
        if (limit := _bytes(size, "M")) is None:
            raise TunerError(f"--memPoolSize takes a size such as {name}:512 (MiB) or {name}:1.5G, not {item!r}.")
        if pools[name.lower()] in limits:
            raise TunerError(f"--memPoolSize names {name} twice. Keep one.")
        limits[pools[name.lower()]] = limit
    return limits


def tactic_changes(text: str | None) -> dict[str, bool]:
    """Whether to add or drop each TacticSource that is named."""
    changes: dict[str, bool] = {}
    for item in items(text):
        sign, name = item[0], item[1:].upper().replace("CUBLASLT", "CUBLAS_LT")
        if sign not in "+-" or name not in TACTIC_SOURCES + _SOURCES_OF_10:
            raise TunerError(f"--tacticSources takes + or - before {' or '.join(TACTIC_SOURCES)}, not {item!r}.")
        if changes.setdefault(name, sign == "+") != (sign == "+"):
            raise TunerError(f"--tacticSources both adds and drops {name}. Keep one.")
    return changes


def preview_changes(text: str | None) -> dict[str, bool]:
    """Whether to turn each PreviewFeature that is named on or off."""
    changes = {}
    for item in items(text):
        if item[0] not in "+-" or not (feature := _look_up(item[1:], PREVIEW_FEATURES)):
            raise TunerError(f"--preview takes + or - before {' or '.join(PREVIEW_FEATURES)}, not {item!r}.")
        changes[feature] = item[0] == "+"
    return changes


def tempfile_changes(text: str | None) -> dict[str, bool]:
    """Whether to allow each TempfileControlFlag that is named."""
    changes = {}
    for item in items(text):
        name, _, word = item.partition(":")
        if not (control := _look_up(name, TEMPFILE_CONTROLS)) or word.strip().lower() not in ("allow", "deny"):
            raise TunerError(f"--tempfileControls takes in_memory or temporary, then :allow or :deny, not {item!r}.")
        changes[control] = word.strip().lower() == "allow"
    return changes


def io_formats(flag: str, text: str | None) -> list[tuple[str | None, set[str]]]:
    """For each entry, the DataType if it names one, and its TensorFormats."""
    entries = []
    for item in items(text):
        type_name, _, names = item.rpartition(":")
        if "dla" in names.lower():
            raise TunerError(f"{flag} names a DLA format in {item!r}, and the tuner builds for the GPU. Remove it.")
        dtype, formats = _look_up(type_name, IO_TYPES), [_look_up(name, IO_FORMATS) for name in names.split("+")]
        if None in formats or (type_name and not dtype):
            raise TunerError(
                f"{flag} takes entries such as chw, hwc8+chw2 or fp16:hwc8, not {item!r}. "
                f"The formats are {', '.join(IO_FORMATS)}."
            )
        entries.append((dtype, set(filter(None, formats))))
    return entries


def streaming_budget(text: str, streamable: int) -> int:
    """The bytes of weights to keep on the GPU, for any value but the automatic one."""
    if text == NO_STREAMING:
        return streamable
    if re.fullmatch(r"[0-9]{1,3}(\.[0-9]*)?%", text) and float(text[:-1]) <= 100:
        return int(streamable * float(text[:-1]) / 100)
    if (size := _bytes(text, "B")) is None:
        raise TunerError(
            f"--weightStreamingBudget takes -2 (off), -1 (automatic), a share such as 50% or a size such as 2G, "
            f"not {text!r}."
        )
    return min(size, streamable)


def matches(pattern: str, name: str) -> bool:
    """As in trtexec, a pattern may hold one wildcard."""
    start, wildcard, end = pattern.partition("*")
    return name.startswith(start) and name[len(start) :].endswith(end) if wildcard else name == pattern


def check_options(edition: Edition, settings: BackendOptions) -> None:
    pool_limits(settings.mem_pool_size)
    tactic_changes(settings.tactic_sources)
    preview_changes(settings.preview)
    tempfile_changes(settings.tempfile_controls)
    io_formats("--inputIOFormats", settings.input_io_formats)
    io_formats("--outputIOFormats", settings.output_io_formats)
    if settings.weight_streaming_budget not in (None, AUTOMATIC_STREAMING):
        streaming_budget(settings.weight_streaming_budget or "", 0)
    if settings.sparsity == "force":
        raise TunerError(
            "--sparsity=force overwrites the model's weights, so its outputs could not be checked. "
            "Prune the model with `polygraphy surgeon prune`, and pass --sparsity=enable."
        )
    if edition.is_rtx and settings.timing_cache_file:
        raise TunerError("TensorRT-RTX has no timing cache. Remove --timingCacheFile.")
    if edition.is_rtx and settings.hardware_compatibility_level not in (None, "none"):
        raise TunerError("TensorRT-RTX engines are portable already. Remove --hardwareCompatibilityLevel.")
    if edition.is_rtx and settings.runtime_platform == "WindowsAMD64":
        raise TunerError("TensorRT-RTX engines are portable already. Remove --runtimePlatform.")
    if edition.is_rtx and settings.version_compatible:
        raise TunerError("TensorRT-RTX has no lean runtime to put in an engine. Remove --versionCompatible.")
    _check_combinations(settings)
    if settings.timing_cache_file:
        check_writable(settings.timing_cache_file, "--timingCacheFile")


def _check_combinations(settings: BackendOptions) -> None:
    is_portable = settings.version_compatible or settings.hardware_compatibility_level == "ampere+"
    builds = settings.load_engine is None
    faults = {
        "--excludeLeanRuntime and --leanDLLPath need --versionCompatible. Add it.": (
            builds and (settings.exclude_lean_runtime or settings.lean_dll_path) and not settings.version_compatible
        ),
        "--weightStreamingBudget needs --allowWeightStreaming. Add it.": (
            builds and settings.weight_streaming_budget is not None and not settings.allow_weight_streaming
        ),
        "--pluginInstanceNorm cannot go in a version-compatible or ampere+ engine. Remove it.": (
            settings.plugin_instance_norm and is_portable
        ),
        "An engine for Windows cannot be run or checked here. Add --skipInference, or remove --runtimePlatform.": (
            settings.runtime_platform == "WindowsAMD64" and not settings.skip_inference
        ),
        "--noBuilderCache turns off the cache that --timingCacheFile names. Keep one.": (
            settings.no_builder_cache and settings.timing_cache_file
        ),
        f"--tempdir {settings.tempdir} is not a folder. Make it first.": (
            settings.tempdir and not settings.tempdir.is_dir()
        ),
    }
    if message := next((message for message, holds in faults.items() if holds), None):
        raise TunerError(message)


def _bytes(text: str, default_unit: str) -> int | None:
    match = _SIZE.fullmatch(text)
    size = int(float(match[1]) * _UNITS[(match[2] or match[3] or default_unit).upper()]) if match else None
    return size if size is not None and size < 1 << 63 else None


def _look_up(word: str, table: Mapping[str, str]) -> str | None:
    return next((value for key, value in table.items() if key.lower() == word.strip().lower()), None)


def items(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]
