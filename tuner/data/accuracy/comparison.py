"""Comparing an engine's outputs with the references, sample by sample, and combining the losses."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context

import numpy as np

from tuner.core.shapes import format_shape
from tuner.core.tensors import Tensors
from tuner.data.accuracy import task_losses
from tuner.data.accuracy.function import AccuracyFunction
from tuner.data.accuracy.kinds import OutputKinds
from tuner.data.accuracy.losses import DEFAULT_TOLERANCE, measure
from tuner.data.accuracy.masks import kept_positions
from tuner.data.accuracy.result import Accuracy, Answers, Losses, Spread
from tuner.data.accuracy.rules import is_compared_directly, is_ignored
from tuner.data.accuracy.table import LOSSES, SLICE_LOSS
from tuner.data.accuracy.task_losses import Pair
from tuner.data.elements import Array, family
from tuner.data.options import DataOptions

_NOT_FINITE = "has a NaN or an infinity that the reference lacks"
_MAX_NAMED_SAMPLES = 5
_MAX_EXACT_CACHES = 8
_THREE_DIGITS = Context(prec=3, rounding=ROUND_CEILING)


@dataclass
class Compared:
    """What one sample showed."""

    index: int
    losses: Losses = field(default_factory=dict)
    answers: dict[str, Answers] = field(default_factory=dict)
    custom: float | None = None
    fault: str | None = None


@dataclass(frozen=True)
class Comparer:
    """Measures every loss that applies to each output."""

    settings: DataOptions
    kinds: OutputKinds
    function: AccuracyFunction | None
    indices: Mapping[str, bool]
    """As in `SamplePlan`."""
    maskable: Collection[str]

    def compare(
        self, index: int, inputs: Tensors, outputs: Tensors, references: Tensors, labels: Mapping[str, Array]
    ) -> Compared:
        settings, found = self.settings, Compared(index)
        mask = inputs.get(settings.accuracy_mask or "")
        for name, reference in references.items():
            actual, measured = outputs.get(name), None
            if actual is not None and actual.shape == reference.shape:
                keep = kept_positions(mask, reference.shape) if mask is not None and name in self.maskable else None
                pair = Pair(actual, reference, "scores" in self.kinds.reads[name], keep, labels.get(name))
                measured = self._measure(name, pair, found)
            found.losses[name] = measured or dict.fromkeys(self.kinds.algorithms(name), math.nan)
            if actual is not None and self.indices.get(name) is False and actual.ndim == reference.ndim:
                changed, count = task_losses.unmatched_entries(actual, reference)
                found.losses[name]["top1"], found.answers[name] = changed / max(1, count), Answers(count, changed)
                if settings.accuracy_threshold is None or settings.accuracy_algorithm == "top1":
                    continue
            if measured is None and found.fault is None and not is_ignored(settings, name):
                problem = _problem(actual, reference, is_compared_directly(settings, name))
                found.fault = problem and f"output {name!r} {problem} on sample {index}"
        # The function runs last because it may change the arrays, and never on outputs that have already failed.
        if self.function is not None:
            found.custom = math.nan if found.fault else self.function(outputs, references)
        return found

    def _measure(self, name: str, pair: Pair, found: Compared) -> dict[str, float] | None:
        atol, rtol = (DEFAULT_TOLERANCE if each is None else each for each in (self.settings.atol, self.settings.rtol))
        losses = measure(*pair.elements(), atol, rtol)
        if losses is None:
            return None
        differs = losses["lInf"] != 0
        with np.errstate(all="ignore"):
            for algorithm in self.kinds.algorithms(name):
                if function := LOSSES[algorithm].function:
                    losses[algorithm] = getattr(task_losses, function)(pair) if differs else 0.0
            if name in self.kinds.caches:
                losses[SLICE_LOSS] = task_losses.worst_slice(pair) if differs else 0.0
            if "answers" in self.kinds.reads[name]:
                found.answers[name] = Answers(len(pair.answers[1]), pair.changed, 0, (), *pair.marks)
        return losses

    def combine(self, samples: Sequence[Compared], *, with_caches: bool = True) -> Accuracy:
        """A large model's caches would fill the row, so their losses are rounded up, or on request left out."""
        many = self.kinds.caches if len(self.kinds.caches) > _MAX_EXACT_CACHES else ()
        answers = {name: _all_answers(name, samples) for name in samples[0].losses if name in samples[0].answers}
        losses: Losses = {}
        spreads: dict[str, dict[str, Spread]] = {}
        for name, first in samples[0].losses.items():
            if name in many and not with_caches:
                continue
            for algorithm in first:
                values = [sample.losses[name].get(algorithm, math.nan) for sample in samples]
                worst, mean, p95 = _figures(values)
                if algorithm == "drop" and name in answers and not math.isnan(worst):
                    mean = _drop_over_labels(name, samples)
                if name in many:
                    worst, mean, p95 = (float(_THREE_DIGITS.create_decimal(repr(each))) for each in (worst, mean, p95))
                losses.setdefault(name, {})[algorithm] = worst
                if not (math.isnan(worst) or worst == mean == p95 or algorithm == SLICE_LOSS):
                    spreads.setdefault(name, {})[algorithm] = mean, p95
        customs = [sample.custom for sample in samples if sample.custom is not None]
        custom = _figures(customs) if customs else None
        return Accuracy(
            losses,
            custom=custom[0] if custom else None,
            fault=next((sample.fault for sample in samples if sample.fault), None),
            samples=len(samples),
            spreads=spreads,
            custom_spread=custom[1:] if custom else None,
            answers=answers,
            indices=tuple(name for name in self.indices if name in losses),
        )


def _figures(values: Sequence[float]) -> tuple[float, float, float]:
    """The worst, the mean, and the 95th percentile by nearest rank."""
    if any(map(math.isnan, values)):
        return math.nan, math.nan, math.nan
    ranked = sorted(values)
    # Twelve digits, so that a mean which should equal ε is not put above it by rounding.
    mean = min(ranked[-1], float(f"{sum(value / len(ranked) for value in ranked):.12g}"))
    return ranked[-1], ranked[0] if ranked[0] == ranked[-1] else mean, ranked[math.ceil(0.95 * len(ranked)) - 1]


def _all_answers(name: str, samples: Sequence[Compared]) -> Answers:
    each = {sample.index: sample.answers[name] for sample in samples if name in sample.answers}
    changed = [index for index, answers in each.items() if answers.changed]
    totals = {
        part: sum(getattr(answers, part) for answers in each.values())
        for part in ("count", "changed", "labelled", "right", "right_in_reference")
    }
    return Answers(**totals, changed_samples=len(changed), first_samples=tuple(changed[:_MAX_NAMED_SAMPLES]))


def _drop_over_labels(name: str, samples: Sequence[Compared]) -> float:
    """Every label counts once, however they are batched. A sample that has none counts as one."""
    answers = _all_answers(name, samples)
    unlabelled = [sample.losses[name]["drop"] for sample in samples if not sample.answers[name].labelled]
    lost = answers.right_in_reference - answers.right + sum(unlabelled)
    return lost / max(1, answers.labelled + sum(map(bool, unlabelled)))


def _problem(actual: Array | None, reference: Array, is_direct: bool) -> str | None:
    """Why an output that could not be measured fails, if it does."""
    if actual is None:
        return "is missing"
    if is_direct and actual.shape != reference.shape:
        return f"is {format_shape(actual.shape)} where the reference is {format_shape(reference.shape)}"
    # Under the user's function, elements need not line up, so the reference may have its own anywhere.
    return _NOT_FINITE if is_direct or _special_values(actual) - _special_values(reference) else None


def _special_values(array: Array) -> set[str]:
    if family(array.dtype) not in ("float", "complex"):
        return set()
    return set(map(str, np.unique(array[~np.isfinite(array)].astype(np.complex128))))
