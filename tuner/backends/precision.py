"""What a back end and its device can compute in."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto


class Scheme(Enum):
    """A way in which a graph can ask for a narrower type."""

    CAST = auto()
    """Operators compute in the type, between casts."""
    EXPLICIT = auto()
    """Symmetric Q/DQ on an operator's inputs, which the compiler fuses as it sees fit."""
    QLINEAR = auto()
    """Unsigned Q/DQ on a convolution's input and on its result, with an int32 bias."""
    DYNAMIC = auto()
    """`MatMulInteger`, on an input that is scaled anew on each run."""


@dataclass(frozen=True)
class PrecisionTraits:
    """What a back end runs."""

    schemes: Mapping[Scheme, Collection[str]]
    """The element types of each, by ONNX's names for them."""


@dataclass(frozen=True, kw_only=True)
class PrecisionOptions:
    """Which precisions to search."""

    tune_precision: bool
