"""What this back end can compute in."""

from tuner.backends.options import BackendOptions
from tuner.backends.precision import PrecisionStyle


def precision_traits(settings: BackendOptions) -> PrecisionStyle:
    return "tensorrt"
