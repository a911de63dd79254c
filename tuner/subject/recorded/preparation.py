"""From a recording to what its models are prepared with: samples, references, profiles and single calls."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from tuner.backends.protocol import Backend, Inspection
from tuner.core.errors import TunerError
from tuner.core.tensors import Interface, Shape, Tensors
from tuner.data.accuracy.rules import check_output_names
from tuner.data.options import DataOptions
from tuner.data.recording import overview
from tuner.data.recording.reader import RecordedModel
from tuner.data.recording.replay import run_steps
from tuner.data.recording.samples import RecordedSamples
from tuner.data.recording.typical_calls import calibrating_calls, typical_calls
from tuner.data.samples import store
from tuner.data.samples.expectations import Expectations, Origin
from tuner.data.samples.plan import Sample, SamplePlan
from tuner.subject.protocol import Workspace
from tuner.subject.recorded.description import Description, PartDescription, typical_folder
from tuner.subject.recorded.part import CalibrationInputs
from tuner.subject.recorded.shapes import check_input_names, mean_rows, resolve_shapes

_TIMED = "the mean request"
"""In place of every sample's shapes, since that is what is timed for each."""
Wanted = Mapping[tuple[int, int], tuple[Path, int]]
"""For a sample and a step, the folder and the number under which to store its inputs."""


class Groundwork:
    """Making it reads the recording and the models, and runs nothing."""

    def __init__(self, settings: DataOptions, workspace: Workspace, models: Sequence[RecordedModel]) -> None:
        assert settings.recording
        self._settings = settings
        self._workspace = workspace
        self._samples_folder = workspace.prepared / "samples"
        named = [rule.name for rule in settings.outputs if not rule.ignore]
        self.samples = RecordedSamples(settings.recording, models, named)
        self._interface = self.samples.interface()
        self._shape_notes: list[str] = []
        check_output_names(settings, [spec.name for spec in self._interface.outputs])
        check_input_names(settings, [spec.name for each in self.samples.interfaces for spec in each.inputs])

    def inspect(self, backend: Backend) -> list[Inspection]:
        inspections = []
        for model, interface in zip(self.samples.models, self.samples.interfaces, strict=True):
            self._workspace.begin(f"reading {model.name}")
            try:
                inspections.append(backend.inspect(model.file, interface))
            except TunerError as error:
                raise TunerError(f"{model.name}: {error}") from None
        return inspections

    def describe(self, interfaces: Sequence[Interface]) -> Description:
        """`interfaces` are the models', as their engines will have them."""
        samples, traffic = self.samples, self.samples.traffic
        typical = typical_calls(samples)
        total_ms = sum(call.count * call.recorded_ms for call in typical) or 1.0
        parts = []
        for number, (model, interface) in enumerate(zip(samples.models, interfaces, strict=True)):
            calls = [call for request in samples.requests for call in request if call.model == model.key]
            shapes = [samples.shapes(call, interface.inputs) for call in calls]
            try:
                resolved = resolve_shapes(self._settings, interface.inputs, shapes)
            except TunerError as error:
                raise TunerError(f"{model.name}: {error}") from None
            self._shape_notes += [f"{model.name}: {note}" for note in resolved.notes]
            own = [call for call in typical if call.model == number]
            part = PartDescription(
                key=model.key,
                profiles=resolved.profiles,
                input_types={spec.name: spec.dtype for spec in interface.inputs},
                random_nodes=samples.random_nodes(number),
                calls=sum(call.count for call in own),
                rows=mean_rows(shapes),
                share=sum(call.count * call.recorded_ms for call in own) / total_ms,
                is_searched=model.key not in traffic.rarely_called,
            )
            parts.append(part)
        later = sum(any(names) for request in traffic.requests for names in request.outputs[request.first_answer + 1 :])
        return Description(tuple(parts), tuple(typical), samples.is_decoder and later > 0, later / traffic.rounds)

    def plan(self) -> SamplePlan:
        """Stores the samples with their references."""
        begin = self._workspace.begin_limited
        self._samples_folder.mkdir(mode=0o700)
        expectations = Expectations(self._settings, self.samples, self._interface, self._samples_folder, begin)
        begin("reading the recording")
        samples = []
        for index in range(len(self.samples)):
            store.write_inputs(self._samples_folder, index, self.samples.sample(index))
            samples.append(Sample(_TIMED, input_shapes=self._extent(index)))
        plan = SamplePlan(tuple(samples), 0, (), generated=False, reference="none", mix=((0, 1.0),))
        origins = [Origin("recorded")] * len(samples)
        plan = expectations.add(plan, origins, self._workspace.new_folder())
        return replace(plan, notes=(*self._notes(), *plan.notes))

    def shape_notes(self) -> list[str]:
        return self._shape_notes

    def collect(
        self, plan: SamplePlan, description: Description, calibrated: Sequence[bool]
    ) -> list[CalibrationInputs]:
        """Store the inputs of the calls that are timed, and of those that calibrate each model that needs it."""
        timed: dict[tuple[int, int], tuple[Path, int]] = {}
        if not self._settings.skip_inference:
            folder = typical_folder(self._workspace.prepared)
            folder.mkdir(mode=0o700)
            timed = {(call.sample, call.step): (folder, number) for number, call in enumerate(description.typical)}

        allowed = {index for index, sample in enumerate(plan.samples) if not sample.held_out}
        calibrating: dict[tuple[int, int], tuple[Path, int]] = {}
        readers: list[CalibrationInputs] = []
        for model, is_calibrated in enumerate(calibrated):
            calls = calibrating_calls(self.samples, model, allowed) if is_calibrated else []
            folder = self._workspace.new_folder()
            calibrating |= {(call.sample, call.step): (folder, number) for number, call in enumerate(calls)}
            readers.append(partial(_read_all, folder, len(calls)))
        self._store_inputs_of([timed, calibrating], plan.is_random)
        return readers

    def _store_inputs_of(self, wanted: Sequence[Wanted], fixed_noise: bool) -> None:
        """Only a run gives the inputs that are links."""
        runners = cache(partial(self.samples.reference_runners, fixed_noise, self._workspace.new_folder()))
        last_steps = dict(sorted(place for each in wanted for place in each))
        for index, last_step in last_steps.items():
            self._workspace.begin_limited(f"replaying request {index}")
            steps = run_steps(runners(), store.read_inputs(self._samples_folder, index))
            for step, (_, inputs, _) in enumerate(steps):
                for each in wanted:
                    if (index, step) in each:
                        store.write_inputs(*each[index, step], inputs)
                if step == last_step:
                    break

    def _extent(self, index: int) -> dict[str, Shape]:
        """For saying what the samples cover."""
        requests = self.samples.traffic.samples[index]
        extent: dict[str, Shape] = {"calls": (sum(len(request.calls) for request in requests),)}
        for name, given in requests[0].calls[0].inputs.items():
            if all(given.shape):
                extent.setdefault(name, given.shape)
        return extent

    def _notes(self) -> list[str]:
        samples = self.samples
        notes = [
            f"The recording holds {overview.describe_calls(samples.models, samples.requests)}. "
            f"{overview.describe_links(samples.requests)}"
        ]
        used = len({id(request) for sample in samples.traffic.samples for request in sample})
        if used < len(samples.requests):
            notes.append(f"Each route is checked on {used:,} of those requests.")
        for model in samples.models:
            if model.key in samples.traffic.rarely_called and self._settings.tune_precision:
                notes.append(f"{model.name} keeps its precision, as too few requests call it. Record more that do.")
        return notes


def _read_all(folder: Path, count: int) -> Iterator[Tensors]:
    for number in range(count):
        yield store.read_inputs(folder, number)
