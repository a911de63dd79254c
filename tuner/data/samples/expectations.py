"""What is expected of each stored sample, in references and labels, and whether any route could meet it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from tuner.backends import traits_of
from tuner.core.errors import TunerError
from tuner.core.pace import Pace
from tuner.core.tensors import Interface, Runner, Shape, Tensors, TensorSpec
from tuner.data.accuracy.comparison import Comparer
from tuner.data.accuracy.defaults import default_losses_note, with_default_losses
from tuner.data.accuracy.function import load_function, try_function
from tuner.data.accuracy.gate import make_gate
from tuner.data.accuracy.kinds import Example, classify
from tuner.data.accuracy.layout import Head
from tuner.data.accuracy.masks import MaskFinder
from tuner.data.accuracy.rules import is_ignored
from tuner.data.accuracy.sample_losses import combine
from tuner.data.accuracy.slips import Slips, flawless
from tuner.data.accuracy.table import WORST
from tuner.data.elements import Array, dtype_named
from tuner.data.options import DataOptions
from tuner.data.samples import store
from tuner.data.samples.batches import plan_batches
from tuner.data.samples.dimensions import output_shapes
from tuner.data.samples.labels import deal, load_labels
from tuner.data.samples.loader import Found, Loader
from tuner.data.samples.plan import Batches, SamplePlan
from tuner.data.samples.references import ReferenceMaker

_MAX_EXAMPLES, _MAX_EXAMPLE_BYTES = 8, 64 << 20
"""What each output is, is learnt from the first few samples."""
_OPEN_SIZE = 256
"""Without a run, an output's open size is taken to be one that allows any loss."""
_RANDOM_NOTE = (
    "The model has random operators. Each route is checked on a twin with fixed noise, the same as the reference's. "
    "The engine that is timed and delivered is still random."
)


class Original(Protocol):
    """What gives the references: a model, or several that a recorded program joins."""

    def heads(self, inputs: Mapping[str, Shape]) -> dict[str, Head]:
        """What the graph says of each output. `inputs` are the shapes of one sample."""

    def noise(self) -> Mapping[str, Iterable[str]]:
        """Each random operator, with the outputs that depend on it."""

    def reference(self, fixed_noise: bool, scratch: Path) -> "Callable[[], Runner]":
        """Opens it in the reference runtime."""


@dataclass(frozen=True)
class Origin:
    """Where a sample came from."""

    label: str
    data_set: Path | None = None
    """An ONNX data set folder, which may hold outputs too."""
    supplied: "Tensors | None" = None
    """A workload's own references."""
    generated: bool = False


class _Seen:
    """What making the references has shown."""

    def __init__(self, interface: Interface, named_mask: str | None) -> None:
        self._interface = interface
        self.masks = MaskFinder(interface, named_mask)
        self.shapes: list[dict[str, Shape | None]] = []
        """Of each sample's outputs, as far as they are known."""
        self.examples: list[Example] = []
        self.is_complete = True
        """Every sample has a reference for every output."""
        self.reruns: dict[int, Tensors] = {}
        """What the unchanged model gave on a sample, where that differs from its references."""
        self._example_bytes = 0

    def add(self, inputs: Tensors, references: store.References) -> None:
        known = {name: array for name, array in references.tensors.items() if name not in references.unshaped}
        shapes = output_shapes(self._interface, {name: array.shape for name, array in inputs.items()})
        shapes |= {name: array.shape for name, array in known.items()}
        self.shapes.append(shapes)
        self.masks.add(inputs, shapes)
        self.is_complete &= len(known) == len(shapes)
        has_room = len(self.examples) < _MAX_EXAMPLES and self._example_bytes < _MAX_EXAMPLE_BYTES
        if self.examples and not (has_room and self.is_complete):
            return
        outputs = {}
        for spec in self._interface.outputs:
            outputs[spec.name] = known[spec.name] if spec.name in known else _blank(spec, shapes[spec.name])
        self.examples.append(Example(inputs, outputs))
        self._example_bytes += sum(array.nbytes for array in (*inputs.values(), *known.values()))


def _blank(spec: TensorSpec, shape: Shape | None) -> Array:
    """Zeros in place of a reference that only the default route can give."""
    if shape is None:
        dims = (1, None) if spec.dims is None else spec.dims
        sizes = [dim if isinstance(dim, int) else 1 for dim in dims]
        open_axes = [axis for axis, dim in enumerate(dims) if not isinstance(dim, int)]
        if open_axes:
            sizes[open_axes[-1]] = _OPEN_SIZE
        shape = tuple(sizes)
    return np.broadcast_to(np.zeros((), dtype_named(spec.dtype)), shape)


class Expectations:
    """Made before any sample is read, so that a misspelt function, mask or label file is refused at once."""

    def __init__(
        self,
        settings: DataOptions,
        original: Original,
        interface: Interface,
        folder: Path,
        begin: Callable[[str], None],
    ) -> None:
        self._settings, self._original, self._interface, self._folder = settings, original, interface, folder
        self._begin = begin
        self._is_run = not (settings.skip_inference or settings.dry_run)
        self._function = load_function(settings.accuracy_function) if settings.accuracy_function else None
        self._labels = load_labels(settings.load_labels, [spec.name for spec in interface.outputs])
        MaskFinder(interface, settings.accuracy_mask)

    def add(self, plan: SamplePlan, origins: Sequence[Origin], scratch: Path) -> SamplePlan:
        """The plan with its references, which are written beside the inputs."""
        notes: list[str] = []
        noisy, nodes = self._noise()
        model = None
        if self._is_run:
            model = self._original.reference(bool(noisy), scratch)
        maker = ReferenceMaker(self._settings, model, self._interface, noisy)
        seen = self._make_references(maker, origins, notes)
        plan = self._with_layout(replace(plan, random_nodes=nodes), seen)
        labels = self._deal_labels(plan, seen)
        comparer = Comparer(with_default_losses(self._settings, plan.layout.kinds), plan.layout, self._function)
        if seen.is_complete:
            self._check_attainable(comparer, seen.reruns, maker.has_noisy_files)
            self._check_rule(comparer, plan, labels, seen)
        if self._is_run:
            maker.findings.leave_out(plan.layout.caches)
            maker.findings.check()
            plan = replace(plan, batches=self._batches(plan, maker, seen))
        notes += [*maker.notes(), *self._notes(plan, seen)]
        plan = replace(plan, notes=tuple(notes), notes_on_default=tuple(maker.notes_on_default()))
        return replace(plan, reference=maker.source if self._is_run else "none")

    def _noise(self) -> tuple[set[str], tuple[str, ...]]:
        """The judged outputs that depend on random operators and, if there are any, all such operators' names."""
        if self._settings.skip_inference:
            return set(), ()
        outputs_of = self._original.noise()
        noisy: set[str] = set()
        for outputs in outputs_of.values():
            noisy.update(name for name in outputs if not is_ignored(self._settings, name))
        if not noisy:
            return noisy, ()
        return noisy, tuple(outputs_of)

    def _make_references(self, maker: ReferenceMaker, origins: Sequence[Origin], notes: list[str]) -> _Seen:
        seen = _Seen(self._interface, self._settings.accuracy_mask)
        pace = Pace(len(origins))
        for index, given in enumerate(self._given_references(origins, notes)):
            origin, inputs = origins[index], store.read_inputs(self._folder, index)
            if origin.supplied is not None:
                references = maker.from_numpy(inputs, origin.supplied)
            else:
                running = f"running the reference on sample {index}{pace.remark(index)}"
                self._begin(running if self._is_run else "checking the references")
                references = maker.make(index, origin.label, origin.generated, inputs, given)
            seen.add(inputs, references)
            if self._is_run:
                store.write_references(self._folder, index, references)
            rerun = maker.take_second_opinion()
            if rerun is not None:
                seen.reruns[index] = rerun
        return seen

    def _with_layout(self, plan: SamplePlan, seen: _Seen) -> SamplePlan:
        """Refuses a loss that applies to no output."""
        heads = self._original.heads({name: array.shape for name, array in seen.examples[0].inputs.items()})
        if None in self._labels:
            output = self._first_with_answers(seen.examples, heads)
            self._labels[output] = self._labels.pop(None)
        labelled = tuple(map(str, self._labels))
        layout = replace(classify(seen.examples, heads, self._settings, labelled), mask=seen.masks.mask())
        gate = make_gate(self._settings, None, reduced_precision=False)
        problem = gate.unrecorded(flawless(layout))
        # Boxes are known by their values.
        is_too_early = not seen.is_complete and "detection" in gate.describe()
        if problem and not is_too_early:
            raise TunerError(problem)
        return replace(plan, layout=layout, labelled=labelled, heads=None if seen.is_complete else heads)

    def _first_with_answers(self, examples: Sequence[Example], heads: Mapping[str, Head]) -> str:
        layout = classify(examples, heads, self._settings, ())
        for name in (*layout.logits, *layout.outputs):
            if "answers" in layout.outputs[name].reads and not is_ignored(self._settings, name):
                return name
        raise TunerError("--loadLabels needs an output of class scores or numbers. Name it, as in OUTPUT:FILE.")

    def _deal_labels(self, plan: SamplePlan, seen: _Seen) -> list[Tensors]:
        """Each of the user's samples gets its own labels, which are written beside it."""
        shapes = [own for own, sample in zip(seen.shapes, plan.samples, strict=True) if not sample.generated]
        labels: list[Tensors] = [{} for _ in shapes]
        for name in plan.labelled:
            known = [shape for shape in (own[name] for own in shapes) if shape is not None]
            if len(known) == len(shapes):
                dealt = deal(name, self._labels[name], known, plan.layout.outputs[name].scores)
                for own, array in zip(labels, dealt, strict=True):
                    own[name] = array
            elif self._is_run:
                raise TunerError(f"--loadLabels needs the shape of {name!r}, which is not known. Add --loadRefOutputs.")
        for index, own in enumerate(labels):
            if own:
                store.write_labels(self._folder, index, own)
        return labels

    def _check_attainable(self, comparer: Comparer, reruns: Mapping[int, Tensors], has_noisy_files: bool) -> None:
        """Refuses a rule that the unchanged model misses."""
        if not reruns:
            return
        samples = []
        for index, outputs in reruns.items():
            inputs, references = store.read_inputs(self._folder, index), store.read_references(self._folder, index)
            samples.append(comparer.compare(index, inputs, outputs, references.tensors, {}))
        settings = comparer.settings
        if settings.load_labels and settings.accuracy_algorithm in (None, "top1", "drop"):
            settings = replace(settings, load_labels=(), accuracy_algorithm="top1")
        why = make_gate(settings, None, reduced_precision=True).why(combine(samples, comparer.layout))
        if why is None:
            return
        if has_noisy_files:
            raise TunerError(
                f"The model has random operators, so no route can repeat the given references: {why}. "
                "Give the inputs alone, and routes are checked under fixed noise."
            )
        raise TunerError(
            f"Two runs of the unchanged model differ, so no route can pass: {why}. "
            "Raise --accuracyThreshold, ignore that output, or export the model without what makes it vary."
        )

    def _check_rule(self, comparer: Comparer, plan: SamplePlan, labels: Sequence[Tensors], seen: _Seen) -> None:
        """Refuses a broken function, and a rule that a wrong engine would pass."""
        settings = comparer.settings
        slips = Slips(comparer, make_gate(settings, None, reduced_precision=False))
        if not (self._function or slips.needs_references):
            return
        count = len(plan.samples) if self._is_run else len(seen.examples)
        for index in range(count):
            example = self._example(index, seen)
            slips.add(example.inputs, example.references, labels[index] if index < len(labels) else {})
            if self._function and index not in seen.reruns:
                self._begin("trying the accuracy function")
                epsilon = settings.accuracy_threshold if settings.accuracy_over in (None, WORST) else None
                try_function(self._function, example.references, epsilon)
        if self._is_run:
            slips.check()

    def _example(self, index: int, seen: _Seen) -> Example:
        if not self._is_run:
            return seen.examples[index]
        return Example(store.read_inputs(self._folder, index), store.read_references(self._folder, index).tensors)

    def _batches(self, plan: SamplePlan, maker: ReferenceMaker, seen: _Seen) -> Batches:
        """Only ONNX Runtime's engines quantise at run time."""
        if not traits_of(self._settings.backend).gives_references or plan.is_random or not seen.is_complete:
            return Batches()
        if self._settings.workload:
            return Batches()
        given = [index for index, sample in enumerate(plan.samples) if not sample.generated]
        is_limited = any(profile.max for profile in self._settings.all_profiles)
        self._begin("running the reference on a batch")
        return plan_batches(self._interface, self._folder, given, plan.profiles if is_limited else (), maker.run)

    def _notes(self, plan: SamplePlan, seen: _Seen) -> list[str]:
        layout = plan.layout
        notes = []
        if layout.mask is not None and self._settings.accuracy_mask is None:
            notes.append(f"The positions that {layout.mask.input!r} marks as padding are left out of the loss.")
        if plan.is_random:
            notes.append(_RANDOM_NOTE)
        defaults = default_losses_note(self._settings, layout.kinds)
        if defaults is not None and (self._is_run or seen.is_complete):
            notes.append(defaults)
        return notes

    def _given_references(self, origins: Sequence[Origin], notes: list[str]) -> Iterator[Mapping[str, Found]]:
        """What --loadRefOutputs, or a data set, gives for each sample."""
        entries = self._settings.load_ref_outputs
        # Only a model with no inputs can have references for a generated sample.
        count = sum(not origin.generated for origin in origins) or len(origins)
        loader = Loader("--loadRefOutputs", "output", self._interface.outputs, notes)
        files, used = loader.samples(entries), 0
        for origin in origins[:count]:
            loaded = next(files, None)
            if loaded is not None:
                used += 1
                if not loaded.tensors:
                    raise TunerError(f"--loadRefOutputs {loaded.source} holds no outputs. Check the path.")
            elif used > len(entries):
                # A folder that is one file short would pair every later sample with its neighbour's outputs.
                raise TunerError(f"There are {count} samples but {used} references. Give one for each, in order.")
            elif origin.data_set:
                loaded = loader.data_set(origin.data_set)
            yield loaded.tensors if loaded else {}
        extra = next(files, None)
        if extra is not None:
            raise TunerError(f"There are more references than the {count} samples, from {extra.source} on. Drop them.")
        for _ in origins[count:]:
            yield {}
