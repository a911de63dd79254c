"""Comparing an engine's outputs on one sample with the references."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tuner.core.shapes import format_shape
from tuner.core.tensors import Tensors
from tuner.data.accuracy import task_losses
from tuner.data.accuracy.caches import cache_losses
from tuner.data.accuracy.detections import match_boxes
from tuner.data.accuracy.doubt import doubt_of
from tuner.data.accuracy.function import AccuracyFunction
from tuner.data.accuracy.layout import Layout
from tuner.data.accuracy.losses import DEFAULT_TOLERANCE, measure
from tuner.data.accuracy.masks import kept_positions
from tuner.data.accuracy.relative import worst_piece
from tuner.data.accuracy.result import Answers
from tuner.data.accuracy.rules import is_compared_directly, is_ignored
from tuner.data.accuracy.sample_losses import SampleLosses
from tuner.data.accuracy.selections import match_rows
from tuner.data.accuracy.table import CACHE, LOSSES
from tuner.data.accuracy.task_losses import Pair, classes_last
from tuner.data.elements import Array, family
from tuner.data.options import DataOptions


@dataclass(frozen=True)
class Comparer:
    """Measures every loss that applies to each output."""

    settings: DataOptions
    layout: Layout
    function: AccuracyFunction | None = None

    def compare(
        self, index: int, inputs: Tensors, outputs: Tensors, references: Tensors, labels: Mapping[str, Array]
    ) -> SampleLosses:
        found = SampleLosses(index)
        with np.errstate(all="ignore"):
            ours, theirs = self._with_rows_matched(outputs, references)
            boxes = self._matched_boxes(outputs, references)
            for name, reference in theirs.items():
                pair = self.pair(name, inputs, ours.get(name), reference, labels.get(name), boxes)
                self._record(found, name, pair, inputs, ours.get(name), reference)
        if self.function is not None:
            # The function runs last because it may change the arrays, and never on outputs that have already failed.
            found.custom = math.nan if found.fault else self.function(outputs, references)
        return found

    def pair(
        self,
        name: str,
        inputs: Tensors,
        actual: Array | None,
        reference: Array,
        labels: Array | None = None,
        boxes: Answers | None = None,
    ) -> Pair | None:
        """None where the output is missing, or of another shape."""
        layout, mask = self.layout.outputs[name], self.layout.mask
        if actual is None or actual.shape != reference.shape:
            return None
        form = layout.scores.form if layout.scores else None
        actual, reference = classes_last(actual, layout.scores), classes_last(reference, layout.scores)
        keep = None
        if mask is not None and name in mask.outputs:
            keep = kept_positions(inputs[mask.input], mask, reference.shape)
        matched = boxes if "detections" in layout.reads else None
        return Pair(actual, reference, form, keep, labels, matched)

    def loss_of_zeros(self, name: str, algorithm: str, inputs: Tensors, reference: Array) -> float:
        """What an engine would score on this output if it gave nothing else."""
        pair = self.pair(name, inputs, np.zeros_like(reference), reference)
        assert pair is not None
        with np.errstate(all="ignore"):
            losses = self._measure(name, pair, inputs) or {}
        return losses.get(algorithm, math.inf)

    def _with_rows_matched(self, outputs: Tensors, references: Tensors) -> tuple[Tensors, Tensors]:
        if self.layout.selection is None:
            return outputs, references
        ours, theirs = match_rows(outputs, references, self.layout.selection)
        return outputs | ours, references | theirs

    def _matched_boxes(self, outputs: Tensors, references: Tensors) -> Answers | None:
        detector = self.layout.detector
        if detector is None:
            return None
        try:
            return match_boxes(outputs, references, detector)
        except (KeyError, IndexError, ValueError):
            # An output is missing or misshapen, which is reported as its fault.
            return Answers(1, 1)

    def _record(
        self, found: SampleLosses, name: str, pair: Pair | None, inputs: Tensors, actual: Array | None, reference: Array
    ) -> None:
        layout = self.layout.outputs[name]
        losses = None if pair is None else self._measure(name, pair, inputs)
        found.losses[name] = losses or dict.fromkeys(layout.algorithms, math.nan)
        if pair is not None and losses is not None and {"answers", "detections"} & set(layout.reads):
            found.answers[name] = pair.answers
        if pair is not None and losses is not None and "kl" in losses:
            found.doubts[name] = doubt_of(pair)
        if layout.is_unordered and actual is not None and actual.ndim == reference.ndim:
            answers = found.answers[name] = task_losses.match_in_any_order(actual, reference)
            found.losses[name]["top1"] = answers.changed / max(1, answers.count)
            if self.settings.accuracy_threshold is None or self.settings.accuracy_algorithm == "top1":
                return
        if losses is None and found.fault is None and not is_ignored(self.settings, name):
            problem = _problem(actual, reference, is_compared_directly(self.settings, name))
            if problem is not None:
                found.fault = f"output {name!r} {problem} on sample {found.index}"

    def _measure(self, name: str, pair: Pair, inputs: Tensors) -> dict[str, float] | None:
        layout = self.layout.outputs[name]
        atol = DEFAULT_TOLERANCE if self.settings.atol is None else self.settings.atol
        rtol = DEFAULT_TOLERANCE if self.settings.rtol is None else self.settings.rtol
        if layout.kind == CACHE:
            input_shapes = {array.shape for array in inputs.values()}
            return cache_losses(*pair.elements(), input_shapes, atol, rtol)
        losses = measure(*pair.elements(), atol, rtol)
        if losses is None:
            return None
        differs = losses["lInf"] != 0
        if differs and family(pair.reference.dtype) == "float":
            for algorithm, loss in worst_piece(pair.actual, pair.reference, pair.keep, layout).items():
                losses[algorithm] = max(losses[algorithm], loss)
        for algorithm in layout.algorithms:
            function = LOSSES[algorithm].function
            if function is None:
                continue
            losses[algorithm] = 0.0
            if differs or pair.matched is not None:
                losses[algorithm] = getattr(task_losses, function)(pair)
        return losses


def _problem(actual: Array | None, reference: Array, is_direct: bool) -> str | None:
    """Why an output that could not be measured fails, if it does."""
    if actual is None:
        return "is missing"
    if is_direct and actual.shape != reference.shape:
        return f"is {format_shape(actual.shape)} where the reference is {format_shape(reference.shape)}"
    # Under the user's function, elements need not line up, so the reference may have its own anywhere.
    if is_direct or _special_values(actual) - _special_values(reference):
        return "has a NaN or an infinity that the reference lacks"
    return None


def _special_values(array: Array) -> set[str]:
    if family(array.dtype) not in ("float", "complex"):
        return set()
    return set(map(str, np.unique(array[~np.isfinite(array)].astype(np.complex128))))
