"""Everything a sweep feeds its engines and compares them with, made once and written into one folder."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tuner.backends import traits_of
from tuner.core.errors import TunerError
from tuner.core.shapes import Shapes, is_dynamic, static_shape
from tuner.core.tensors import Interface, Shape, Tensors
from tuner.data.accuracy.rules import check_output_names
from tuner.data.names import brief_names, brief_shapes, shapes_flag
from tuner.data.options import DataOptions
from tuner.data.samples import limits, store
from tuner.data.samples.conversion import check_input, fit_input, read_raw_tensor
from tuner.data.samples.expectations import Expectations, Origin
from tuner.data.samples.feedback import ModelWithState
from tuner.data.samples.generator import Generator, tensor_shapes
from tuner.data.samples.loader import Loaded, Loader
from tuner.data.samples.plan import Sample, SamplePlan, held_out_samples
from tuner.data.samples.profiles import Resolved, ShapeFlags, corners
from tuner.data.samples.references import InputsRefusedError
from tuner.data.samples.skeleton import Skeleton


def _say_nothing(step: str) -> None:
    pass


def prepare_samples(
    settings: DataOptions,
    model: Path,
    interface: Interface,
    folder: Path,
    *,
    supplied: Sequence[tuple[Tensors, Tensors]] | None = None,
    begin: Callable[[str], None] = _say_nothing,
) -> SamplePlan:
    """`supplied` is a workload's inputs, each with its NumPy reference. `begin` is told of each step as it starts.

    With `skip_inference` or `dry_run` the model is not run and no references are written.
    """
    for flag, files in (("--loadRefOutputs", settings.load_ref_outputs), ("--loadLabels", settings.load_labels)):
        if files and interface.inputs and not settings.load_inputs:
            raise TunerError(f"{flag} needs the inputs that gave those outputs. Add --loadInputs.")
    check_output_names(settings, [spec.name for spec in interface.outputs])
    return _SampleFolder(settings, model, interface, folder, begin).fill(supplied or ())


def check_shape_flags(settings: DataOptions, interface: Interface) -> None:
    """Refuse huge shapes from the file's declarations alone, before a back end spends memory on opening the model."""
    if settings.load_inputs and not settings.shapes:
        return
    try:
        resolved = ShapeFlags(settings, interface.inputs).resolve(())
    except TunerError:
        # The back end may know the inputs better, and the samples may give what the flags omit.
        return
    for shapes in _shapes_to_check(resolved, has_samples=bool(settings.load_inputs)):
        sizes = tensor_shapes(interface.inputs, shapes)
        limits.check_declared(interface, sizes, f"A call at {brief_shapes(sizes)}", is_run=not settings.skip_inference)


def _shapes_to_check(resolved: Resolved, has_samples: bool) -> list[Shapes]:
    """The timed shapes and, without samples, the corners of each profile."""
    shapes = [resolved.timed]
    if not has_samples:
        for profile in resolved.profiles:
            shapes += corners(profile)
    return shapes


class _SampleFolder:
    """The inputs are stored first, since all their shapes must be valid before the model is run on any."""

    def __init__(
        self, settings: DataOptions, model: Path, interface: Interface, folder: Path, begin: Callable[[str], None]
    ) -> None:
        self._settings, self._interface, self._folder, self._begin = settings, interface, folder, begin
        self._is_run = not settings.skip_inference
        self._flags = ShapeFlags(settings, interface.inputs)
        self._skeleton = Skeleton(model)
        self._original = ModelWithState(self._skeleton, interface, folder)
        self._expectations = Expectations(settings, self._original, interface, folder, begin)
        self._notes: list[str] = []
        self._converted: dict[str, dict[str, None]] = {}
        """The names of the inputs that took each conversion."""
        self._shapes: list[Shapes] = []
        self._origins: list[Origin] = []
        self._given = 0
        """How many of the samples came from the user or the workload. Generated ones follow them."""

    def fill(self, supplied: Sequence[tuple[Tensors, Tensors]]) -> SamplePlan:
        self._store_given(supplied)
        resolved = self._flags.resolve(self._shapes)
        self._notes += resolved.notes
        missing = self._missing_shapes(resolved)
        try:
            self._store_generated(missing, is_cautious=False)
            return self._plan(resolved)
        except InputsRefusedError as error:
            has_integers = any("int" in spec.dtype for spec in self._interface.inputs)
            if error.index < self._given or not has_integers:
                raise
        # Whatever reads an integer in a way that the graph does not show, it is likely to take the least.
        self._store_generated(missing, is_cautious=True)
        return self._plan(resolved)

    def _store_given(self, supplied: Sequence[tuple[Tensors, Tensors]]) -> None:
        self._begin("reading the samples")
        for inputs, references in supplied:
            self._store(inputs, Origin("the workload's", supplied=references))
        loader = Loader("--loadInputs", "input", self._interface.inputs, self._notes)
        for loaded in loader.samples(self._settings.load_inputs):
            data_set = loaded.source if loaded.data_set else None
            self._store(self._read(loaded), Origin(str(loaded.source), data_set))
        self._given = len(self._shapes)
        for conversion, names in self._converted.items():
            self._notes.append(f"The samples of {brief_names(names)} are {conversion}.")

    def _store(self, inputs: Tensors, origin: Origin) -> None:
        store.write_inputs(self._folder, len(self._shapes), inputs)
        shapes = {}
        for spec in self._interface.inputs:
            if spec.is_shape:
                shapes[spec.name] = tuple(map(int, inputs[spec.name].flat))
            elif is_dynamic(spec):
                shapes[spec.name] = inputs[spec.name].shape
        self._shapes.append(shapes)
        self._origins.append(origin)

    def _read(self, loaded: Loaded) -> Tensors:
        shapes = self._checked_shapes(loaded)
        inputs = {}
        for spec in self._interface.inputs:
            found = loaded.tensors[spec.name]
            if found.tensor is None:
                inputs[spec.name] = read_raw_tensor(spec, found.path, shapes[spec.name], "input")
                continue
            inputs[spec.name], conversion = fit_input(spec, found.tensor.read(), found.path)
            if conversion:
                self._converted.setdefault(conversion, {})[spec.name] = None
        return inputs

    def _checked_shapes(self, loaded: Loaded) -> Shapes:
        """Every name, type and shape is checked from the files' headers before any tensor is read."""
        specs = self._interface.inputs
        missing = [spec.name for spec in specs if spec.name not in loaded.tensors]
        if missing:
            raise TunerError(f"The sample {loaded.source} lacks {brief_names(missing)}. Give every input of the model.")
        from_headers = {}
        for spec in specs:
            found = loaded.tensors[spec.name]
            if found.tensor is not None:
                from_headers[spec.name] = check_input(spec, found.tensor, found.path)
        shapes: dict[str, Shape] = {}
        for spec in specs:
            shape = from_headers.get(spec.name, static_shape(spec))
            if shape is None:
                shape = self._flags.for_raw_file(spec, from_headers)
            shapes[spec.name] = shape
        self._flags.check_stated_bounds(len(self._shapes), shapes)
        limits.check_declared(self._interface, shapes, f"The sample {loaded.source}", is_run=self._is_run)
        return shapes

    def _missing_shapes(self, resolved: Resolved) -> list[Shapes]:
        """Those that must be timed or checked, and that no sample has. Refuses any that is too large."""
        missing: list[Shapes] = []
        for shapes in _shapes_to_check(resolved, has_samples=self._given > 0):
            if shapes not in missing and shapes not in self._shapes:
                missing.append(shapes)
        calls = [tensor_shapes(self._interface.inputs, shapes) for shapes in missing]
        for call in calls:
            limits.check_declared(self._interface, call, f"A call at {brief_shapes(call)}", is_run=self._is_run)
        if self._is_run and resolved.profiles:
            holds_every_tensor = traits_of(self._settings.backend).gives_references
            for call in calls:
                limits.check_inferred(self._skeleton, call, holds_every_tensor=holds_every_tensor)
        if self._given and missing:
            self._notes.append(f"No sample is {brief_shapes(missing[0])}, so one is made to time and check that shape.")
        return missing

    def _store_generated(self, missing: list[Shapes], is_cautious: bool) -> None:
        """Replaces any that were generated before."""
        del self._shapes[self._given :], self._origins[self._given :]
        generator = Generator(self._skeleton, self._interface.inputs, self._settings.seed, is_cautious)
        for shapes in missing:
            self._begin("generating inputs")
            like = None
            if self._given:
                like = store.read_inputs(self._folder, self._nearest(shapes))
            label = f"generated at {brief_shapes(shapes)}" if shapes else "generated"
            self._store(generator.sample(shapes, like), Origin(label, generated=True))

    def _nearest(self, wanted: Shapes) -> int:
        """The sample from which least must be repeated, and then least cut off."""

        def repeated_and_cut(index: int) -> tuple[int, int]:
            repeated = cut = 0
            for name, shape in wanted.items():
                for has, needs in zip(self._shapes[index][name], shape, strict=True):
                    repeated += max(0, needs - has)
                    cut += max(0, has - needs)
            return repeated, cut

        return min(range(self._given), key=repeated_and_cut)

    def _plan(self, resolved: Resolved) -> SamplePlan:
        mix = resolved.mix or ((self._shapes.index(resolved.timed), 1.0),)
        timed = mix[0][0]
        from_files = [index for index in range(self._given) if self._origins[index].supplied is None]
        held_out = held_out_samples(from_files, timed)
        samples = []
        for index, shapes in enumerate(self._shapes):
            sample = Sample(self._describe(shapes), index in held_out, index >= self._given, shapes)
            if sample.generated and self._given:
                sample = replace(sample, cut_from=self._nearest(shapes))
            samples.append(sample)
        plan = SamplePlan(tuple(samples), timed, resolved.profiles, not self._given, "none", mix=mix)
        if self._is_run and not self._settings.dry_run:
            self._original.samples = len(from_files)
        has_files = self._settings.load_ref_outputs or self._settings.load_labels
        self._original.has_given_answers = bool(has_files) or any(origin.data_set for origin in self._origins)
        with TemporaryDirectory(dir=self._folder) as scratch:
            plan = self._expectations.add(plan, self._origins, Path(scratch))
        plan = self._original.with_feedback(plan, self._settings.tune_precision)
        return replace(plan, notes=tuple(dict.fromkeys((*self._notes, *plan.notes))))

    def _describe(self, shapes: Shapes) -> str:
        """A static model's sample is described by all its inputs."""
        specs = self._interface.inputs
        if not shapes:
            shapes = {spec.name: static_shape(spec) or () for spec in specs}
        return shapes_flag(shapes, [spec.name for spec in specs])
