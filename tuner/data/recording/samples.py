"""A recording as the samples of one model: writing them, and the shapes and references that go with them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

from tuner.core.errors import EngineError, TunerError
from tuner.core.shapes import Shapes, allows, format_dims, format_shape, is_batch, is_dynamic
from tuner.core.tensors import Interface, Runner, Shape, Tensors, TensorSpec
from tuner.data.accuracy.layout import Head
from tuner.data.elements import Array
from tuner.data.recording.reader import Call, Input, RecordedModel, read_requests
from tuner.data.recording.replay import Earlier, Step, as_sample, replay
from tuner.data.recording.stored_tensors import read_tensor
from tuner.data.recording.traffic import MAX_SAMPLES, Judged, deal, is_decoding, judged_outputs
from tuner.data.samples.skeleton import Skeleton
from tuner.graph.model import read_interface

_MAX_REQUESTS = 4 * MAX_SAMPLES
_FIX = "Put back the model that was recorded, or record the program again."


@dataclass(frozen=True)
class PlacedCall:
    """A call, and where it is among the samples."""

    sample: int
    step: int
    call: Call
    is_later: bool
    """It comes after its request's first answer."""


class RecordedSamples:
    """Reads a recording, and refuses one that its models no longer fit. It runs nothing until it gives references."""

    def __init__(self, folder: Path, models: Sequence[RecordedModel], named_outputs: Sequence[str] = ()) -> None:
        self._folder = folder
        self.requests = list(islice(read_requests(folder), _MAX_REQUESTS))
        if not self.requests:
            raise TunerError(f"The recording {folder} holds no call. Record the program again.")
        self.traffic = deal(self.requests, named_outputs)
        called = {key for sample in self.traffic.samples for request in sample for key in request.models}
        self.models = [model for model in models if model.key in called]
        self.is_decoder = any(map(is_decoding, self.traffic.requests))
        self._numbers = {model.key: number for number, model in enumerate(self.models)}
        self.interfaces = [read_interface(model.file) for model in self.models]
        self._skeletons = [Skeleton(model.file) for model in self.models]
        self._names = self._output_names()
        for call in chain.from_iterable(self.requests):
            if call.model in called:
                self._check_call(call)

    def __len__(self) -> int:
        return len(self.traffic.samples)

    def number_of(self, call: Call) -> int:
        """Of its model."""
        return self._numbers[call.model]

    def calls(self) -> Iterator[PlacedCall]:
        for index, sample in enumerate(self.traffic.samples):
            step = 0
            for request in sample:
                for place, call in enumerate(request.calls):
                    yield PlacedCall(index, step, call, place > request.first_answer)
                    step += 1

    def shapes(self, call: Call, inputs: Sequence[TensorSpec]) -> Shapes:
        """Of the dynamic inputs. For a shape input, its values."""
        shapes = {}
        for spec in inputs:
            given = call.inputs[spec.name]
            if spec.is_shape and not given.link:
                shapes[spec.name] = tuple(map(int, read_tensor(self._folder, given).flat))
            elif is_dynamic(spec):
                shapes[spec.name] = given.shape
        return shapes

    def sample(self, index: int) -> Tensors:
        steps: list[Step] = []
        stored = _StoredInputs(self._folder)
        for request in self.traffic.samples[index]:
            steps += self._steps(request, len(steps), stored)
        return as_sample(steps, stored.tensors)

    def interface(self) -> Interface:
        """The judged outputs, and the inputs that may mark their padding: those of a model that runs just once."""
        outputs = []
        for (key, output), name in self._names.items():
            spec = next(each for each in self.interfaces[self._numbers[key]].outputs if each.name == output)
            outputs.append(TensorSpec(name, spec.dtype, spec.dims))
        inputs: list[TensorSpec] = []
        if len(self.models) == 1 and all(placed.step == 0 for placed in self.calls()):
            inputs += map(_without_batch, self.interfaces[0].inputs)
        return Interface(tuple(inputs), tuple(outputs))

    def heads(self, inputs: Mapping[str, Shape]) -> dict[str, Head]:
        heads: dict[str, Head] = {}
        for model, skeleton in zip(self.models, self._skeletons, strict=True):
            own = {output: name for (key, output), name in self._names.items() if key == model.key}
            if own:
                call = next(placed.call for placed in self.calls() if placed.call.model == model.key)
                found = skeleton.heads({name: given.shape for name, given in call.inputs.items()})
                heads |= {name: found[output] for output, name in own.items() if output in found}
        return heads

    def random_nodes(self, model: int) -> tuple[str, ...]:
        return tuple(self._skeletons[model].noise())

    def noise(self) -> Mapping[str, Iterable[str]]:
        """Through the links, noise in any model may reach any output."""
        nodes = [node for model in range(len(self.models)) for node in self.random_nodes(model)]
        return dict.fromkeys(nodes, tuple(self._names.values()))

    def reference(self, fixed_noise: bool, scratch: Path) -> "Callable[[], Runner]":
        return lambda: partial(replay, self.reference_runners(fixed_noise, scratch))

    def reference_runners(self, fixed_noise: bool, scratch: Path) -> list[Runner]:
        """The program has run these calls on ONNX Runtime, so a failure is no reason to do without references."""
        runners: list[Runner] = []
        for number, skeleton in enumerate(self._skeletons):
            folder = scratch / str(number)
            folder.mkdir()
            runners.append(_Reference(self.models[number], skeleton.reference(fixed_noise, folder)))
        return runners

    def _steps(self, request: Judged, first: int, stored: "_StoredInputs") -> list[Step]:
        places = {call.call: first + place for place, call in enumerate(request.calls)}
        prompt = request.first_answer if is_decoding(request) else None
        steps = []
        for place, (call, outputs) in enumerate(zip(request.calls, request.outputs, strict=True)):
            judged = {output: self._names[call.model, output] for output in outputs}
            step = Step(self._numbers[call.model], {}, {}, judged, reads_prompt=place == prompt)
            for name, given in sorted(call.inputs.items()):
                if given.link:
                    step.linked[name] = Earlier(places[given.link.call], given.link.output, given.shape)
                else:
                    step.stored[name] = stored.add(name, given)
            steps.append(step)
        return steps

    def _output_names(self) -> dict[tuple[str, str], str]:
        """An output keeps its name, unless two models give one of that name."""
        outputs = judged_outputs(self.traffic)
        uses = Counter(name for _, name in outputs)
        names = {}
        for key, name in outputs:
            names[key, name] = name
            if uses[name] > 1:
                names[key, name] = f"{self.models[self._numbers[key]].label}/{name}"
        return names

    def _check_call(self, call: Call) -> None:
        number = self._numbers[call.model]
        model, interface = self.models[number], self.interfaces[number]
        for spec in interface.inputs:
            given = call.inputs.get(spec.name)
            if given is None:
                raise TunerError(f"{model.file} takes the input {spec.name!r}, which a recorded call lacks. {_FIX}")
            if not allows(spec, given.shape):
                raise TunerError(
                    f"The input {spec.name!r} of {model.file} is {format_dims(spec)}, and a recorded call gives it "
                    f"{format_shape(given.shape)}. {_FIX}"
                )
        missing = set(call.outputs) - {spec.name for spec in interface.outputs}
        if missing:
            raise TunerError(f"{model.file} has no output {min(missing)!r}, which the program reads. {_FIX}")


def _without_batch(spec: TensorSpec) -> TensorSpec:
    """The program's own batches are recorded, so no check need make up others."""
    if spec.dims is None:
        return spec
    dims = [1 if is_batch(spec, axis) else dim for axis, dim in enumerate(spec.dims)]
    return replace(spec, dims=tuple(dims))


class _StoredInputs:
    """A sample's tensors. Each is held once, under the name of the first input that it was."""

    def __init__(self, folder: Path) -> None:
        self.tensors: Tensors = {}
        self._folder = folder
        self._keys: dict[object, str] = {}

    def add(self, name: str, given: Input) -> str:
        content = given.dtype, given.shape, given.file, given.base64, tuple(given.text or ())
        if name not in self.tensors:
            key = name
        elif content in self._keys:
            return self._keys[content]
        else:
            key = f"{name} ({len(self.tensors)})"
        self._keys.setdefault(content, key)
        self.tensors[key] = read_tensor(self._folder, given)
        return key


class _Reference:
    """One of the unchanged models, opened when it is first run."""

    def __init__(self, model: RecordedModel, open_runner: "Callable[[], Runner]") -> None:
        self._model = model
        self._open_runner = open_runner
        self._runner: Runner | None = None

    def __call__(self, inputs: Mapping[str, Array]) -> Tensors:
        try:
            if self._runner is None:
                self._runner = self._open_runner()
            return self._runner(inputs)
        except EngineError as error:
            raise TunerError(
                f"A recorded call of {self._model.name} fails. {error} If the program registers custom operators, give "
                f"them with --customOps. Otherwise: {_FIX}"
            ) from None
