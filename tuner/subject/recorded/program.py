"""A recorded program as a subject. One route covers all its models, and a sample is a whole request."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from time import monotonic

from routes import Knobs
from tuner.backends import traits_of
from tuner.backends.protocol import Backend, Built, Layer
from tuner.core.errors import EngineError, TunerError
from tuner.core.tensors import Runner, Tensors
from tuner.data.accuracy.defaults import with_default_losses
from tuner.data.accuracy.result import Checked
from tuner.data.options import DataOptions
from tuner.data.recording.reader import RecordedModel, read_models
from tuner.data.samples.plan import SamplePlan
from tuner.data.samples.split import hold_out
from tuner.precision.region import Region
from tuner.precision.space import PrecisionSpace
from tuner.subject.protocol import Hinted, Preparation, SubjectKnobs, Workspace
from tuner.subject.recorded.builds import build_program
from tuner.subject.recorded.description import Description, read_description, write_description
from tuner.subject.recorded.engine import ProgramEngine
from tuner.subject.recorded.manifest import plan_name, read_manifest
from tuner.subject.recorded.part import Part
from tuner.subject.recorded.preparation import Groundwork

_READINGS_FOR_SHARES = 3
"""The quickest counts, as the first also allocates."""
_OWN_SESSIONS = (
    "The program opens its own sessions, so it gains nothing from {} unless it sets the same session options."
)


class RecordedProgram:
    """Each model is a `Part`, which does all that concerns one model."""

    def __init__(self, settings: DataOptions, backend: Backend, workspace: Workspace) -> None:
        self._settings = settings
        self._backend = backend
        self._workspace = workspace

    def list_knobs(self) -> SubjectKnobs:
        groundwork = Groundwork(self._settings, self._workspace, self._recorded_models)
        self._description = groundwork.describe(groundwork.samples.interfaces)
        self._precision_spaces((), must_search=self._settings.tune_precision and self._settings.dry_run)
        return self._merged([part.list_knobs() for part in self._parts])

    def prepare(self, stored_knobs: Sequence[str]) -> Preparation:
        self._workspace.begin("starting the back end")
        platform = self._backend.describe()
        self._workspace.begin("reading the recording")
        groundwork = Groundwork(self._settings, self._workspace, self._recorded_models)
        inspections = groundwork.inspect(self._backend)
        self._description = groundwork.describe([each.interface for each in inspections])
        write_description(self._description, self._workspace.prepared)
        spaces = self._precision_spaces(stored_knobs, must_search=self._settings.tune_precision)

        plan = groundwork.plan()
        self._settings = with_default_losses(self._settings, plan.layout.kinds)
        is_searched = any(space.is_searched for space in spaces if space)
        plan = hold_out(plan, self._settings, self._parts[0].samples_folder, searches_precision=is_searched)
        calibrating = groundwork.collect(plan, self._description, [bool(space and space.is_used) for space in spaces])
        del spaces

        notes = list(plan.notes)
        if not traits_of(self._settings.backend).gives_references:  # only a compiler is bound by profiles
            notes += groundwork.shape_notes()
        prepared = []
        for part, inspection, inputs in zip(self._parts, inspections, calibrating, strict=True):
            part.adopt_losses(plan)
            prepared.append(part.prepare_among_others(plan, inspection, inputs, stored_knobs))
        notes += self._named_notes([each.notes for each in prepared])
        knobs = self._merged([each.knob_list for each in prepared])
        return Preparation(
            platform,
            knobs,
            plan,
            any(each.reduced_precision for each in prepared),
            tuple(dict.fromkeys([*notes, *self._session_notes()])),
            tuple(region for each in prepared for region in each.regions),
        )

    def measure_hints(
        self, plan: SamplePlan, searched: Sequence[Region], formats: Sequence[str] | None, seconds: float
    ) -> Hinted:
        """The models that take most time come first."""
        ends = monotonic() + seconds
        regions: list[Region] = []
        is_complete = True
        for part in sorted(self._parts, key=lambda part: -part.facts.share):
            own = [region for region in searched if part.owns(region.name)]
            if own and is_complete:
                hinted = part.measure_hints(plan, own, formats, ends - monotonic())
                own, is_complete = list(hinted.regions), hinted.is_complete
            regions += own
        return Hinted(tuple(regions), is_complete)

    def graphs(self, route: Mapping[str, str], folder: Path) -> list[Path]:
        graphs = []
        for number, part in enumerate(self._parts):
            (folder / str(number)).mkdir()
            graphs.append(part.graph(route, folder / str(number)))
        return graphs

    def build(self, route: Mapping[str, str], plan: SamplePlan, folder: Path, *, fixed_noise: bool = False) -> Built:
        return build_program(self._parts, route, plan, self._workspace, folder, fixed_noise)

    def load(self, engine: Path, *, quickly: bool = False) -> ProgramEngine:
        load = partial(self._backend.load, quickly=quickly)
        return ProgramEngine(load, self._engine_files(engine), self._description, self._workspace.prepared)

    def inputs(self, sample: int) -> Tensors:
        return self._parts[0].inputs(sample)

    def check(self, plan: SamplePlan, run: Runner, default: "Runner | None") -> Checked:
        return self._parts[0].check(plan, run, default)

    def check_runs(self, plan: SamplePlan, run: Runner) -> None:
        self._parts[0].check_runs(plan, run)

    def layers(self, engine: Path, plan: SamplePlan, runs: int) -> list[Layer]:
        layers = []
        for part, file in zip(self._parts, self._engine_files(engine), strict=True):
            for layer in part.layers(file, plan, runs):
                layers.append(replace(layer, nodes=tuple(part.scope + node for node in layer.nodes)))
        return layers

    def time_shares(self, engine: Path, plan: SamplePlan) -> dict[str, float]:
        try:
            with closing(self.load(engine)) as loaded:
                readings = [loaded.typical_times() for _ in range(_READINGS_FOR_SHARES)]
        except EngineError:  # the search can do with the total
            return {}
        model_ms: dict[int, float] = defaultdict(float)
        for call, times in zip(self._description.typical, zip(*readings, strict=True), strict=True):
            model_ms[call.model] += min(times)
        total_ms = sum(model_ms.values())

        shares = {}
        for number, (part, file) in enumerate(zip(self._parts, self._engine_files(engine), strict=True)):
            for section, share in part.shares_of_sections(file, plan).items():
                name = section if part.owns(section) else part.scope + section
                shares[name] = round(share * model_ms[number] / total_ms, 5)
        self._workspace.profile_notes.extend(self._named_notes([part.workspace.profile_notes for part in self._parts]))
        return shares

    @property
    def is_decoder(self) -> bool:
        return self._description.is_decoder

    @cached_property
    def _recorded_models(self) -> Sequence[RecordedModel]:
        assert self._settings.recording
        return self._workspace.recorded_models or read_models(self._settings.recording)

    @cached_property
    def _description(self) -> Description:
        return read_description(self._workspace.prepared)

    @cached_property
    def _parts(self) -> list[Part]:
        by_key = {model.key: model for model in self._recorded_models}
        models = [by_key[part.key] for part in self._description.parts]
        shared = self._settings, self._backend, self._workspace, models, self._description
        return [Part(*shared, number) for number in range(len(models))]

    def _engine_files(self, engine: Path) -> list[Path]:
        """`engine` is the list that a build wrote, or a folder that was delivered."""
        names = [part.model.name for part in self._parts]
        if engine.is_dir():
            files = {name: engine / name for name in names}
            files |= {name: engine / plan_name(name) for name in names if (engine / plan_name(name)).is_file()}
        else:
            files = {name: engine.with_name(built.engine) for name, built in read_manifest(engine).items()}
        for name in names:
            if name not in files or not files[name].is_file():
                raise EngineError(f"There is no engine for {name}.")
        return [files[name] for name in names]

    def _precision_spaces(self, stored_knobs: Sequence[str], must_search: bool) -> list[PrecisionSpace | None]:
        """Refuses a request for precisions where no model has a region."""
        spaces = [part.precision(stored_knobs) for part in self._parts]
        opened = [space for space in spaces if space]
        if opened and not any(space.has_regions or space.is_named for space in opened):
            try:
                opened[0].require_regions(must_search)
            except TunerError as error:
                raise TunerError(f"No model of the recording has a region to convert. {error}") from None
        return spaces

    def _merged(self, lists: Sequence[SubjectKnobs]) -> SubjectKnobs:
        """A knob of the back end has one value for all the models."""
        knobs: Knobs = lists[0].parse()
        for each in lists[1:]:
            knobs += each.parse()
        # The program would not apply them to the sessions that it opens.
        session_knobs = traits_of(self._settings.backend).session_knobs
        searched = [name for each in lists for name in each.searched if not name.startswith(session_knobs)]
        return SubjectKnobs(
            knobs=knobs.to_json(),
            searched=tuple(dict.fromkeys(searched)),
            notes=tuple(self._named_notes([each.notes for each in lists])),
            build_costs={name: costs for each in lists for name, costs in each.build_costs.items()},
            slowdowns=shared_slowdowns(lists),
            odds={name: odds for each in lists for name, odds in each.odds.items()},
            searched_values={name: values for each in lists for name, values in each.searched_values.items()},
        )

    def _named_notes(self, by_part: Sequence[Sequence[str]]) -> list[str]:
        """A note that holds of only some models says which."""
        notes = []
        for part, own in zip(self._parts, by_part, strict=True):
            for note in own:
                is_general = all(note in others for others in by_part)
                notes.append(note if is_general else f"{part.model.name}: {note}")
        return list(dict.fromkeys(notes))

    def _session_notes(self) -> list[str]:
        expression = self._settings.expression.lower()
        named = [name for name in traits_of(self._settings.backend).session_knobs if name in expression]
        if not named:
            return []
        return [_OWN_SESSIONS.format(", ".join(named))]


def shared_slowdowns(lists: Sequence[SubjectKnobs]) -> dict[str, dict[str, float]]:
    """A knob is expected to cost time only if no model that searches it is expected to gain."""
    slowdowns = {name: shares for each in lists for name, shares in each.slowdowns.items()}
    promising = {name for each in lists for name in each.searched if name not in each.slowdowns}
    return {name: shares for name, shares in slowdowns.items() if name not in promising}
