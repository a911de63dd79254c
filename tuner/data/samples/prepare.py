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
from tuner.data.samples.generator import Generator, tensor_shapes
from tuner.data.samples.loader import Loaded, Loader
from tuner.data.samples.plan import Sample, SamplePlan
from tuner.data.samples.profiles import Resolved, ShapeFlags, corners
from tuner.data.samples.references import InputsRefusedError
from tuner.data.samples.skeleton import Skeleton

_ONE_HELD_OUT_IN = 4


def prepare_samples(
    settings: DataOptions,
    model: Path,
    interface: Interface,
    folder: Path,
    *,
    supplied: Sequence[tuple[Tensors, Tensors]] | None = None,
    begin: Callable[[str], None] | None = None,
) -> SamplePlan:
    """`supplied` is a workload's inputs, each with its NumPy reference. `begin` is told of each step as it starts.

    With `skip_inference` or `dry_run` the model is not run and no references are written.
    """
    for flag, files in (("--loadRefOutputs", settings.load_ref_outputs), ("--loadLabels", settings.load_labels)):
        if files and not settings.load_inputs and interface.inputs:
            raise TunerError(f"{flag} needs the inputs that gave those outputs. Add --loadInputs.")
    check_output_names(settings, [spec.name for spec in interface.outputs])
    return _Preparation(settings, model, interface, folder, begin or (lambda step: None)).run(supplied or ())


def check_shape_flags(settings: DataOptions, interface: Interface) -> None:
    """Refuse huge shapes from the file's declarations alone, before a back end spends memory on opening the model."""
    if settings.load_inputs and not settings.shapes:
        return
    try:
        resolved = ShapeFlags(settings, interface.inputs).resolve(())
    except TunerError:
        # The back end may know the inputs better, and the samples may give what the flags omit.
        return
    for shapes in _shapes_wanted(resolved, has_samples=bool(settings.load_inputs)):
        sizes = tensor_shapes(interface.inputs, shapes)
        limits.check_declared(interface, sizes, f"A call at {brief_shapes(sizes)}", is_run=not settings.skip_inference)


def _shapes_wanted(resolved: Resolved, has_samples: bool) -> list[Shapes]:
    return [resolved.timed, *(each for profile in resolved.profiles for each in corners(profile) if not has_samples)]


class _Preparation:
    """The inputs are stored first, since all their shapes must be valid before the model is run on any."""

    def __init__(
        self, settings: DataOptions, model: Path, interface: Interface, folder: Path, begin: Callable[[str], None]
    ) -> None:
        self._settings, self._model, self._interface, self._folder = settings, model, interface, folder
        self._begin = begin
        self._is_run = not settings.skip_inference
        self._flags = ShapeFlags(settings, interface.inputs)
        self._skeleton = Skeleton(model)
        self._expectations = Expectations(settings, model, interface, folder, begin)
        self._notes: list[str] = []
        self._converted: dict[str, dict[str, None]] = {}
        self._shapes: list[Shapes] = []
        self._origins: list[Origin] = []

    def run(self, supplied: Sequence[tuple[Tensors, Tensors]]) -> SamplePlan:
        self._begin("reading the samples")
        for inputs, outputs in supplied:
            self._store(inputs, Origin("the workload's", supplied=outputs))
        for loaded in Loader("--loadInputs", "input", self._interface.inputs, self._notes).samples(
            self._settings.load_inputs
        ):
            self._store(self._fit(loaded), Origin(str(loaded.source), loaded.source if loaded.data_set else None))
        given = len(self._shapes)
        resolved = self._flags.resolve(self._shapes)
        self._notes += [f"The samples of {brief_names(names)} are {how}." for how, names in self._converted.items()]
        self._notes += resolved.notes
        wanted = self._shapes_to_make(resolved, given)
        try:
            return self._finish(self._generate(resolved, wanted, given, is_cautious=False))
        except InputsRefusedError as error:
            if error.index < given or not any("int" in spec.dtype for spec in self._interface.inputs):
                raise
        # Whatever reads an integer in a way that the graph does not show, it is likely to take the least.
        return self._finish(self._generate(resolved, wanted, given, is_cautious=True))

    def _store(self, inputs: Tensors, origin: Origin) -> None:
        store.write_inputs(self._folder, len(self._shapes), inputs)
        self._origins.append(origin)
        self._shapes.append(
            {
                spec.name: tuple(map(int, inputs[spec.name].flat)) if spec.is_shape else inputs[spec.name].shape
                for spec in self._interface.inputs
                if is_dynamic(spec)
            }
        )

    def _describe(self, shapes: Shapes) -> str:
        specs = self._interface.inputs
        return shapes_flag(shapes or {spec.name: static_shape(spec) or () for spec in specs}, (s.name for s in specs))

    def _fit(self, loaded: Loaded) -> Tensors:
        """Every name, type and shape is checked from the files' headers before any tensor is read."""
        specs = self._interface.inputs
        if missing := [spec.name for spec in specs if spec.name not in loaded.tensors]:
            raise TunerError(f"The sample {loaded.source} lacks {brief_names(missing)}. Give every input of the model.")
        found = {spec: loaded.tensors[spec.name] for spec in specs}
        beside = {spec.name: check_input(spec, each.tensor, each.path) for spec, each in found.items() if each.tensor}
        shapes: dict[str, Shape] = {}
        for spec in specs:
            shape = beside.get(spec.name, static_shape(spec))
            shapes[spec.name] = self._flags.for_raw_file(spec, beside) if shape is None else shape
        self._flags.check_stated_bounds(len(self._shapes), shapes)
        limits.check_declared(self._interface, shapes, f"The sample {loaded.source}", is_run=self._is_run)
        inputs = {}
        for spec, each in found.items():
            if each.tensor is None:
                inputs[spec.name] = read_raw_tensor(spec, each.path, shapes[spec.name], "input")
                continue
            inputs[spec.name], conversion = fit_input(spec, each.tensor.read(), each.path)
            if conversion:
                self._converted.setdefault(conversion, {})[spec.name] = None
        return inputs

    def _shapes_to_make(self, resolved: Resolved, given: int) -> list[Shapes]:
        every = _shapes_wanted(resolved, has_samples=given > 0)
        wanted = [shapes for at, shapes in enumerate(every) if shapes not in (*every[:at], *self._shapes)]
        sizes = [tensor_shapes(self._interface.inputs, shapes) for shapes in wanted]
        for shapes in sizes:
            limits.check_declared(self._interface, shapes, f"A call at {brief_shapes(shapes)}", is_run=self._is_run)
        for shapes in sizes if self._is_run and resolved.profiles else ():
            limits.check_inferred(
                self._skeleton, shapes, holds_every_tensor=traits_of(self._settings.backend).gives_references
            )
        if given and wanted:
            self._notes.append(f"No sample is {brief_shapes(wanted[0])}, so one is made to time and check that shape.")
        return wanted

    def _generate(self, resolved: Resolved, wanted: list[Shapes], given: int, is_cautious: bool) -> SamplePlan:
        del self._shapes[given:], self._origins[given:]
        generator = Generator(self._skeleton, self._interface.inputs, self._settings.seed, is_cautious)
        for shapes in wanted:
            self._begin("generating inputs")
            like = store.read_inputs(self._folder, self._nearest(shapes, given)) if given else None
            self._store(
                generator.sample(shapes, like),
                Origin(f"generated at {brief_shapes(shapes)}" if shapes else "generated", generated=True),
            )
        mix = resolved.mix or ((self._shapes.index(resolved.timed), 1.0),)
        files = [at for at, origin in enumerate(self._origins[:given]) if origin.supplied is None]
        held_out = set([at for at in reversed(files) if at != mix[0][0]][: len(files) // _ONE_HELD_OUT_IN])
        samples = tuple(
            Sample(self._describe(shapes), at in held_out, generated=at >= given)
            for at, shapes in enumerate(self._shapes)
        )
        return SamplePlan(samples, mix[0][0], resolved.profiles, not given, "none", mix=mix)

    def _nearest(self, wanted: Shapes, given: int) -> int:
        """The sample from which least must be repeated, and then least cut off."""

        def gaps(index: int) -> tuple[int, int]:
            shapes = self._shapes[index]
            excess = [ours - theirs for name in wanted for ours, theirs in zip(shapes[name], wanted[name], strict=True)]
            return sum(-gap for gap in excess if gap < 0), sum(gap for gap in excess if gap > 0)

        return min(range(given), key=gaps)

    def _finish(self, plan: SamplePlan) -> SamplePlan:
        with TemporaryDirectory(dir=self._folder) as scratch:
            plan = self._expectations.add(replace(plan, indices=self._skeleton.indices()), self._origins, Path(scratch))
        return replace(plan, notes=tuple(dict.fromkeys((*self._notes, *plan.notes))))
