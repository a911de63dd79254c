"""From an engine's losses on each sample to its `Bound`. That needs no ε, so any rule can be applied to it later."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, Context
from typing import NamedTuple

from tuner.data.accuracy import limits
from tuner.data.accuracy.layout import Layout
from tuner.data.accuracy.leads import Lead, expected_rate
from tuner.data.accuracy.limits import Count
from tuner.data.accuracy.result import Accuracy, Answers, Bound
from tuner.data.accuracy.sample_losses import Doubt, SampleLosses, combine, leads_of
from tuner.data.accuracy.table import LOSSES

MAX_ANSWERS_IN_A_SAMPLE = 32
"""A judgement. However many pixels or tokens a sample has, a few samples cannot rule out one that fares far worse."""
LEAST_DOUBTFUL = 2
"""Held-out samples. With fewer, a sentiment model's bound was too low in up to 15% of draws: where it is sure, the
errors of its scores are smaller too."""
_FOUR_DIGITS = Context(prec=4, rounding=ROUND_CEILING)


@dataclass(frozen=True)
class HeldOut:
    """How the held-out samples bound a route's loss."""

    confidence: float
    count: int
    """As --heldOutSamples would take it."""
    run_length: int = 1
    """So many neighbours may be alike."""
    shapes: str = ""
    answers_in_a_sample: dict[str, float] = field(default_factory=dict)
    """For some outputs, the most independent answers that one sample counts for."""
    is_function_smooth: bool = False
    """Whether the user's accuracy function sees every slight error."""


class _Figures(NamedTuple):
    """A limit, or its forecast, for each way to combine samples."""

    worst: float
    mean: float
    p95: float


class _Series(NamedTuple):
    """One loss of one output on each of some samples."""

    losses: list[float]
    is_smooth: bool
    output: str = ""
    algorithm: str = ""
    answers: Sequence[Answers] = ()
    """Only for a rate."""
    doubts: Sequence[Doubt] = ()
    """Only for kl."""
    leads: Sequence[Lead] = ()
    """Only for top1."""

    @property
    def in_doubt(self) -> list[float]:
        return [doubt.divergence for doubt in self.doubts]


def bound_of(
    searched: Sequence[SampleLosses], tested: Sequence[SampleLosses], held_out: HeldOut, layout: Layout
) -> Bound:
    """`tested` are the held-out samples, in the user's order. Neither list is empty."""
    bounder = _Bounder(held_out, layout, tested)
    return Bound(
        confidence=held_out.confidence,
        shapes=held_out.shapes,
        limits=bounder.accuracy(tested, bounder.limits),
        forecast=bounder.accuracy(searched, bounder.forecast),
    )


def is_smooth(algorithm: str, kind: str) -> bool:
    """Whether any error in such an output shows in the loss. One that counts is 0 until something tips over."""
    return not LOSSES[algorithm].is_rate and algorithm != "l0" and kind != "answers"


def needs_doubtful_samples(algorithm: str, kind: str) -> bool:
    """A language model's scores are about as wrong where it is sure as where it is not, so any steps will do."""
    return algorithm == "kl" and kind != "tokens"


def distinct_answers(count: float, algorithm: str) -> float:
    """A detector's boxes are counted on both sides, so each comes twice."""
    if algorithm == "detection":
        return count / 2
    return count


class _Bounder:
    """Applies `limits` to every loss that was recorded."""

    def __init__(self, held_out: HeldOut, layout: Layout, tested: Sequence[SampleLosses]) -> None:
        self._held_out, self._layout, self._tested = held_out, layout, tested
        self._confidence = held_out.confidence

    def limits(self, series: _Series) -> _Figures:
        tail = limits.tolerance_limit(series.losses, self._confidence, is_smooth=series.is_smooth)
        mean = self._rate_limit(series) if series.answers else self._mean_limit(series)
        return _Figures(max(tail, *series.losses), mean, tail)

    def forecast(self, series: _Series) -> _Figures:
        count, ranked = len(self._tested), sorted(series.losses)
        worst, p95 = ranked[-1], ranked[math.ceil((1 - limits.BEYOND) * len(ranked)) - 1]
        tail = limits.tolerance_forecast(ranked, count, self._confidence) if series.is_smooth else None
        if tail is not None:
            worst, p95 = max(worst, tail), tail
        if not series.answers:
            return _Figures(worst, limits.mean_forecast(ranked, count, self._confidence, series.in_doubt), p95)
        rate = statistics.fmean(ranked)
        expected = expected_rate(series.leads, rate, sum(self._counts(series, series.answers)))
        if expected is not None:
            rate = expected
        if rate > 0:  # a route that has changed nothing must look as safe to the search as the default does
            answers = sum(self._counts(series, self._answers(series.output, self._tested)))
            rate = limits.binomial_limit(rate, answers, self._confidence)
        return _Figures(worst, rate, p95)

    def accuracy(self, samples: Sequence[SampleLosses], figures_of: Callable[[_Series], _Figures]) -> Accuracy:
        """Of the samples as they were given. The few that are also run in batches must pass there as they are."""
        layout = self._layout
        # Only the model reads a cache, so its errors matter where they show in the other outputs.
        names = [name for name in samples[0].losses if name in layout.kinds]
        losses: dict[str, dict[str, float]] = {name: {} for name in names}
        spreads: dict[str, dict[str, tuple[float, float]]] = {name: {} for name in names}
        for name in names:
            for algorithm in samples[0].losses[name]:
                figures = _rounded(figures_of, self._series(name, algorithm, samples))
                losses[name][algorithm] = figures.worst
                spreads[name][algorithm] = figures.mean, figures.p95
        seen = combine(samples, layout, with_caches=False)
        accuracy = replace(seen, losses=losses, spreads=spreads, batched=None)
        if seen.custom is None:
            return accuracy
        customs = [sample.custom for sample in samples if sample.custom is not None]
        custom = _rounded(figures_of, _Series(customs, self._held_out.is_function_smooth))
        return replace(accuracy, custom=custom.worst, custom_spread=(custom.mean, custom.p95))

    def _series(self, name: str, algorithm: str, samples: Sequence[SampleLosses]) -> _Series:
        losses = [sample.losses[name].get(algorithm, math.nan) for sample in samples]
        series = _Series(losses, is_smooth(algorithm, self._layout.kinds[name]), name, algorithm)
        if algorithm == "top1":
            series = series._replace(leads=leads_of(name, samples))
        if LOSSES[algorithm].is_rate:
            return series._replace(answers=self._answers(name, samples))
        if algorithm == "kl" and all(name in sample.doubts for sample in samples):
            return series._replace(doubts=[sample.doubts[name] for sample in samples])
        return series

    def _mean_limit(self, series: _Series) -> float:
        """Neighbours in the user's order may be alike, so the limit must also hold for the means of their runs."""
        count = len(series.losses)
        if not self._shows_its_law(series) and count < limits.samples_with_no_assumption(self._confidence):
            return math.inf
        of_samples = limits.mean_limit(series.losses, self._confidence, series.in_doubt)
        of_runs = limits.mean_limit(self._means(series.losses), self._confidence, self._means(series.in_doubt))
        return max(of_samples, of_runs)

    def _means(self, values: Sequence[float]) -> list[float]:
        return [statistics.fmean(values[run]) for run in self._runs(len(values))]

    def _shows_its_law(self, series: _Series) -> bool:
        if series.doubts and needs_doubtful_samples(series.algorithm, self._layout.kinds[series.output]):
            return sum(doubt.is_doubtful for doubt in series.doubts) >= LEAST_DOUBTFUL
        return series.is_smooth

    def _rate_limit(self, series: _Series) -> float:
        counts = self._counts(series, series.answers)
        if series.algorithm == "drop":
            return self._drop_limit(series, counts)
        pooled = self._share_limit(series, counts, series.losses)
        used = [count for count in counts if count]
        if len(set(used)) <= 1:
            return pooled
        # As in the loss itself, a few long samples must not hide many short ones.
        even = [statistics.fmean(used) if count else 0.0 for count in counts]
        return max(pooled, self._share_limit(series, even, series.losses))

    def _drop_limit(self, series: _Series, counts: Sequence[float]) -> float:
        """The right answers that were lost less those that were gained, each with its margin (Newcombe, 1998)."""
        lost, gained = [], []
        for answers in series.answers:
            net = answers.right_in_reference - answers.right
            changed = min(answers.changed, answers.labelled)
            lost.append((changed + net) / 2 / max(1, answers.labelled))
            gained.append((changed - net) / 2 / max(1, answers.labelled))
        if not sum(counts):
            return math.inf
        lost_share, gained_share = statistics.fmean(lost, counts), statistics.fmean(gained, counts)
        lost_margin = self._share_limit(series, counts, lost) - lost_share
        gained_margin = min(gained_share, self._share_limit(series, counts, gained) - gained_share)
        return lost_share - gained_share + math.hypot(lost_margin, gained_margin)

    def _share_limit(self, series: _Series, weights: Sequence[float], shares: Sequence[float]) -> float:
        most = self._held_out.answers_in_a_sample.get(series.output, MAX_ANSWERS_IN_A_SAMPLE)
        independent = sum(min(count, most) for count in self._counts(series, series.answers))
        samples = [Count(weight, weight * share) for weight, share in zip(weights, shares, strict=True) if weight]
        runs = []
        for run in self._runs(len(samples)):
            runs.append(Count(sum(each.answers for each in samples[run]), sum(each.lost for each in samples[run])))
        return limits.rate_limit(runs, independent, self._confidence)

    def _runs(self, count: int) -> list[slice]:
        """Of nearly equal length, and never too few for a limit."""
        runs = min(count, max(limits.LEAST_SAMPLES, round(count / self._held_out.run_length)))
        return [slice(count * run // runs, count * (run + 1) // runs) for run in range(runs)]

    @staticmethod
    def _answers(name: str, samples: Sequence[SampleLosses]) -> list[Answers]:
        return [sample.answers.get(name, Answers(0)) for sample in samples]

    @staticmethod
    def _counts(series: _Series, answers: Sequence[Answers]) -> list[float]:
        if series.algorithm == "drop":
            return [each.labelled for each in answers]
        return [distinct_answers(each.count, series.algorithm) for each in answers]


def _rounded(figures_of: Callable[[_Series], _Figures], series: _Series) -> _Figures:
    """Upwards, to keep a trial's row short."""
    if any(map(math.isnan, series.losses)):
        return _Figures(math.nan, math.nan, math.nan)
    return _Figures(*(float(_FOUR_DIGITS.create_decimal(repr(figure))) for figure in figures_of(series)))
