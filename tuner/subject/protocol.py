"""What a subject must do. Each job makes the subject anew, so all that it keeps lies in its prepared folder."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Protocol

from routes import Knobs
from tuner.backends.protocol import Backend, Built, Engine, KnobList, Layer, Platform
from tuner.core.tensors import Runner, Tensors
from tuner.data.accuracy.result import Checked
from tuner.data.options import DataOptions
from tuner.data.recording.reader import RecordedModel
from tuner.data.samples.plan import SamplePlan
from tuner.precision.region import Region

DefaultSpace = dict[str, tuple[str, ...] | None]
"""The knobs to search where there is no expression, each with its values. None stands for all of them."""
UNCHECKED = "unchecked"
"""In place of where references came from, for an existing engine that has none."""


@dataclass(frozen=True)
class Workspace:
    """A job's folders and its clock, as a subject sees them."""

    prepared: Path
    """`prepare` fills this folder, and every later job reads it."""
    scratch: Path
    begin: Callable[[str], None]
    """Say what the job is doing, so that a crash report can."""
    begin_limited: Callable[[str], None]
    """The same, for a step that runs the user's model or code outside any trial. It gets a time limit."""
    ends_at: float = math.inf
    """By the wall clock, when the sweep's time is up."""
    kept: Path | None = None
    """For what saves time in later jobs, none of which may count on finding it."""
    profile_notes: list[str] = field(default_factory=list)
    """What a subject saw in a profile. The summary shows those of the default."""
    recorded_models: tuple[RecordedModel, ...] = ()
    """Where a recording's models are on this machine."""

    def new_folder(self) -> Path:
        return Path(mkdtemp(dir=self.scratch))


@dataclass(frozen=True)
class SubjectKnobs:
    """The knobs of a subject and its back end together, with the back end's hints about them."""

    knobs: str
    """In the all_build_routes format."""
    searched: tuple[str, ...] = ()
    """The knobs to search where there is no expression."""
    notes: tuple[str, ...] = ()
    build_costs: dict[str, dict[str, float]] = field(default_factory=dict)
    slowdowns: dict[str, dict[str, float]] = field(default_factory=dict)
    odds: dict[str, float] = field(default_factory=dict)
    searched_values: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, backend: KnobList, own: Knobs | None = None, searched: Sequence[str] = (), notes: Sequence[str] = ()
    ) -> "SubjectKnobs":
        """A back end's knobs, and then a subject's own."""
        knobs = backend.knobs
        if own is not None:
            knobs += own
        return cls(
            knobs=knobs.to_json(),
            searched=(*backend.searched, *searched),
            notes=(*backend.notes, *notes),
            build_costs=backend.build_costs,
            slowdowns=backend.slowdowns,
            searched_values=backend.searched_values,
        )

    @property
    def default_space(self) -> DefaultSpace:
        return {name: self.searched_values.get(name) for name in self.searched}

    def parse(self) -> Knobs:
        if '"option"' not in self.knobs:  # the format has no way to list none
            return Knobs()
        return Knobs.from_json(self.knobs)


@dataclass(frozen=True)
class Preparation:
    """What the parent learns of a subject before the first build."""

    platform: Platform
    knob_list: SubjectKnobs
    plan: SamplePlan
    reduced_precision: bool
    """Whether the default route computes in less than float32."""
    notes: tuple[str, ...]
    regions: tuple[Region, ...] = ()
    """Each holds its own hints: its share of the work, and what it loses in each format."""


@dataclass(frozen=True)
class Hinted:
    """The regions, with the losses that have been measured so far."""

    regions: tuple[Region, ...] = ()
    is_complete: bool = True


class Subject(Protocol):
    """The thing being tuned. It gives knobs, hints, the graphs of a route, and the loss on its samples."""

    def __init__(self, settings: DataOptions, backend: Backend, workspace: Workspace) -> None: ...

    def list_knobs(self) -> SubjectKnobs:
        """The knobs alone, which takes no device and runs nothing. It refuses the inputs that `prepare` would."""

    def prepare(self, stored_knobs: Sequence[str]) -> Preparation:
        """Do once what all routes share. `stored_knobs` are named by stored routes, and must be listed if they can."""

    def measure_hints(
        self, plan: SamplePlan, searched: Sequence[Region], formats: Sequence[str] | None, seconds: float
    ) -> Hinted:
        """Add to these regions the losses that they lack, in these formats or in all, for about so long."""

    def graphs(self, route: Mapping[str, str], folder: Path) -> list[Path]:
        """The ONNX models of a route, written into the empty folder unless the user's files serve as they are.

        Raises BuildError.
        """

    def build(self, route: Mapping[str, str], plan: SamplePlan, folder: Path, *, fixed_noise: bool = False) -> Built:
        """Write the route's engine into the empty folder. Raises BuildError.

        With `fixed_noise` it draws the same random numbers as the references did, so that it can be checked.
        """

    def load(self, engine: Path, *, quickly: bool = False) -> Engine:
        """As the back end does. Raises EngineError."""

    def inputs(self, sample: int) -> Tensors:
        """What a loaded engine takes for this sample."""

    def check(self, plan: SamplePlan, run: Runner, default: "Runner | None") -> Checked:
        """Run an engine on each sample, and measure its loss there. `default` is None where `run` is the default."""

    def check_runs(self, plan: SamplePlan, run: Runner) -> None:
        """All that can be asked of an engine that draws its own noise: that it gives numbers. Raises EngineError."""

    def layers(self, engine: Path, plan: SamplePlan, runs: int) -> list[Layer]:
        """An engine's layers, profiled on the most typical sample. Raises EngineError."""

    def time_shares(self, engine: Path, plan: SamplePlan) -> dict[str, float]:
        """A hint: each section's share of an engine's time. Empty where that cannot be told."""
