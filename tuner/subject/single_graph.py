"""What subjects share in which a route makes one graph, and a sample is one run of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from routes import Knobs
from tuner.backends.protocol import Backend, Built, Engine, Inspection, Layer
from tuner.core.errors import EngineError
from tuner.core.shape_flags import ProfileText
from tuner.core.tensors import Runner, Tensors
from tuner.data.accuracy.defaults import with_default_losses
from tuner.data.accuracy.result import Checked
from tuner.data.accuracy.rules import check_output_names
from tuner.data.checking import check
from tuner.data.elements import Array, family
from tuner.data.options import DataOptions
from tuner.data.samples.plan import SamplePlan
from tuner.data.samples.prepare import check_shape_flags, prepare_samples
from tuner.data.samples.store import read_inputs, read_references
from tuner.graph.model import read_interface
from tuner.graph.noise import fix_noise
from tuner.precision.region import Region
from tuner.subject.protocol import Hinted, Preparation, SubjectKnobs, Workspace


class SingleGraph(ABC):
    """A subclass gives the graph of each route. It may also bring knobs and samples of its own."""

    def __init__(self, settings: DataOptions, backend: Backend, workspace: Workspace) -> None:
        self.settings = settings
        self.backend = backend
        self.workspace = workspace
        self.samples_folder = workspace.prepared / "samples"

    @abstractmethod
    def graph(self, route: Mapping[str, str], folder: Path) -> Path:
        """The model for a route, written into the empty folder unless the user's file serves as it is."""

    def own_knobs(self) -> Knobs:
        """All of them are searched by default."""
        return Knobs()

    def own_samples(self) -> Sequence[tuple[Tensors, Tensors]] | None:
        """Inputs with their references, for where the user gives none."""
        return None

    def original_graph(self) -> Path | None:
        """The graph whose nodes name an engine's layers, whatever a route has made of them."""
        return self._default_graph()

    def list_knobs(self) -> SubjectKnobs:
        model = self._default_graph()
        self.refuse_bad_samples(model)
        own = self.own_knobs()
        return SubjectKnobs.of(self.backend.knobs([model]), own, tuple(own))

    def prepare(self, stored_knobs: Sequence[str]) -> Preparation:
        self.workspace.begin("starting the back end")
        platform = self.backend.describe()
        self.workspace.begin("reading the model")
        model = self._default_graph()
        inspection = self.inspect(model)
        plan = self.prepare_samples(model, inspection)
        self.workspace.begin("listing the knobs")
        own = self.own_knobs()
        knobs = SubjectKnobs.of(self.backend.knobs([model]), own, tuple(own))
        notes = (*inspection.notes, *plan.notes, *knobs.notes)
        return Preparation(platform, knobs, plan, inspection.reduced_precision, notes)

    def measure_hints(
        self, plan: SamplePlan, searched: Sequence[Region], formats: Sequence[str] | None, seconds: float
    ) -> Hinted:
        return Hinted(tuple(searched))

    def graphs(self, route: Mapping[str, str], folder: Path) -> list[Path]:
        graph = self.graph(route, folder)
        # A back end guards its engines itself, but this file may be opened anywhere as it is.
        guard = self.backend.precision.guard_model
        if guard and graph.parent == folder:
            guard(graph)
        return [graph]

    def build(self, route: Mapping[str, str], plan: SamplePlan, folder: Path, *, fixed_noise: bool = False) -> Built:
        model = self.graph(route, self.workspace.new_folder())
        if fixed_noise:
            model = fix_noise(model, self.workspace.new_folder(), plan.random_nodes)
        return self.backend.build(model, route, plan.profiles, folder)

    def load(self, engine: Path, *, quickly: bool = False) -> Engine:
        return self.backend.load(engine, quickly=quickly)

    def inputs(self, sample: int) -> Tensors:
        return read_inputs(self.samples_folder, sample)

    def check(self, plan: SamplePlan, run: Runner, default: "Runner | None") -> Checked:
        return check(run, plan, self.samples_folder, self.settings, default)

    def check_runs(self, plan: SamplePlan, run: Runner) -> None:
        outputs = run(self.inputs(plan.timed))
        references = read_references(self.samples_folder, plan.timed).tensors
        for name, reference in references.items():
            if name not in outputs or (_is_finite(reference) and not _is_finite(outputs[name])):
                raise EngineError(f"With its own noise, the engine's output {name!r} is missing or not finite.")

    def layers(self, engine: Path, plan: SamplePlan, runs: int) -> list[Layer]:
        return self.backend.profile(engine, self.original_graph(), self.inputs(plan.timed), runs)

    def time_shares(self, engine: Path, plan: SamplePlan) -> dict[str, float]:
        """There are no sections to compare where the nodes differ from route to route."""
        return {}

    def inspect(self, model: Path) -> Inspection:
        interface = read_interface(model)
        check_shape_flags(self.settings, interface)
        return self.backend.inspect(model, interface)

    def prepare_samples(self, model: Path, inspection: Inspection) -> SamplePlan:
        """From here on, `settings` holds the losses that suit the outputs, as it does in every later job."""
        self.workspace.begin("making samples and references")
        self.samples_folder.mkdir()
        supplied = None
        if not self.settings.load_inputs:
            supplied = self.own_samples()
        plan = prepare_samples(
            self.settings,
            model,
            inspection.interface,
            self.samples_folder,
            supplied=supplied,
            begin=self.workspace.begin_limited,
        )
        self.settings = with_default_losses(self.settings, plan.layout.kinds)
        return plan

    def dry_plan(self, model: Path) -> SamplePlan:
        """For a dry run: the inputs are stored, and there are no references."""
        self.samples_folder.mkdir()
        supplied = None if self.settings.load_inputs else self.own_samples()
        return prepare_samples(self.settings, model, read_interface(model), self.samples_folder, supplied=supplied)

    def refuse_bad_samples(self, model: Path) -> None:
        """For a dry run, which reads the samples and the shapes but does not run the model on them."""
        settings = self.settings
        interface = read_interface(model)
        check_output_names(settings, [spec.name for spec in interface.outputs])
        if settings.load_inputs or settings.shapes or settings.all_profiles != (ProfileText(),):
            prepare_samples(settings, model, interface, self.workspace.new_folder())

    def _default_graph(self) -> Path:
        return self.graph({}, self.workspace.new_folder())


def _is_finite(array: Array) -> bool:
    if family(array.dtype) != "float":
        return True
    return bool(np.isfinite(array).all())
