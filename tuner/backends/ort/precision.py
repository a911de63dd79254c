"""What this back end can compute in."""

from pathlib import Path

from tuner.backends.options import BackendOptions
from tuner.backends.precision import PrecisionTraits, Scheme
from tuner.core.errors import TunerError


def precision_traits(settings: BackendOptions) -> PrecisionTraits:
    if settings.compute_capability:
        raise TunerError("--computeCapability names a GPU. Leave it out, or give --backend tensorrt-rtx.")
    return PrecisionTraits(
        {
            Scheme.DYNAMIC: ["INT8"],
            Scheme.QLINEAR: ["INT8"],
            Scheme.MATMUL_NBITS: ["INT8", "INT4"],
            Scheme.LOOKUP: ["INT8", "INT4"],
        },
        has_wide_sums=_has_wide_sums,
        guard_model=_guard_model,
    )


def _has_wide_sums() -> bool:
    from tuner.backends.ort import saturation

    return not saturation.this_cpu_saturates()


def _guard_model(model: Path) -> None:
    from tuner.backends.ort import saturation

    saturation.guard_file(model)
