"""Upper confidence limits on a loss, from the values that it took on samples which played no part in the search.

Each `_limit` is infinite where its samples are too few. Each `_forecast` guesses, from other samples, what that limit
will be. A forecast only steers the search, so no promise rests on it.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

BEYOND = 0.05
"""The share of fresh inputs that may exceed ε, where ε limits the worst loss or the 95th percentile."""
LEAST_SAMPLES = 5
"""For a mean or a rate. Fewer say too little of the rare large losses that make it up."""
LEAST_FOR_TOLERANCE = 3
"""The limit is then three or four times the usual loss. From two, it would be a hundred times."""
_SKEWED_Z = 2.326
"""Asking a normal law for 99% of log losses gives 95% of them where they are as skewed as a Gumbel law's (1.14).

Those of real engines have a skew of 0.5 to 0.9. With 1.645, the limit was too low in 10 to 18% of draws from them.
"""
_NEGLIGIBLE = 0.01
"""Of the largest loss. Smaller ones say nothing of the upper tail, and would swamp the spread of the logarithms."""
_USUAL_LOG_SPREAD, _WEIGHT_OF_USUAL = 0.14, 3
"""That of MiniLM's log cos losses, and how many samples it counts for in a forecast."""
_ENOUGH_TO_SEE_THE_TAIL = 30
"""The worst of this many samples lies above the 90th percentile 19 times in 20."""
_MAX_UNSEEN_FACTOR = 1000
"""A cap, not a measured figure: a few losses near zero would otherwise make the factor overflow."""
_MAX_BEYOND_DOUBT = 4
"""An unseen input's scores may be twice as wrong as any that were seen, and kl grows with the square."""
_ENOUGH_FOR_HILL = 10
"""With fewer losses, the index of their tail rests on two or three, and would swing a forecast from route to route."""
_FORECAST_ERRORS = 3.5
"""`mean_limit` lies about this many standard errors above the mean, for losses as skewed as a chi-squared."""


class Count(NamedTuple):
    """The answers of one sample, or of one run of samples, and how many of them are lost."""

    answers: float
    lost: float


def samples_with_no_assumption(confidence: float) -> int:
    """From this many on, the largest loss is itself a tolerance limit (Wilks, 1941). At 95%, that is 59."""
    return max(LEAST_SAMPLES, answers_needed(BEYOND, confidence))


def answers_needed(epsilon: float, confidence: float) -> int:
    """How many independent answers, of which none has changed, show that the true rate is within ε."""
    if epsilon >= 1:
        return 1
    return math.ceil(math.log1p(-confidence) / math.log1p(-epsilon))


def tolerance_limit(losses: Sequence[float], confidence: float, *, is_smooth: bool) -> float:
    """At most `BEYOND` of fresh inputs lose more. A smooth loss grows with any error, so a few values show its law."""
    count = len(losses)
    if count >= samples_with_no_assumption(confidence):
        return sorted(losses)[count - 1 - _losses_to_pass_over(count, confidence)]
    if count < LEAST_FOR_TOLERANCE or not is_smooth:
        return math.inf
    largest = max(losses)
    if not 0 < largest < math.inf:
        return largest
    logs = _logs(losses)
    return max(largest, _exp(statistics.fmean(logs) + _tolerance_factor(count, confidence) * _spread(logs)))


def tolerance_forecast(losses: Sequence[float], count: int, confidence: float) -> float | None:
    """Of the limit from `count` other samples of a smooth loss. None where the figure that was seen will do."""
    no_assumption = samples_with_no_assumption(confidence)
    if count >= no_assumption and len(losses) >= _ENOUGH_TO_SEE_THE_TAIL:
        return None
    if count < LEAST_FOR_TOLERANCE or not 0 < max(losses) < math.inf:
        return None
    logs = _logs(losses)
    freedom = len(logs) - 1
    squares = freedom * _spread(logs) ** 2 + _WEIGHT_OF_USUAL * _USUAL_LOG_SPREAD**2
    spread = math.sqrt(squares / (freedom + _WEIGHT_OF_USUAL))
    return _exp(statistics.fmean(logs) + _tolerance_factor(min(count, no_assumption), confidence) * spread)


def mean_limit(losses: Sequence[float], confidence: float, in_doubt: Sequence[float] = ()) -> float:
    """On the true mean of a loss with a long upper tail.

    A few samples usually miss the rare large losses, and then both their mean and their spread are too low. So one
    more loss is added, beyond the largest, and the mean is given a gamma law (after Fay and Feuer, 1997).

    For kl, `in_doubt` is what each sample's errors would give in a tie. It says more of that loss than the tail does.
    """
    return _mean_limit(losses, len(losses), confidence, in_doubt)


def mean_forecast(losses: Sequence[float], count: int, confidence: float, in_doubt: Sequence[float] = ()) -> float:
    """Of the limit from `count` other samples."""
    if not all(map(math.isfinite, losses)):
        return math.inf
    if min(count, len(losses)) >= _ENOUGH_FOR_HILL:
        return _mean_limit(losses, count, confidence, in_doubt)
    mean = statistics.fmean(losses)
    unseen = max(0.0, statistics.fmean(in_doubt) - mean) if in_doubt else 0.0
    return mean + _FORECAST_ERRORS * math.hypot(_spread(losses) / math.sqrt(count), unseen / (count + 1))


def _mean_limit(losses: Sequence[float], count: int, confidence: float, in_doubt: Sequence[float]) -> float:
    """From `count` samples whose losses are spread as these are."""
    from scipy.special import gammaincinv

    if count < LEAST_SAMPLES or not all(map(math.isfinite, losses)):
        return math.inf
    lowest = min(0.0, *losses)
    largest = max(*losses, *in_doubt) - lowest
    if largest == 0:
        return lowest
    scaled = sorted((loss - lowest) / largest for loss in losses)
    unseen = scaled[-1] * _unseen_factor(scaled)
    if any(in_doubt):
        unseen = max(statistics.fmean(in_doubt) / largest, min(unseen, _MAX_BEYOND_DOUBT))
    mean = (count * statistics.fmean(scaled) + unseen) / (count + 1)
    squares = count * statistics.fmean((loss - mean) ** 2 for loss in scaled) + (unseen - mean) ** 2
    variance = squares / count / (count + 1) * _few_samples_factor(count, confidence)
    if variance > 0:
        mean = float(gammaincinv(mean**2 / variance, confidence)) * variance / mean
    return lowest + mean * largest


def rate_limit(runs: Sequence[Count], independent: float, confidence: float) -> float:
    """On the true share of lost answers, where those of one run may be lost together (Korn and Graubard, 1998).

    The runs' spread shows how many answers they are worth. Where none is lost it cannot, so `independent` says.
    """
    runs = [run for run in runs if run.answers > 0]
    if len(runs) < LEAST_SAMPLES or independent <= 0:
        return math.inf
    answers = sum(run.answers for run in runs)
    rate = sum(run.lost for run in runs) / answers
    squares = sum((run.lost - rate * run.answers) ** 2 for run in runs)
    variance = squares / answers**2 * len(runs) / (len(runs) - 1) * _few_samples_factor(len(runs), confidence)
    worth = answers
    if variance > 0:
        worth = min(answers, rate * (1 - rate) / variance)
    return max(binomial_limit(rate, worth, confidence), binomial_limit(0, independent, confidence))


def binomial_limit(rate: float, answers: float, confidence: float) -> float:
    """Clopper and Pearson's, for a number of answers that need not be whole."""
    from scipy.special import betaincinv

    if rate >= 1 or answers <= 0:
        return 1.0
    return float(betaincinv(rate * answers + 1, (1 - rate) * answers, confidence))


def _losses_to_pass_over(count: int, confidence: float) -> int:
    """How many of the largest may lie above a tolerance limit."""
    from scipy.special import bdtr

    passed_over = 0
    while bdtr(passed_over + 1, count, BEYOND) <= 1 - confidence:
        passed_over += 1
    return passed_over


def _tolerance_factor(count: int, confidence: float) -> float:
    from scipy.special import nctdtrit

    root = math.sqrt(count)
    return float(nctdtrit(count - 1, _SKEWED_Z * root, confidence)) / root


def _few_samples_factor(count: int, confidence: float) -> float:
    """Widens a variance that was itself estimated, as Student's t does."""
    from scipy.special import ndtri, stdtrit

    return float(stdtrit(count - 1, confidence) / ndtri(confidence)) ** 2


def _unseen_factor(ascending: Sequence[float]) -> float:
    """How far beyond the largest loss the next may lie, from Hill's index of the tail.

    A factor of e^index serves up to a spread of 1 in the logarithms. The square takes over where a few losses span
    orders of magnitude, as a confident classifier's divergences do.
    """
    positive = [loss for loss in ascending if loss > 0]
    tail = min(math.ceil(math.sqrt(len(ascending))), len(positive) - 1)
    index = 1.0
    if tail > 0:
        index = statistics.fmean(math.log(loss) for loss in positive[-tail:]) - math.log(positive[-tail - 1])
    return min(_MAX_UNSEEN_FACTOR, _exp(index + index**2 * LEAST_SAMPLES / len(ascending) / 2))


def _logs(losses: Sequence[float]) -> list[float]:
    floor = max(_NEGLIGIBLE * max(losses), math.ulp(0))
    return [math.log(max(loss, floor)) for loss in losses]


def _spread(values: Sequence[float]) -> float:
    """`statistics.stdev` is exact, and too slow for every loss of every trial."""
    if len(values) < 2:
        return 0.0
    mean = statistics.fmean(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)


def _exp(power: float) -> float:
    try:
        return math.exp(power)
    except OverflowError:
        return math.inf
