"""What is expected of each stored sample, in references and labels, and whether any route could meet it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tuner.core.errors import TunerError
from tuner.core.tensors import Interface, Shape, Tensors
from tuner.data.accuracy.comparison import Compared, Comparer
from tuner.data.accuracy.function import load_function, try_function
from tuner.data.accuracy.gate import make_gate
from tuner.data.accuracy.kinds import OutputKinds, classify
from tuner.data.accuracy.masks import Padding
from tuner.data.accuracy.result import Accuracy
from tuner.data.accuracy.rules import is_ignored
from tuner.data.accuracy.table import WORST
from tuner.data.elements import dtype_named
from tuner.data.options import DataOptions
from tuner.data.samples import store
from tuner.data.samples.dimensions import output_shapes
from tuner.data.samples.labels import deal, load_labels
from tuner.data.samples.loader import Found, Loader
from tuner.data.samples.plan import SamplePlan
from tuner.data.samples.references import ReferenceMaker
from tuner.graph.noise import fix_noise, random_nodes

_OPEN_SIZE = 256
_RANDOM_NOTE = (
    "The model has random operators. Each route is checked on a twin with fixed noise, the same as the reference's. "
    "The engine that is timed and delivered is still random."
)


@dataclass(frozen=True)
class Origin:
    """Where a sample came from."""

    label: str
    data_set: Path | None = None
    """An ONNX data set folder, which may hold outputs too."""
    supplied: "Tensors | None" = None
    """A workload's own references."""
    generated: bool = False


class Expectations:
    """Made before any sample is read, so that a misspelt function, mask or label file is refused at once."""

    def __init__(
        self, settings: DataOptions, model: Path, interface: Interface, folder: Path, begin: Callable[[str], None]
    ) -> None:
        self._settings, self._model, self._interface, self._folder = settings, model, interface, folder
        self._begin = begin
        self._is_run = not (settings.skip_inference or settings.dry_run)
        self._function = load_function(settings.accuracy_function) if settings.accuracy_function else None
        self._labels = load_labels(settings.load_labels, [spec.name for spec in interface.outputs])
        self._maskable = Padding(interface, settings.accuracy_mask).maskable

    def add(self, plan: SamplePlan, origins: Sequence[Origin], scratch: Path) -> SamplePlan:
        """The plan with its references, which are written beside the inputs."""
        settings, notes = self._settings, list[str]()
        noise = {} if settings.skip_inference else random_nodes(self._model)
        noisy = {name for outputs in noise.values() for name in outputs if not is_ignored(settings, name)}
        plan = replace(plan, random_nodes=tuple(noise) if noisy else (), maskable=self._maskable)
        model = fix_noise(self._model, scratch) if noisy and self._is_run else self._model
        maker = ReferenceMaker(settings, model if self._is_run else None, self._interface, noisy)
        padding = Padding(self._interface, settings.accuracy_mask)
        shapes: list[dict[str, Shape | None]] = []
        reruns: list[Compared] = []
        for index, given in enumerate(self._given_references(origins, notes)):
            origin, inputs = origins[index], store.read_inputs(self._folder, index)
            if origin.supplied is not None:
                references = maker.from_numpy(inputs, origin.supplied)
            else:
                self._begin(f"running the reference on sample {index}" if self._is_run else "checking the references")
                references = maker.make(index, origin.label, origin.generated, inputs, given)
            known = {name: array for name, array in references.tensors.items() if name not in references.unshaped}
            declared = output_shapes(self._interface, {name: array.shape for name, array in inputs.items()})
            shapes.append(declared | {name: array.shape for name, array in known.items()})
            padding.add(inputs, shapes[-1])
            if index == 0:
                plan, kinds = self._classify(plan, inputs, known, shapes[0])
                comparer = Comparer(settings, kinds, self._function, plan.indices, plan.maskable)
            if self._is_run:
                store.write_references(self._folder, index, references)
            if (again := maker.take_second_opinion()) is not None and len(known) == len(declared):
                reruns.append(comparer.compare(index, inputs, again, known, {}))
            elif self._function and len(known) == len(declared):
                self._begin("trying the accuracy function")
                epsilon = settings.accuracy_threshold if settings.accuracy_over in (None, WORST) else None
                notes += try_function(self._function, known, epsilon)
        padding.check()
        if reruns:
            self._check_attainable(comparer.combine(reruns), maker.has_noisy_files)
        self._write_labels(plan, kinds, shapes[: sum(not origin.generated for origin in origins)])
        notes += [*maker.notes(), *padding.notes(), *self._axis_notes(kinds), *[_RANDOM_NOTE] * plan.is_random]
        return replace(plan, reference=maker.source if self._is_run else "none", notes=tuple(notes))

    def _classify(
        self, plan: SamplePlan, inputs: Tensors, known: Tensors, shapes: Mapping[str, Shape | None]
    ) -> tuple[SamplePlan, OutputKinds]:
        """Refuses a loss that does not apply. Without a run, an open size is taken to be one that allows any."""
        settings, outputs = self._settings, dict(known)
        for spec in self._interface.outputs:
            dims = (1, None) if spec.dims is None else spec.dims
            last_open = max((axis for axis, dim in enumerate(dims) if not isinstance(dim, int)), default=None)
            sizes = (_OPEN_SIZE if axis == last_open else dim for axis, dim in enumerate(dims))
            opened = tuple(size if isinstance(size, int) else 1 for size in sizes)
            blank = np.broadcast_to(np.zeros((), dtype_named(spec.dtype)), shapes[spec.name] or opened)
            outputs.setdefault(spec.name, blank)
        if None in self._labels:
            kinds = classify(inputs, outputs, settings, plan.indices, ())
            answers = [name for name in (*kinds.logits, *outputs) if "answers" in kinds.reads[name]]
            if not (answers := [name for name in answers if not is_ignored(settings, name)]):
                raise TunerError("--loadLabels needs an output of class scores or numbers. Name it, as in OUTPUT:FILE.")
            self._labels[answers[0]] = self._labels.pop(None)
        plan = replace(plan, labelled=tuple(map(str, self._labels)))
        kinds = classify(inputs, outputs, settings, plan.indices, plan.labelled)
        perfect = Accuracy({name: dict.fromkeys(kinds.algorithms(name), 0.0) for name in outputs}, 0.0, samples=1)
        if problem := make_gate(settings, None, reduced_precision=False).unrecorded(perfect):
            raise TunerError(problem)
        return plan, kinds

    def _axis_notes(self, kinds: OutputKinds) -> list[str]:
        axes = kinds.not_classes
        perfect = Accuracy({name: dict.fromkeys(kinds.algorithms(name), 0.0) for name in axes}, 0.0, samples=1)
        return [
            f"{each.algorithm} takes the last axis of {each.name!r} for classes, but it looks like {axes[each.name]}."
            for each in make_gate(self._settings, None, reduced_precision=False).judged(perfect)
            if each.algorithm in ("top1", "kl", "drop")
        ]

    def _check_attainable(self, unchanged: Accuracy, has_noisy_files: bool) -> None:
        """`unchanged` compares the model itself with the references."""
        settings = self._settings
        if settings.load_labels and settings.accuracy_algorithm in (None, "top1", "drop"):
            settings = replace(settings, load_labels=(), accuracy_algorithm="top1")
        if (why := make_gate(settings, None, reduced_precision=True).why(unchanged)) is None:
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

    def _write_labels(self, plan: SamplePlan, kinds: OutputKinds, shapes: list[dict[str, Shape | None]]) -> None:
        dealt = {}
        for name in plan.labelled:
            known = [shape for each in shapes if (shape := each[name]) is not None]
            if len(known) == len(shapes):
                dealt[name] = list(deal(name, self._labels[name], known, "scores" in kinds.reads[name]))
            elif self._is_run:
                raise TunerError(f"--loadLabels needs the shape of {name!r}, which is not known. Add --loadRefOutputs.")
        for index in range(len(shapes) if dealt else 0):
            store.write_labels(self._folder, index, {name: labels[index] for name, labels in dealt.items()})

    def _given_references(self, origins: Sequence[Origin], notes: list[str]) -> Iterator[Mapping[str, Found]]:
        entries = self._settings.load_ref_outputs
        # Only a model with no inputs can have references for a generated sample.
        count = sum(not origin.generated for origin in origins) or len(origins)
        loader = Loader("--loadRefOutputs", "output", self._interface.outputs, notes)
        files, used = loader.samples(entries), 0
        for origin in origins[:count]:
            loaded = next(files, None)
            used += loaded is not None
            if loaded is not None and not loaded.tensors:
                raise TunerError(f"--loadRefOutputs {loaded.source} holds no outputs. Check the path.")
            # A folder that is one file short would pair every later sample with its neighbour's outputs.
            if loaded is None and used > len(entries):
                raise TunerError(f"There are {count} samples but {used} references. Give one for each, in order.")
            if loaded is None and origin.data_set:
                loaded = loader.data_set(origin.data_set)
            yield loaded.tensors if loaded else {}
        if (extra := next(files, None)) is not None:
            raise TunerError(f"There are more references than the {count} samples, from {extra.source} on. Drop them.")
        yield from [{}] * (len(origins) - count)
