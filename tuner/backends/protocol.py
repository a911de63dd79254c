"""What a back end must do. Back ends are made and used only inside worker processes, and by `load_engine`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tuner.backends.precision import PrecisionTraits
from tuner.core.tensors import Interface, Profile, Tensors

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from routes import Knobs
    from tuner.backends.options import BackendOptions


@dataclass(frozen=True)
class Platform:
    """Where engines are built. All but the driver belongs to a sweep's fingerprint."""

    backend: str
    version: str
    device: str
    """The device's model, never its serial number."""
    driver: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    """The environment variables that are set and change a build."""


@dataclass(frozen=True)
class Inspection:
    """What a back end makes of a model before any build."""

    interface: Interface
    """The inputs and outputs as an engine will have them."""
    reduced_precision: bool
    """Whether the default route computes in less than float32, TF32 included."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class KnobList:
    """The knobs that a back end obeys."""

    knobs: Knobs
    searched: tuple[str, ...]
    """The knobs to search where there is no expression: bounded, safe to flip, and able to matter."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Built:
    """An engine on the disk."""

    engine: Path
    """Other files in its folder travel with it and keep their names, so name them by content."""
    identity: str
    """Equal for two engines only if they run the same way, run-time options included."""
    notes: tuple[str, ...] = ()


class Engine(Protocol):
    """A loaded engine."""

    @property
    def method(self) -> str:
        """How `time` measured, in a few words, with any fall-back it took."""

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        """Every output, as arrays that the caller owns. Raises EngineError."""

    def time(self, inputs: Tensors, runs: int) -> list[float]:
        """Milliseconds for each of `runs` runs, leaving the device idle.

        Two engines are called in turn many times with the same `inputs` object, which does not change.
        """

    def close(self) -> None: ...


class Backend(Protocol):
    """A compiler and its runtime."""

    precision: PrecisionTraits
    engine_suffix: str

    def __init__(self, settings: BackendOptions) -> None: ...

    def describe(self) -> Platform:
        """Raises TunerError where the back end cannot do what the settings ask."""

    def inspect(self, model: Path, interface: Interface) -> Inspection:
        """Raises TunerError where the back end cannot take the model. `interface` is what the file declares."""

    def knobs(self, models: Sequence[Path]) -> KnobList:
        """The knobs that the back end obeys, for these variants of one model or, given none, for any model.

        With `settings.dry_run` this needs no device, and is called without `describe`.
        """

    def build(self, model: Path, route: Mapping[str, str], profiles: Sequence[Profile], folder: Path) -> Built:
        """Write an engine into the empty `folder`, or raise BuildError with the compiler's own reason.

        Knobs that the route omits keep their defaults. `model` already has its precision and workload knobs applied.
        """

    def load(self, engine: Path) -> Engine:
        """Raises EngineError, or DeviceMemoryError where it might fit once other engines are closed."""
