"""What a back end and its device can compute in."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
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
    WEIGHTS = auto()
    """DQ on a product's weight alone, with scales by channel or by block."""
    BLOCKS = auto()
    """A product's input and weight in blocks, whose scales are themselves in fp8."""
    MATMUL_NBITS = auto()
    """ONNX Runtime's `MatMulNBits`."""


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


@dataclass(frozen=True, kw_only=True)
class PrecisionOptions:
    """Which precisions to search."""

    tune_precision: bool
    fp16: bool
    bf16: bool
    int8: bool
    fp8: bool
    int4: bool
    best: bool
    compute_capability: str | None

    @property
    def format_flags(self) -> list[str]:
        """The flags that were given, of those that name formats to search."""
        given = {"fp16": self.fp16, "bf16": self.bf16, "int8": self.int8, "fp8": self.fp8, "int4": self.int4}
        return [f"--{name}" for name, is_given in (given | {"best": self.best}).items() if is_given]
