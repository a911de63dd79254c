"""One model of a recorded program. It is tuned as any model is, but on whole requests, among the others."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tuner.backends.families import PRECISION
from tuner.backends.protocol import Backend, Inspection, Layer
from tuner.core.tensors import Runner, Tensors
from tuner.data.accuracy.defaults import with_default_losses
from tuner.data.elements import Array
from tuner.data.options import DataOptions
from tuner.data.recording.reader import RecordedModel
from tuner.data.recording.replay import replay
from tuner.data.samples.plan import SamplePlan
from tuner.precision.region import CALIBRATION, KEEP, Region
from tuner.precision.request import PrecisionRequest
from tuner.precision.sensitivity import Judge
from tuner.precision.space import PrecisionSpace
from tuner.subject.model import Model, precision_request
from tuner.subject.protocol import Preparation, Workspace
from tuner.subject.recorded.description import Description, typical_inputs
from tuner.subject.recorded.engine import as_taken
from tuner.subject.sections import REST

CalibrationInputs = Callable[[], Iterator[Tensors]]
_LEAST_SHARE = 1e-3


class Part(Model):
    """The samples are the program's, and so is every plan that it is given."""

    _plan: SamplePlan
    _inspection: Inspection
    _calibrating: CalibrationInputs

    def __init__(
        self,
        settings: DataOptions,
        backend: Backend,
        workspace: Workspace,
        models: Sequence[RecordedModel],
        description: Description,
        number: int,
    ) -> None:
        """`workspace` is the program's."""
        self.model = models[number]
        own = replace(workspace, prepared=workspace.prepared / f"model{number}", profile_notes=[])
        super().__init__(replace(settings, model=self.model.file), backend, own)
        self.samples_folder = workspace.prepared / "samples"
        self.facts = description.parts[number]
        self._program_folder = workspace.prepared
        self._models = models
        self._description = description
        self._number = number
        self._others: dict[int, Runner] = {}
        self._spaces: dict[PrecisionRequest, PrecisionSpace] = {}
        if len(models) > 1:
            self.scope = f"{self.model.label}/"

    def owns(self, knob: str) -> bool:
        return knob.startswith(PRECISION + self.scope) and knob != CALIBRATION.name

    def own_route(self, route: Mapping[str, str]) -> dict[str, str]:
        """All that this model's engine depends on."""
        converted = {name: value for name, value in route.items() if self.owns(name) and value != KEEP}
        own = {name: value for name, value in route.items() if not name.startswith(PRECISION)}
        if converted:
            # A part that is kept overrules the region that holds it, so those count too.
            own |= {name: value for name, value in route.items() if self.owns(name) or name == CALIBRATION.name}
        return own

    def own_plan(self, plan: SamplePlan) -> SamplePlan:
        random_nodes = self.facts.random_nodes if plan.is_random else ()
        return replace(plan, profiles=self.facts.profiles, random_nodes=random_nodes)

    def precision(self, stored_knobs: Sequence[str] = ()) -> PrecisionSpace | None:
        return self._open_precision(precision_request(self.settings, stored_knobs, self.scope), must_search=False)

    def prepare_among_others(
        self, plan: SamplePlan, inspection: Inspection, calibrating: CalibrationInputs, stored_knobs: Sequence[str]
    ) -> Preparation:
        self._plan, self._inspection, self._calibrating = plan, inspection, calibrating
        self.workspace.prepared.mkdir()
        prepared = self.prepare(stored_knobs)
        self._others.clear()
        self._spaces.clear()
        return replace(prepared, regions=tuple(map(self._in_program, prepared.regions)))

    def adopt_losses(self, plan: SamplePlan) -> None:
        self.settings = with_default_losses(self.settings, plan.layout.kinds)

    def shares_of_sections(self, engine: Path, plan: SamplePlan) -> dict[str, float]:
        """A model with just one section still has its share of the program."""
        sections = set(json.loads(self._sections_file.read_text()).values())
        if len(sections) == 1:
            return dict.fromkeys(sections, 1.0)
        return self.time_shares(engine, plan) or {REST: 1.0}

    def inspect(self, model: Path) -> Inspection:
        return self._inspection

    def prepare_samples(self, model: Path, inspection: Inspection) -> SamplePlan:
        return replace(self.own_plan(self._plan), notes=())

    def refuse_bad_samples(self, model: Path) -> None:
        """The program has."""

    def layers(self, engine: Path, plan: SamplePlan, runs: int) -> list[Layer]:
        """With the times that the mean request spends in them. A first call may run other layers than later ones."""
        typical = self._description.typical
        by_phase = defaultdict(list)
        for number, call in enumerate(typical):
            if call.model == self._number:
                by_phase[call.is_later].append(number)
        layers = []
        for numbers in by_phase.values():
            count = sum(typical[number].count for number in numbers)
            commonest = max(numbers, key=lambda number: typical[number].count)
            inputs = as_taken(typical_inputs(self._program_folder, commonest), self.facts.input_types)
            for layer in self.backend.profile(engine, self.original_graph(), inputs, runs):
                layers.append(replace(layer, time_ms=layer.time_ms and layer.time_ms * count))
        return layers

    def _in_program(self, region: Region) -> Region:
        """With its share of the whole request, and a signature that a twin model's region does not have."""
        times = {value: (fixed, self.facts.rows * growing) for value, (fixed, growing) in region.times.items()}
        return replace(
            region, share=self.facts.share * region.share, times=times, signature=self.scope + region.signature
        )

    def _open_precision(self, request: PrecisionRequest, *, must_search: bool) -> PrecisionSpace | None:
        """It may have no region, so long as another model has."""
        if not self.facts.is_searched:
            request = replace(request, search=False)
        if not request.may_name_regions:
            return None
        if request not in self._spaces:
            self._spaces[request] = PrecisionSpace(self._file, self.backend.precision, request)
        return self._spaces[request]

    def _calibration_inputs(self, plan: SamplePlan) -> Iterator[Tensors]:
        return self._calibrating()

    def _judge(self, plan: SamplePlan) -> Judge | None:
        judge = super()._judge(plan)
        if judge is None:
            return None
        # Its samples only tell what a measurement costs. That is whole requests here, and every model has its turn.
        runs_of_this_model = max(1, self.facts.calls) / max(self.facts.share, _LEAST_SHARE)
        return replace(judge, samples=math.ceil(judge.samples * runs_of_this_model * len(self._models)))

    def _reference_runner(self, model: Path, plan: SamplePlan) -> Runner:
        """Runs whole requests, with this variant of the model among the unchanged others."""
        runners: list[Runner] = [partial(self._run_other, number, plan) for number in range(len(self._models))]
        runners[self._number] = super()._reference_runner(model, self.own_plan(plan))
        return partial(replay, runners)

    def _run_other(self, number: int, plan: SamplePlan, inputs: Mapping[str, Array]) -> Tensors:
        if number not in self._others:
            theirs = replace(plan, random_nodes=self._description.parts[number].random_nodes)
            self._others[number] = super()._reference_runner(self._models[number].file, theirs)
        return self._others[number](inputs)
