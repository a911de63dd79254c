"""What this back end can compute in."""

from tuner.backends.options import BackendOptions
from tuner.backends.precision import PrecisionTraits, Scheme


def precision_traits(settings: BackendOptions) -> PrecisionTraits:
    return PrecisionTraits({Scheme.DYNAMIC: ["INT8"], Scheme.QLINEAR: ["INT8"]})
