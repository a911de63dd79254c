"""What this back end can compute in, on which GPUs."""

from functools import partial
from typing import Any

from tuner.backends.options import BackendOptions
from tuner.backends.precision import DeviceLimits, PrecisionTraits, Scheme
from tuner.backends.trt import releases
from tuner.backends.trt.gpu import Gpu
from tuner.backends.trt.library import RTX, TENSORRT, import_tensorrt
from tuner.core.errors import TunerError

_SCHEMES = {
    Scheme.CAST: ["FLOAT16", "BFLOAT16"],
    Scheme.EXPLICIT: ["INT8", "FLOAT8E4M3FN"],
    Scheme.WEIGHTS: ["INT8", "INT4"],
    Scheme.BLOCKS: ["FLOAT4E2M1"],
}
_MIN_CAPABILITY = {"BFLOAT16": 8.0, "INT4": 8.0, "FLOAT8E4M3FN": 8.9, "FLOAT4E2M1": 10.0}
_MIN_CAPABILITY_ON_RTX = _MIN_CAPABILITY | {"FLOAT4E2M1": 12.0}
_NO_TARGET = "With no GPU to ask, every format is offered. Name the GPU with --computeCapability, such as 8.9."


def precision_traits(settings: BackendOptions) -> PrecisionTraits:
    if settings.compute_capability and not (settings.skip_inference or settings.dry_run):
        raise TunerError(
            "--computeCapability is for --skipInference and --dryRun. Engines that are run are built for the GPU "
            "that runs them, so leave it out."
        )
    return PrecisionTraits(_SCHEMES, partial(_limits, settings), is_reference=False)


def set_target(trt: Any, config: Any, settings: BackendOptions) -> None:
    """Have TensorRT-RTX build for the GPU that --computeCapability names. TensorRT builds only for the one it has."""
    if not settings.compute_capability:
        return
    known = getattr(getattr(trt, "ComputeCapability", None), "__members__", {})
    if (name := f"SM{settings.compute_capability.replace('.', '')}") not in known:
        names = [f"{each[2:-1]}.{each[-1]}" for each in known if each.startswith("SM")]
        fix = f"Give one of {', '.join(names)}" if names else "Leave it out, or give --backend tensorrt-rtx"
        raise TunerError(f"This library cannot build for --computeCapability {settings.compute_capability}. {fix}.")
    config.num_compute_capabilities = 1
    config.set_compute_capability(known[name], 0)


def _limits(settings: BackendOptions) -> DeviceLimits:
    if (capability := settings.compute_capability or _own_capability(settings)) is None:
        return DeviceLimits(notes=(_NO_TARGET,))
    least = _MIN_CAPABILITY_ON_RTX if settings.backend == RTX.backend else _MIN_CAPABILITY
    lacks = {}
    for element, needed in least.items():
        if float(capability) < needed:
            lacks[element] = f"it needs compute capability {needed}, and the GPU has {capability}"
    if settings.backend != RTX.backend and not _has_fp4():
        lacks["FLOAT4E2M1"] = "this release of TensorRT does not have it"
    return DeviceLimits(lacks)


def _has_fp4() -> bool:
    try:
        return releases.has(import_tensorrt(TENSORRT), releases.FP4)
    except TunerError:
        # A dry run plans for the bundled release.
        return True


def _own_capability(settings: BackendOptions) -> str | None:
    try:
        gpu = Gpu(settings.device or 0)
    except TunerError:
        # A run that needs a GPU has already said that there is none.
        return None
    properties = gpu.call("cudaGetDeviceProperties", gpu.index)
    return f"{properties.major}.{properties.minor}"
