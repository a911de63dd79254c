"""What the parent asks of workers, and what they answer."""

import math
import pkgutil
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from tuner.backends import Registration
from tuner.backends.protocol import Backend, Layer
from tuner.core.plain import Plain, from_plain
from tuner.core.tensors import Profile
from tuner.data.accuracy.result import Checked
from tuner.data.recording.reader import RecordedModel
from tuner.data.samples.plan import SamplePlan
from tuner.execution.worker import JobContext
from tuner.measure.options import MeasureOptions
from tuner.measure.timing.conditions import Conditions
from tuner.measure.timing.cpu_load import CpuUse
from tuner.measure.timing.estimate import Estimate, Pair
from tuner.precision.region import Region
from tuner.subject.protocol import Subject, Workspace

Mix = tuple[tuple[int, float], ...]
"""Samples, each with its share of the requests."""
FIRST_TIME_LIMIT = 6 * 3600.0
"""Until some route has run, there is nothing to derive a limit from."""
_SECONDS_TO_REPORT = 0.3
"""A step stops this long before the parent gives up, so that it can say what it was doing."""


@dataclass(frozen=True)
class OpenSubject:
    """A subject inside a job, with what it was made from."""

    settings: MeasureOptions
    backend: Backend
    subject: Subject
    workspace: Workspace


@dataclass(frozen=True)
class Setup:
    """What a job needs in order to open the back end and the subject."""

    settings: Plain
    backend: str
    """Its class, since a worker knows only the back ends that the package registers."""
    subject: str = ""
    """Its class, for the same reason. Empty where the settings name nothing to tune."""
    ends_at: float = math.inf
    """By the wall clock, when the parent will give up."""
    recorded_models: tuple[RecordedModel, ...] = ()

    def open_backend(self, context: JobContext) -> tuple[MeasureOptions, Backend]:
        settings = from_plain(self.settings, MeasureOptions, context.locate)
        return settings, Registration(self.backend).open(settings)

    def open(self, context: JobContext, prepared: Path) -> OpenSubject:
        settings, backend = self.open_backend(context)

        def begin_limited(doing: str) -> None:
            context.begin(doing, self._step_limit(settings))

        workspace = Workspace(prepared, context.scratch, context.begin, begin_limited, self.ends_at, context.kept)
        models = tuple(replace(model, file=context.locate(model.file)) for model in self.recorded_models)
        workspace = replace(workspace, recorded_models=models)
        subject = pkgutil.resolve_name(self.subject)(settings, backend, workspace)
        return OpenSubject(settings, backend, subject, workspace)

    def _step_limit(self, settings: MeasureOptions) -> float | None:
        seconds_left = max(0.1, self.ends_at - time.time() - _SECONDS_TO_REPORT)
        limit = min(settings.trial_time_out or FIRST_TIME_LIMIT, seconds_left)
        if math.isinf(limit):
            return None
        return limit


@dataclass(frozen=True)
class PrepareRequest:
    """Do once what all routes share."""

    setup: Setup
    stored_knobs: tuple[str, ...] = ()
    """The knobs of stored routes. Some precision regions are knobs only once they are named."""
    kept_runs: str | None = None
    """A folder on this machine that outlasts the job, for slow runs of the model."""


@dataclass(frozen=True)
class JobInputs:
    """What every job after preparation needs."""

    setup: Setup
    plan: SamplePlan
    folder: str
    """What preparation wrote."""
    mix: Mix

    def open(self, context: JobContext) -> OpenSubject:
        return self.setup.open(context, context.locate(self.folder))


@dataclass(frozen=True)
class HintsRequest:
    """Measure, for about so long, the losses that these regions lack."""

    shared: JobInputs
    regions: tuple[Region, ...]
    formats: tuple[str, ...] | None
    seconds: float


@dataclass(frozen=True)
class TrialRequest:
    """Build, check and time one route."""

    shared: JobInputs
    route: dict[str, str]
    against: str | None
    """The engine to time it beside. None for the first one."""
    known: str = ""
    """The identities that need no timing, with a space on both sides of each."""
    usual_ms: float | None = None
    seed: int = 0
    with_profile: bool = False
    """Also find each section's share of the time."""
    to_beat: float | None = None
    """A route that is clearly slower than this ratio, or misses ε, need only be timed roughly."""


@dataclass(frozen=True)
class TrialResult:
    """The answer to a trial."""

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
    check_seconds: float | None = None
    timing_seconds: float | None = None
    """This and `check_seconds` leave out the loading of engines."""
    reading_seconds: float | None = None
    """By the clock, for one reading of the default and for each shape of the mix."""
    engine_bytes: int | None = None
    time_shares: dict[str, float] = field(default_factory=dict)
    """Each section's share of the time."""
    conditions: Conditions | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class BlockRequest:
    """Time an engine that is already built."""

    shared: JobInputs
    engine: str
    against: str | None
    pairs: int
    mixes: tuple[Mix, ...]
    """Each is timed on its own."""
    check: bool = False
    seed: int = 0
    turn_seconds: float | None = None
    """For a sustained load: how long each engine runs without a pause."""
    others: tuple[str, ...] = ()
    """More engines, to time on the first mix."""
    all_fit: bool = False
    """They may all be loaded at once, and share the default's readings."""
    quickly: bool = False
    """As `Backend.load` takes it."""


@dataclass(frozen=True)
class BlockResult:
    """The answer to a block."""

    error: str | None = None
    pairs: tuple[tuple[Pair, ...], ...] = ()
    """For each mix. An engine with no other beside it gives one pair, of its own time twice."""
    others: tuple[tuple[Pair, ...], ...] = ()
    """For each of the other engines."""
    accuracy: Checked | None = None
    method: str | None = None
    cpu_use: CpuUse = field(default_factory=CpuUse)
    conditions: Conditions | None = None
    was_stopped: bool = False
    """It was killed, or ran out of time or memory, which an engine that has run before is not to blame for."""


@dataclass(frozen=True)
class ProfileRequest:
    """Compare the layers of two engines."""

    shared: JobInputs
    default: str
    winner: str


@dataclass(frozen=True)
class ExportRequest:
    """Write the model that a route is built from."""

    shared: JobInputs
    route: dict[str, str]


@dataclass(frozen=True)
class RunRequest:
    """Run one engine on its own, as trtexec does."""

    shared: JobInputs
    engine: str
    layers: bool
    outputs: bool
    """Write them as JSON, into `OUTPUTS` among the job's files."""
    raw_tensors: bool


OUTPUTS = "outputs.json"


@dataclass(frozen=True)
class EngineRun:
    """One engine's runs on the most typical sample. Nothing is paired, so these times drift with the machine."""

    shapes: str
    load_ms: float
    times_ms: tuple[float, ...]
    layers: tuple[Layer, ...]
    outputs: dict[str, str]
    """Each one's shape and type, and its values with the middle left out."""
    profiles: tuple[Profile, ...]


def was_killed(reason: str | None) -> bool:
    """Whether a job's process was ended from outside, as the kernel does when memory is short."""
    return (reason or "").startswith("killed (SIGKILL")
