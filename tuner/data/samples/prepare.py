"""Everything a sweep feeds its engines and compares them with, made once and written into one folder."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.shapes import Shapes, format_shapes, is_dynamic, list_names, static_shape
from tuner.core.tensors import Interface, Tensors
from tuner.data.accuracy.function import load_function, try_function
from tuner.data.accuracy.rules import check_output_names
from tuner.data.options import DataOptions
from tuner.data.samples import store
from tuner.data.samples.fitting import fit_input, read_raw_tensor
from tuner.data.samples.generate import Generator, check_sizes
from tuner.data.samples.loading import Found, Loaded, Loader
from tuner.data.samples.plan import Sample, SamplePlan
from tuner.data.samples.profiles import Resolved, ShapeFlags, corners
from tuner.data.samples.references import ReferenceMaker

_ONE_HELD_OUT_IN = 4


def prepare_samples(
    settings: DataOptions,
    model: Path,
    interface: Interface,
    folder: Path,
    *,
    supplied: Sequence[tuple[Tensors, Tensors]] | None = None,
) -> SamplePlan:
    """`supplied` is a workload's inputs, each with its NumPy reference."""
    if settings.load_ref_outputs and not settings.load_inputs and interface.inputs:
        raise TunerError("--loadRefOutputs needs the inputs that gave those outputs. Add --loadInputs.")
    check_output_names(settings, [spec.name for spec in interface.outputs])
    return _Preparation(settings, model, interface, folder, supplied).run()


class _Preparation:
    """The inputs are stored first, since all their shapes must be valid before the model is run on any."""

    def __init__(
        self,
        settings: DataOptions,
        model: Path,
        interface: Interface,
        folder: Path,
        supplied: Sequence[tuple[Tensors, Tensors]] | None,
    ) -> None:
        self._settings, self._model, self._interface, self._folder = settings, model, interface, folder
        self._supplied = supplied
        self._flags = ShapeFlags(settings, interface.inputs)
        self._function = load_function(settings.accuracy_function) if settings.accuracy_function else None
        self._notes: list[str] = []
        self._shapes: list[Shapes] = []
        self._sources: list[Path] = []
        self._data_sets: dict[int, Path] = {}

    def run(self) -> SamplePlan:
        for inputs, _ in self._supplied or ():
            self._store(inputs)
        loader = Loader("--loadInputs", "input", self._interface.inputs, self._notes)
        for loaded in loader.samples(self._settings.load_inputs):
            if loaded.data_set:
                self._data_sets[len(self._shapes)] = loaded.source
            self._sources.append(loaded.source)
            self._store(self._fit(loaded))
        given = len(self._shapes)
        resolved = self._flags.resolve(self._shapes)
        self._notes += resolved.notes
        self._generate(resolved, given)
        checked = given or len(self._shapes)
        timed = self._shapes.index(resolved.timed)
        spare = [index for index in reversed(range(len(self._sources))) if index != timed]
        held_out = spare[: len(self._sources) // _ONE_HELD_OUT_IN]
        reference = "none" if self._settings.skip_inference else self._make_references(checked, generated=not given)
        samples = (
            Sample(self._describe(shapes), index in held_out, index < checked)
            for index, shapes in enumerate(self._shapes)
        )
        notes = tuple(dict.fromkeys(self._notes))
        return SamplePlan(tuple(samples), timed, resolved.profiles, not given, reference, notes)

    def _store(self, inputs: Tensors) -> None:
        store.write_inputs(self._folder, len(self._shapes), inputs)
        self._shapes.append(
            {
                spec.name: tuple(map(int, inputs[spec.name].flat)) if spec.is_shape else inputs[spec.name].shape
                for spec in self._interface.inputs
                if is_dynamic(spec)
            }
        )

    def _describe(self, shapes: Shapes) -> str:
        return format_shapes(shapes or {spec.name: static_shape(spec) or () for spec in self._interface.inputs})

    def _fit(self, loaded: Loaded) -> Tensors:
        specs = self._interface.inputs
        if missing := [spec.name for spec in specs if spec.name not in loaded.tensors]:
            raise TunerError(f"The sample {loaded.source} lacks {list_names(missing)}. Give every input of the model.")
        beside = {name: found.array.shape for name, found in loaded.tensors.items() if found.array is not None}
        inputs = {}
        for spec in specs:
            found = loaded.tensors[spec.name]
            if found.array is not None:
                inputs[spec.name] = fit_input(spec, found.array, found.path, self._notes)
                continue
            shape = static_shape(spec)
            shape = self._flags.for_raw_file(spec, beside) if shape is None else shape
            inputs[spec.name] = read_raw_tensor(spec, found.path, shape, "input")
        return inputs

    def _generate(self, resolved: Resolved, given: int) -> None:
        wanted = [resolved.timed]
        if not given:
            wanted += [shapes for profile in resolved.profiles for shapes in corners(profile)]
        elif resolved.timed in self._shapes:
            return
        else:
            self._notes.append(f"No sample is {self._describe(resolved.timed)}, so that is timed on generated inputs.")
        for shapes in wanted:
            check_sizes(self._interface.inputs, shapes)
        generator = Generator(self._model, self._interface.inputs, self._settings.seed)
        for shapes in wanted:
            if shapes not in self._shapes:
                self._store(generator.sample(shapes))

    def _make_references(self, count: int, generated: bool) -> str:
        maker = ReferenceMaker(self._settings, self._model, self._interface, generated)
        for index, given in enumerate(self._given_references(count)):
            inputs = store.read_inputs(self._folder, index)
            if self._supplied:
                references = maker.from_numpy(inputs, self._supplied[index][1])
            else:
                origin = (
                    self._sources[index] if self._sources else f"generated at {self._describe(self._shapes[index])}"
                )
                references = maker.make(f"sample {index} ({origin})", inputs, given)
            store.write_references(self._folder, index, references)
            if self._function and not (references.from_default or references.unshaped):
                self._notes += try_function(self._function, references.tensors, self._settings.accuracy_threshold)
        if len(self._shapes) > count:
            maker.check_runs(
                f"inputs generated at {self._describe(self._shapes[count])}", store.read_inputs(self._folder, count)
            )
        self._notes += maker.notes()
        return maker.source

    def _given_references(self, count: int) -> Iterator[Mapping[str, Found]]:
        entries = self._settings.load_ref_outputs
        loader = Loader("--loadRefOutputs", "output", self._interface.outputs, self._notes)
        files, used = loader.samples(entries), 0
        for index in range(count):
            loaded = next(files, None)
            used += loaded is not None
            if loaded is not None and not loaded.tensors:
                raise TunerError(f"--loadRefOutputs {loaded.source} holds no outputs. Check the path.")
            # A folder that is one file short would pair every later sample with its neighbour's outputs.
            if loaded is None and used > len(entries):
                raise TunerError(f"There are {count} samples but {used} references. Give one for each, in order.")
            if loaded is None and index in self._data_sets:
                loaded = loader.data_set(self._data_sets[index])
            yield loaded.tensors if loaded else {}
        if (extra := next(files, None)) is not None:
            raise TunerError(f"There are more references than the {count} samples, from {extra.source} on. Drop them.")
