"""What a back end and its device can compute in."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path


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
    WEIGHTS = auto()
    """DQ on a product's weight alone, with scales by channel or by block."""
    BLOCKS = auto()
    """A product's input and weight in blocks, whose scales are themselves in fp8."""
    MATMUL_NBITS = auto()
    """ONNX Runtime's `MatMulNBits`."""
    LOOKUP = auto()
    """A `Gather` from a table of integers, whose rows are then scaled back."""


@dataclass(frozen=True)
class DeviceLimits:
    """What a device leaves of its back end's types."""

    lacks: Mapping[str, str] = field(default_factory=dict)
    """Why, for each element type that it does not run."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class PrecisionTraits:
    """What a back end runs."""

    schemes: Mapping[Scheme, Collection[str]]
    """The element types of each, by ONNX's names for them."""
    device: Callable[[], DeviceLimits] = DeviceLimits
    """Called only where formats are listed, since it may start the device. Raises TunerError."""
    is_reference: bool = True
    """Whether the reference runtime runs its graphs as they are, and every model that it runs."""
    has_wide_sums: Callable[[], bool] = lambda: False
    """Whether this device multiplies exactly by int8 weights that use all eight bits."""
    guard_model: Callable[[Path], None] | None = None
    """Edits a converted model that has such weights, so that it is right on the devices that do not."""
