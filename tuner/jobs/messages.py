"""What the parent asks of workers, and what they answer."""

from dataclasses import dataclass, field
from pathlib import Path

from tuner.accuracy.result import Checked
from tuner.backends import Registration
from tuner.backends.protocol import Backend, Platform
from tuner.plain import Plain
from tuner.samples.plan import SamplePlan
from tuner.settings import Settings
from tuner.settings.forms import read_given
from tuner.timing.cpu_load import CpuUse
from tuner.timing.estimate import Estimate, Pair
from tuner.timing.pairing import Effort
from tuner.workers.child import Workplace

SAMPLES, PRECISION = "samples", "precision"
"""The folders that preparation fills."""


@dataclass(frozen=True)
class Setup:
    settings: Plain
    backend: Registration

    def open(self, place: Workplace) -> tuple[Settings, Backend]:
        settings = Settings(**read_given(self.settings, place.locate))
        return settings, self.backend.open(settings)


@dataclass(frozen=True)
class KnobOffer:
    knobs: str
    """In the all_build_routes format."""
    searched: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Prepared:
    platform: Platform
    offer: KnobOffer
    plan: SamplePlan
    reduced_precision: bool
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Bench:
    """What every job after preparation needs."""

    setup: Setup
    plan: SamplePlan
    folder: str

    def path(self, place: Workplace, part: str) -> Path:
        return place.locate(self.folder) / part


@dataclass(frozen=True)
class TrialRequest:
    bench: Bench
    route: dict[str, str]
    against: str | None
    """The engine to time it beside. None for the first one."""
    known: str = ""
    """The identities that need no timing, with a space on both sides of each."""
    usual_ms: float | None = None
    seed: int = 0


@dataclass(frozen=True)
class TrialResult:
    failure: str | None = None
    """The status of a route that failed."""
    error: str | None = None
    engine: str | None = None
    """The engine's name among the job's files."""
    identity: str | None = None
    accuracy: Checked | None = None
    timing: Estimate | None = None
    method: str | None = None
    build_seconds: float | None = None
    load_seconds: float | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class BlockRequest:
    bench: Bench
    engine: str
    against: str | None
    pairs: int
    samples: tuple[int, ...]
    """The samples to time on."""
    check: bool = False
    seed: int = 0


@dataclass(frozen=True)
class BlockResult:
    error: str | None = None
    pairs: tuple[tuple[Pair, ...], ...] = ()
    """For each sample. An engine with no other beside it gives one pair, of its own time twice."""
    accuracy: Checked | None = None
    method: str | None = None
    cpu_use: CpuUse = field(default_factory=CpuUse)


@dataclass(frozen=True)
class ExportRequest:
    bench: Bench
    route: dict[str, str]


def effort_of(settings: Settings) -> Effort:
    return Effort(settings.warm_up, settings.iterations, settings.duration)
