"""The promise about fresh inputs, in words."""

import math

from tuner.core.text import shorten
from tuner.data.accuracy.bound import is_rate, tightest
from tuner.data.accuracy.gate import Gate
from tuner.data.accuracy.judged import CUSTOM, Judged
from tuner.data.accuracy.limits import BEYOND
from tuner.data.accuracy.result import Bound
from tuner.data.accuracy.table import MEAN
from tuner.store.history import Entry, History

_WORTH_MORE_SAMPLES = 1.02
"""The lead over the winner at which a route is worth a mention, as the search's figures flatter."""
_WIDE = 1.1
"""Times the loss that was seen. A bound that is any closer has little left to gain."""
NO_BOUND = "None was sought: the route was judged on the samples alone, and fresh inputs may exceed ε."
_NONE_NEEDED = "None is needed, as this route is about as accurate as the default."


def promise(gate: Gate, bound: Bound) -> str:
    """One sentence, on the output whose bound is closest to its ε."""
    worst = tightest(gate, bound.limits)
    if worst is None:
        return NO_BOUND
    samples = f"the {bound.limits.samples:,} held-out samples"
    if worst.loss == math.inf:
        return f"None: {samples} are too few to bound {_loss(worst)}."
    if bound.shapes:
        samples += f" ({shorten(bound.shapes, 120)})"
    sure = f"With {100 * bound.confidence:g}% confidence"
    limit = worst.loss_or_nan
    if worst.over != MEAN:
        claim = f"{_loss(worst)} is within {_figure(limit)} on {1 - BEYOND:.0%} of fresh inputs like {samples}"
    elif is_rate(worst):
        claim = f"on fresh inputs like {samples}, {_rate(worst)}"
    else:
        claim = f"on fresh inputs like {samples}, {_loss(worst)} averages at most {_figure(limit)}"
    return f"{sure}, {claim}. ε is {worst.epsilon:g}."


def sweep_promise(history: History, winner: Entry) -> str | None:
    """With what more samples would buy. None where the sweep trades no accuracy."""
    bound = history.bound(winner)
    if bound:
        gains = [_narrower(history, winner, bound), _better_route(history, winner)]
        more = ", and ".join(filter(None, gains)) or "would admit no better route among those tried"
        return f"{promise(history.gate, bound)} More samples {more}."
    if history.settings.bounds_loss:
        better = _better_route(history, winner)
        return f"{_NONE_NEEDED} More samples {better}." if better else _NONE_NEEDED
    if not history.loses_accuracy(winner) or history.header.reference is None:
        return None
    if history.settings.accuracy_confidence:
        return f"{NO_BOUND} --heldOutSamples asks for one."
    return NO_BOUND


def _narrower(history: History, winner: Entry, bound: Bound) -> str | None:
    worst = tightest(history.gate, bound.limits)
    seen = (history.loss(winner) or {}).get(worst.name) if worst else None
    if worst is None or seen is None or worst.loss_or_nan <= _WIDE * seen:
        return None
    return f"would bring the bound nearer the {seen:.3g} that was seen"


def _better_route(history: History, winner: Entry) -> str | None:
    held_back = []
    for entry in history.entries.values():
        is_better = entry.ratio * _WORTH_MORE_SAMPLES < winner.ratio
        if is_better and history.passes_on_samples(entry) and not history.passes(entry):
            held_back.append(entry)
    if not held_back:
        return None
    best = min(held_back, key=lambda entry: entry.ratio)
    better = "smaller" if history.settings.goal.of_size else "faster"
    return (
        f"might admit trial {best.trial.iter}, which passes on these and is about "
        f"{winner.ratio / best.ratio:.2f}× {better}"
    )


def _loss(judged: Judged) -> str:
    if judged.algorithm == CUSTOM:
        return "the accuracy function's loss"
    return f"the {judged.algorithm} loss of {shorten(judged.name, 40)!r}"


def _rate(judged: Judged) -> str:
    name, percent = repr(shorten(judged.name, 40)), _figure(100 * judged.loss_or_nan)
    if judged.algorithm == "drop":
        return f"the accuracy of {name} drops by at most {percent} points"
    if judged.algorithm == "detection":
        return f"at most {percent}% of the confident boxes have no match"
    return f"at most {percent}% of the answers in {name} change"


def _figure(limit: float) -> str:
    """All four of its digits, so that a bound never reads lower than it is."""
    return f"{limit:.4g}"
