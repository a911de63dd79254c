"""What one sample showed of an engine, and how several samples combine into its accuracy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, Context
from typing import NamedTuple

from tuner.data.accuracy.layout import Layout
from tuner.data.accuracy.leads import Lead
from tuner.data.accuracy.result import Accuracy, Answers, Losses, Spread
from tuner.data.accuracy.table import LOSSES, SLICE_LOSS

_MAX_NAMED_SAMPLES = 5
_MAX_EXACT_CACHES = 8
"""The losses of more caches than this would fill a trial's row, so they are rounded up to three digits."""
_THREE_DIGITS = Context(prec=3, rounding=ROUND_CEILING)


class Doubt(NamedTuple):
    """Of one output on one sample."""

    divergence: float
    """The kl that its errors would give if its likeliest classes were tied: half their variance."""
    is_doubtful: bool
    """Whether the reference is in doubt of any answer."""
    leads: tuple[Lead, ...] = ()
    """Of some of its answers, where each is one class among several."""


@dataclass
class SampleLosses:
    """An engine's losses on one sample."""

    index: int
    losses: Losses = field(default_factory=dict)
    answers: dict[str, Answers] = field(default_factory=dict)
    """For each output that has answers, how many this sample holds and how many changed."""
    custom: float | None = None
    """The value of the user's accuracy function."""
    fault: str | None = None
    batched: "SampleLosses | None" = None
    """The same, where the sample was also run in a batch with others."""
    doubts: dict[str, Doubt] = field(default_factory=dict)
    """For each output that has a kl loss. Only its bound and the search read them."""


class _Figures(NamedTuple):
    """One loss over several samples."""

    worst: float
    mean: float
    p95: float


def combine(samples: Sequence[SampleLosses], layout: Layout, *, with_caches: bool = True) -> Accuracy:
    """Without `with_caches`, the caches of a model that has many are left out."""
    accuracy = _combine(samples, layout, with_caches)
    if all(sample.batched is None for sample in samples):
        return accuracy
    in_batches = [sample.batched or sample for sample in samples]
    batched = _combine(in_batches, layout, with_caches=False)
    return replace(accuracy, batched=batched, fault=accuracy.fault or batched.fault)


def _combine(samples: Sequence[SampleLosses], layout: Layout, with_caches: bool) -> Accuracy:
    many_caches = layout.caches if len(layout.caches) > _MAX_EXACT_CACHES else ()
    answers = {name: _all_answers(name, samples) for name in samples[0].answers}
    losses: Losses = {}
    spreads: dict[str, dict[str, Spread]] = {}
    for name, algorithms in samples[0].losses.items():
        if name in many_caches and not with_caches:
            continue
        losses[name] = {}
        for algorithm in algorithms:
            figures = _figures_of(name, algorithm, samples, answers.get(name))
            if name in many_caches:
                figures = _Figures(*map(_rounded_up, figures))
            losses[name][algorithm] = figures.worst
            is_worst_enough = math.isnan(figures.worst) or len(set(figures)) == 1 or algorithm == SLICE_LOSS
            if not is_worst_enough:
                spreads.setdefault(name, {})[algorithm] = figures.mean, figures.p95
    faults = (sample.fault for sample in samples if sample.fault)
    accuracy = Accuracy(
        losses,
        fault=next(faults, None),
        samples=len(samples),
        spreads=spreads,
        answers=answers,
        indices=layout.indices,
        kinds=layout.kinds,
    )
    customs = [sample.custom for sample in samples if sample.custom is not None]
    if not customs:
        return accuracy
    custom = _figures(customs)
    return replace(accuracy, custom=custom.worst, custom_spread=(custom.mean, custom.p95))


def _figures_of(name: str, algorithm: str, samples: Sequence[SampleLosses], answers: Answers | None) -> _Figures:
    figures = _figures([sample.losses[name].get(algorithm, math.nan) for sample in samples])
    if answers is None or math.isnan(figures.worst):
        return figures
    if algorithm == "drop":
        return figures._replace(mean=_drop_over_labels(name, samples, answers))
    if algorithm in LOSSES and LOSSES[algorithm].is_rate:
        # A few long samples must not hide behind many short ones, nor the other way round.
        share_of_all = answers.changed / max(1, answers.count)
        return figures._replace(mean=max(figures.mean, share_of_all))
    return figures


def _figures(values: Sequence[float]) -> _Figures:
    """The 95th percentile is by nearest rank."""
    if any(map(math.isnan, values)):
        return _Figures(math.nan, math.nan, math.nan)
    ranked = sorted(values)
    worst = ranked[-1]
    if ranked[0] == worst:
        return _Figures(worst, worst, worst)
    mean = sum(value / len(ranked) for value in ranked)
    # Twelve digits, so that a mean which should equal ε is not put above it by rounding.
    mean = min(worst, float(f"{mean:.12g}"))
    return _Figures(worst, mean, ranked[math.ceil(0.95 * len(ranked)) - 1])


def _rounded_up(loss: float) -> float:
    return float(_THREE_DIGITS.create_decimal(repr(loss)))


def _all_answers(name: str, samples: Sequence[SampleLosses]) -> Answers:
    count = changed = labelled = right = right_in_reference = 0
    changed_samples = []
    for sample in samples:
        answers = sample.answers.get(name, Answers(0))
        count += answers.count
        changed += answers.changed
        labelled += answers.labelled
        right += answers.right
        right_in_reference += answers.right_in_reference
        if answers.changed:
            changed_samples.append(sample.index)
    first_samples = tuple(changed_samples[:_MAX_NAMED_SAMPLES])
    shift = _mean_shift(leads_of(name, samples))
    return Answers(count, changed, len(changed_samples), first_samples, labelled, right, right_in_reference, shift)


def leads_of(name: str, samples: Sequence[SampleLosses]) -> list[Lead]:
    return [lead for sample in samples if name in sample.doubts for lead in sample.doubts[name].leads]


def _mean_shift(leads: Sequence[Lead]) -> float | None:
    if not leads:
        return None
    return _rounded_up(sum(lead.shift for lead in leads) / len(leads))


def _drop_over_labels(name: str, samples: Sequence[SampleLosses], answers: Answers) -> float:
    """Every label counts once, however they are batched. A sample that has none counts as one if it changed."""
    lost: float = answers.right_in_reference - answers.right
    count = answers.labelled
    for sample in samples:
        drop = sample.losses[name]["drop"]
        if drop and not sample.answers[name].labelled:
            lost += drop
            count += 1
    return lost / max(1, count)
