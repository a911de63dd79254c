"""What to expect of single values before they are built, from the graph, the default's profile and the back end."""

import math
import re
import statistics
from collections.abc import Sequence

from tuner.core.lists import split_pairs
from tuner.data.accuracy.gate import Gate
from tuner.data.accuracy.result import Accuracy
from tuner.data.accuracy.table import LOSSES
from tuner.data.samples.plan import SamplePlan
from tuner.precision.region import CALIBRATION, KEEP, Region
from tuner.store.history import History
from tuner.store.rows import Hints
from tuner.store.writing import append, stored_settings
from tuner.subject.protocol import Preparation

_USUAL_SAVING = 0.4
"""Of a region's time, where no sample has shown its rows."""
_MAX_LOSS = 1e6
_MIN_THREADED_MS = 2.0
"""In a shorter run, handing work to threads may cost more than it saves."""
_MIN_TYPICAL_LOSS = 0.05
"""Of ε, for a region that changed none of a few answers."""
_ROUGH_LOSS = 2.0
"""The factor by which a loss may be off that was shared out, or worked out from another."""


def store_hints(history: History, prepared: Preparation) -> None:
    """Add what the cache lacks. Only a new sweep measures losses, and savings wait for the default's profile."""
    regions = [region for region in prepared.regions if region.name in history.baseline]
    costs = {
        f"{name}={value}": cost for name, own in prepared.knob_list.build_costs.items() for value, cost in own.items()
    }
    is_timed = history.default and regions and not history.settings.goal.of_size
    savings = _savings(history, prepared, regions) if is_timed else {}
    measured = _measured_losses(prepared, regions) if not history.entries else {}
    losses = _losses(history.gate, measured) if measured else {}
    is_counted = measured and _counts_answers(history.gate)
    errors = {setting: _ROUGH_LOSS for setting, (_, count) in measured.items() if count > 1 or is_counted}
    hints = {setting: dict(hint) for setting, hint in (history.hints or {}).items()}
    for key, found in {"cost": costs, "saving": savings, "loss": losses, "loss_error": errors}.items():
        if not any(key in hint for hint in hints.values()):
            for setting, number in found.items():
                hints.setdefault(setting, {})[key] = number
    if hints != (history.hints or {}):
        append(history, Hints(hints=hints))


def current_hints(history: History) -> dict[str, dict[str, float]]:
    """The stored losses are shares of the first ε, which --continue may have changed, as it may the algorithm."""
    first, now = history.header.settings, stored_settings(history.settings)
    ends = [float(str(each.get("accuracyThreshold") or 0)) for each in (first, now)]
    is_alike = first.get("accuracyAlgorithm") == now.get("accuracyAlgorithm")
    if is_alike and ends[0] == ends[1]:
        return history.hints or {}
    scale = ends[0] / ends[1] if is_alike and all(0 < end < math.inf for end in ends) else None
    return {
        setting: {key: number for key, number in hint.items() if key != "loss"}
        | ({"loss": scale * hint["loss"]} if scale and "loss" in hint else {})
        for setting, hint in (history.hints or {}).items()
    }


def _savings(history: History, prepared: Preparation, regions: Sequence[Region]) -> dict[str, float]:
    """The back end's own knobs are put off only here, where regions are a better use of the builds."""
    settings, default = history.settings, history.default.trial if history.default else None
    is_plain = settings.objective in (None, "latency") and default and (default.gpu_time or 0) >= _MIN_THREADED_MS
    savings = {f"{CALIBRATION.name}={value}": 0.0 for value in CALIBRATION.values}
    for name, values in prepared.knob_list.slowdowns.items():
        if is_plain or name not in settings.traits.load_knobs:
            savings |= {f"{name}={value}": -slowdown for value, slowdown in values.items()}
    measured, rows = default.parts if default else {}, _timed_rows(prepared.plan)
    for region in regions:
        times = {value: fixed + rows * growing for value, (fixed, growing) in region.times.items()}
        for value in region.formats:
            saved = 1 - times[value] / times[KEEP] if value in times else _USUAL_SAVING
            savings[f"{region.name}={value}"] = saved * measured.get(region.name, region.share)
    return savings


def _timed_rows(plan: SamplePlan) -> float:
    """The rows of the average timed run, as a share of the largest sample's.

    A decoder's cache grows while its rows do not, so a sample is as small as the most shrunken of its inputs.
    """
    sizes = [
        {name: math.prod(map(int, re.findall(r"\d+", shape))) for name, shape in split_pairs(sample.shapes)}
        for sample in plan.samples
    ]
    most = {name: max(each.get(name, 0) for each in sizes) for own in sizes for name in own}
    return sum(
        weight * min((size / most[name] for name, size in sizes[at].items() if size), default=1.0)
        for at, weight in plan.mix or ((plan.timed, 1.0),)
    )


def _measured_losses(prepared: Preparation, regions: Sequence[Region]) -> dict[str, tuple[Accuracy, int]]:
    """Each with the number of regions that share it. A part that was not measured shares the whole region's."""
    whole_of = {part: region for region in prepared.regions for part in region.parts}
    found: dict[str, tuple[Accuracy, int]] = {}
    for region in regions:
        for value in region.formats:
            source, count = region, 1
            while value not in source.losses and source.name in whole_of:
                source = whole_of[source.name]
                count *= len(source.parts)
            if value in source.losses:
                found[f"{region.name}={value}"] = source.losses[value], count * source.measured_with.get(value, 1)
    return found


def _counts_answers(gate: Gate) -> bool:
    return gate.algorithm in LOSSES and LOSSES[gate.algorithm].reads in ("answers", "labels")


def _losses(gate: Gate, found: dict[str, tuple[Accuracy, int]]) -> dict[str, float]:
    """As shares of ε."""
    shares = {setting: min(gate.share(losses), _MAX_LOSS) / count for setting, (losses, count) in found.items()}
    if not _counts_answers(gate):
        return shares
    # Few answers change in a few samples, and by chance. Their number grows with the scores' error, which is smooth.
    errors = {
        setting: error / math.sqrt(count)
        for setting, (losses, count) in found.items()
        if shares[setting] < _MAX_LOSS / count and 0 < (error := _error_of_scores(gate, losses)) < math.inf
    }
    if not errors:
        return shares
    pooled = sum(map(shares.__getitem__, errors)) / sum(errors.values())
    scale = max(pooled, _MIN_TYPICAL_LOSS / statistics.median(errors.values()))
    return shares | {setting: scale * error for setting, error in errors.items()}


def _error_of_scores(gate: Gate, accuracy: Accuracy) -> float:
    """The divergence grows with the square of the error, and ignores an offset that all scores share."""
    judged = (accuracy.losses.get(each.name, {}) for each in gate.judged(accuracy) if not each.is_guard)
    return math.sqrt(max([0.0, *(losses.get("kl", 0.0) for losses in judged)]))
