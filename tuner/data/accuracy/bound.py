"""Applies ε to a `Bound`, and finds which routes have been shown to hold it on fresh inputs. Loads no NumPy.

Testing many routes and taking the fastest that passes would void the confidence. So they are tested in an order that
the held-out samples have no part in, from the safest to the fastest, and the first failure ends the test (Angelopoulos
and others, "Learn then Test", 2021). A route that does not hold ε then wins only if the first such route passes.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from tuner.data.accuracy.gate import Gate
from tuner.data.accuracy.judged import CUSTOM, Judged
from tuner.data.accuracy.result import Accuracy, Bound, Checked
from tuner.data.accuracy.table import LOSSES, MEAN


class Candidate(NamedTuple):
    """A route that passes on the search's samples."""

    risk: tuple[float, ...]
    """From the search's samples alone."""
    ratio: float
    """Its time or its size."""
    holds: bool
    """On the held-out samples."""


def fastest_shown(candidates: Iterable[Candidate], to_beat: float = math.inf) -> float:
    """The ratio at which the test ends. A route that is no faster than a safer one takes no part, and cannot end it."""
    for candidate in sorted(candidates, key=lambda candidate: (candidate.risk, candidate.ratio)):
        if candidate.ratio >= to_beat:
            continue
        if not candidate.holds:
            break
        to_beat = candidate.ratio
    return to_beat


def bounded(gate: Gate, accuracy: Accuracy) -> list[Judged]:
    """The losses that need a bound. The others only guard against ruin, and are judged on the samples as they are."""
    found = []
    integers = []
    for each in gate.judged(accuracy):
        is_cache = each.algorithm != CUSTOM and each.name not in accuracy.kinds
        if each.is_guard or is_cache:
            continue
        if accuracy.kinds.get(each.name) == "answers" and not is_rate(each):
            integers.append(each)  # a distance between indices, which a rule for the other outputs has caught
        else:
            found.append(each)
    return found or integers


def is_rate(judged: Judged) -> bool:
    return judged.algorithm != CUSTOM and LOSSES[judged.algorithm].is_rate


def tightest(gate: Gate, accuracy: Accuracy) -> Judged | None:
    """Of a bound's limits or its forecast, the one that is closest to failing."""
    return max(bounded(gate, accuracy), key=lambda each: (each.share, each.loss_or_nan), default=None)


def limits_by_output(gate: Gate, bound: Bound) -> dict[str, float]:
    found: dict[str, float] = {}
    for each in bounded(gate, bound.limits):
        found[each.name] = max(each.loss_or_nan, found.get(each.name, -math.inf))
    return found


def holds(gate: Gate, checked: Checked) -> bool:
    """Whether an engine's own bound is within ε."""
    if checked.bound is None or not gate.passes(checked.overall):
        return False
    return all(each.share <= 1 for each in bounded(gate, checked.bound.limits))


def forecast_share(gate: Gate, checked: Checked) -> float:
    """Of ε, that the bound is expected to take. The held-out losses play no part."""
    seen = gate.share(checked.for_search)
    if checked.bound is None:
        return seen
    return max([seen, *(_share_at_stake(each, checked.bound) for each in bounded(gate, checked.bound.forecast))])


def _share_at_stake(forecast: Judged, bound: Bound) -> float:
    """A bound on changed answers is above 0 even where none changes. Only the rest of ε is the route's to spend."""
    held_out = bound.limits.answers.get(forecast.name)
    if forecast.algorithm != "top1" or forecast.over != MEAN or not (held_out and held_out.count):
        return forecast.share
    least = 1 - math.pow(1 - bound.confidence, 1 / held_out.count)
    if not least < forecast.epsilon < math.inf or not math.isfinite(forecast.share):
        return forecast.share
    return max(0.0, forecast.loss_or_nan - least) / (forecast.epsilon - least)


def risk(gate: Gate, checked: Checked) -> tuple[float, ...]:
    """A count of changed answers is mostly chance, and often 0, so there the size of the error orders the routes."""
    searched = checked.for_search
    distance = 0.0
    for name in searched.kinds:
        own = searched.loss(name, "relL2", MEAN)
        distance += math.inf if own is None or math.isnan(own) else own
    share = forecast_share(gate, checked)
    if any(is_rate(each) or each.algorithm in ("l0", CUSTOM) for each in bounded(gate, searched)):
        return _shift(searched), distance, share
    return share, distance


def _shift(accuracy: Accuracy) -> float:
    """Of the answers' leads. It is infinite where there are none, which leaves the order to the distance."""
    shifts = [answers.shift for answers in accuracy.answers.values() if answers.shift is not None]
    if not shifts or any(map(math.isnan, shifts)):
        return math.inf
    return sum(shifts)


def why_not_shown(gate: Gate, bound: Bound | None) -> str:
    """For a route that passes on the samples themselves, and cannot win."""
    if bound is None:
        return "it was not checked on the held-out samples"
    worst = tightest(gate, bound.limits)
    if worst is None or worst.share <= 1:
        return "the test on held-out samples ended at a safer route, whose bound is above ε"
    what = f"the {worst.algorithm} loss of {worst.name!r}"
    if worst.algorithm == CUSTOM:
        what = "the accuracy function's loss"
    if worst.loss == math.inf:
        return f"{bound.limits.samples} held-out samples are too few to bound {what}"
    return f"on fresh inputs {what} may be {worst.loss_or_nan:.4g}, above ε = {worst.epsilon:g}"
