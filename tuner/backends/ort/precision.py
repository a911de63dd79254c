"""What this back end can compute in."""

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
        }
    )
