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
    build_costs: dict[str, dict[str, float]] = field(default_factory=dict)
    """By knob and value, how many times as long as the default a build is expected to take."""
    slowdowns: dict[str, dict[str, float]] = field(default_factory=dict)
    """For the values that seldom help, the share of the time that each is expected to add."""
    searched_values: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For those of `searched` of which only some values are worth trying."""
    odds: dict[str, float] = field(default_factory=dict)
    """By name=value, how many times as likely as other values it is to change the engine."""


@dataclass(frozen=True)
class Built:
    """An engine on the disk."""

    engine: Path
    """Other files in its folder travel with it and keep their names, so name them by content."""
    identity: str
    """Equal for two engines only if they run the same way, run-time options included."""
    notes: tuple[str, ...] = ()
    may_hide_code: bool = False
    """Engines of one identity may still differ in their code, and count as one only if their outputs agree too."""


@dataclass(frozen=True)
class Layer:
    """One kernel of an engine, or one node of an optimised graph."""

    nodes: tuple[str, ...]
    """The names of the ONNX nodes whose work it does. Empty for one that the compiler added, such as a reformat."""
    kind: str
    tactic: str = ""
    time_ms: float | None = None
    """As the profiler saw it. Such times need not add up to the engine's."""


@dataclass(frozen=True)
class DeviceState:
    """What a device's driver says of it at one moment."""

    clock_mhz: float
    throttled_by: tuple[str, ...] = ()
    """Such as 'power cap'. Being idle is not among them."""
    other_processes: int = 0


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

    def time_streams(self, inputs: Tensors, runs: int, streams: int) -> float:
        """Milliseconds for each request, with `streams` of them under way at once and `runs` on each stream."""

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

    def load(self, engine: Path, *, quickly: bool = False) -> Engine:
        """Raises EngineError, or DeviceMemoryError where it might fit once other engines are closed.

        `quickly` allows a way that users would not take, with the same outputs. No speed-up is claimed from it.
        """

    def declared(self, engine: Path) -> tuple[Interface, tuple[Profile, ...]]:
        """What an existing engine takes and gives, and its profiles where it has any. Raises EngineError."""

    def profile(self, engine: Path, model: Path | None, inputs: Tensors, runs: int) -> list[Layer]:
        """The engine's layers in order, with their median times over `runs` runs. `model` is what it was built from.

        It loads the engine for itself, so that no profiler touches one that is being timed. Raises EngineError.
        """

    def device_state(self) -> DeviceState | None:
        """Cheap enough to call between timings. None where the device does not say."""
