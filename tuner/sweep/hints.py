"""What to expect of single values before they are built, from the graph, the default's profile and the back end."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.backends.families import PRECISION
from tuner.data.accuracy.bound import forecast_share
from tuner.data.accuracy.gate import Gate
from tuner.data.accuracy.result import Accuracy
from tuner.data.accuracy.table import LOSSES
from tuner.data.samples.plan import Sample, SamplePlan
from tuner.precision.region import ATTENTION, CALIBRATION, KEEP, Region
from tuner.store.history import History
from tuner.store.rows import Hints, Trial
from tuner.store.writing import append, stored_settings
from tuner.subject.protocol import Preparation

BySetting = dict[str, float]
"""A number for each `name=value`."""

_USUAL_SAVING = 0.4
"""Of a region's time, where no sample has shown its rows."""
_ATTENTION_SAVING = 0.02
"""A guess: attention's own products are a small part of the work, except on long sequences."""
_MAX_LOSS = 1e6
"""In shares of ε. It stands for an infinite loss, which the search's model could not take."""
_MIN_THREADED_MS = 2.0
"""In a shorter run, handing work to threads may cost more than it saves."""
_MIN_TYPICAL_LOSS = 0.05
"""Of ε, for a region that changed none of a few answers."""
_ROUGH_LOSS = 2.0
"""The factor by which a loss may be off that was shared out, or worked out from another."""


@dataclass(frozen=True)
class _SharedLoss:
    """The loss of converting some regions together."""

    accuracy: Accuracy
    regions: int


def store_hints(history: History, prepared: Preparation) -> None:
    """Add what the cache lacks, but for the losses. Savings wait for the default's profile."""
    regions = [region for region in prepared.regions if region.name in history.baseline]
    found = {"cost": _build_costs(prepared)}
    if history.default is None:
        found["odds"] = prepared.knob_list.odds
    elif regions and not history.settings.goal.of_size:
        found["saving"] = _knob_savings(history, prepared) | _region_savings(history.default.trial, prepared, regions)

    stored = history.hints or {}
    hints = {setting: dict(hint) for setting, hint in stored.items()}
    for kind, numbers in found.items():
        if any(kind in hint for hint in stored.values()):
            continue
        for setting, number in numbers.items():
            hints.setdefault(setting, {})[kind] = number
    if hints != stored:
        append(history, Hints(hints=hints))


def store_losses(history: History, prepared: Preparation) -> None:
    """All that have been measured so far, as shares of the first ε."""
    measured = _measured_losses(prepared, [region for region in prepared.regions if region.name in history.baseline])
    scale = _loss_scale(history)
    if not measured or scale is None:
        return
    hints = {setting: dict(hint) for setting, hint in (history.hints or {}).items()}
    errors = _loss_errors(history.gate, measured)
    for setting, share in _losses(history.gate, measured).items():
        hint = hints.setdefault(setting, {})
        hint["loss"] = share / scale
        hint.pop("loss_error", None)
        if setting in errors:
            hint["loss_error"] = errors[setting]
    if hints != history.hints:
        append(history, Hints(hints=hints))


def current_hints(history: History) -> dict[str, dict[str, float]]:
    """The stored losses are shares of the first ε, which --continue may have changed, as it may the algorithm."""
    scale = _loss_scale(history)
    hints = {}
    for setting, stored in (history.hints or {}).items():
        hint = dict(stored)
        loss = hint.pop("loss", None)
        if loss is not None and scale is not None:
            hint["loss"] = scale * loss
        hints[setting] = hint
    for setting, loss in _shared_by_recipes(history).items():
        hint = hints.setdefault(setting, {})
        if "loss" not in hint:
            hint.update(loss=loss, loss_error=_ROUGH_LOSS)
    return hints


def estimated_savings(history: History, prepared: Preparation) -> BySetting:
    """For each region in each format, as a share of the objective. The default has been tried."""
    assert history.default
    regions = [region for region in prepared.regions if region.name in history.baseline]
    if history.settings.goal.of_size:
        return _size_savings(regions)
    return _region_savings(history.default.trial, prepared, regions)


def _size_savings(regions: Sequence[Region]) -> BySetting:
    whole = sum(region.sizes.get(KEEP, 0.0) for region in regions)
    savings = {}
    for region in regions:
        for value in region.formats:
            saved = _USUAL_SAVING * region.share
            if whole and value in region.sizes:
                saved = (region.sizes[KEEP] - region.sizes[value]) / whole
            savings[f"{region.name}={value}"] = saved
    return savings


def _shared_by_recipes(history: History) -> BySetting:
    """A recipe's loss, shared evenly among its regions. Where several have a value, the least is nearest its own."""
    shares: BySetting = {}
    for route, recipe in history.recipes.items():
        entry = history.told.get(route)
        if entry is None or entry.trial.accuracy is None:
            continue
        settings = [f"{name}={value}" for name, value in recipe.changes.items() if name.startswith(PRECISION)]
        together = min(forecast_share(history.gate, entry.trial.accuracy), _MAX_LOSS)
        for setting in settings:
            shares[setting] = min(together / len(settings), shares.get(setting, math.inf))
    return shares


def _loss_scale(history: History) -> float | None:
    """The first ε over today's. None where the two cannot be compared."""
    first, now = history.header.settings, stored_settings(history.settings)
    if first.get("accuracyAlgorithm") != now.get("accuracyAlgorithm"):
        return None
    first_epsilon = float(str(first.get("accuracyThreshold") or 0))
    epsilon = float(str(now.get("accuracyThreshold") or 0))
    if first_epsilon == epsilon:
        return 1.0
    if 0 < first_epsilon < math.inf and 0 < epsilon < math.inf:
        return first_epsilon / epsilon
    return None


def _build_costs(prepared: Preparation) -> BySetting:
    costs = {}
    for name, by_value in prepared.knob_list.build_costs.items():
        for value, cost in by_value.items():
            costs[f"{name}={value}"] = cost
    return costs


def _knob_savings(history: History, prepared: Preparation) -> BySetting:
    """The back end's own knobs are put off only where there are regions, which are a better use of the builds."""
    assert history.default
    settings = history.settings
    is_long = (history.default.trial.gpu_time or 0) >= _MIN_THREADED_MS
    threads_pay = is_long and settings.objective in (None, "latency")
    savings = {f"{CALIBRATION.name}={value}": 0.0 for value in CALIBRATION.values}
    savings[f"{ATTENTION.name}=quantised"] = _ATTENTION_SAVING
    for name, slowdowns in prepared.knob_list.slowdowns.items():
        if name in settings.traits.load_knobs and not threads_pay:
            continue
        for value, slowdown in slowdowns.items():
            savings[f"{name}={value}"] = -slowdown
    return savings


def _region_savings(default: Trial, prepared: Preparation, regions: Sequence[Region]) -> BySetting:
    rows = _timed_rows(prepared.plan)
    savings = {}
    for region in regions:
        share_of_time = default.parts.get(region.name, region.share)
        times = {value: fixed + rows * growing for value, (fixed, growing) in region.times.items()}
        for value in region.formats:
            saved = _USUAL_SAVING
            if value in times:
                saved = 1 - times[value] / times[KEEP]
            savings[f"{region.name}={value}"] = saved * share_of_time
    return savings


def _timed_rows(plan: SamplePlan) -> float:
    """The rows of the average timed run, as a share of the largest sample's.

    A decoder's cache grows while its rows do not, so a sample is as small as the most shrunken of its inputs.
    """
    if len({sample.shapes for sample in plan.samples}) == 1:
        return 1.0  # the same is timed for each, as for a static model or a recording
    sizes = [_input_sizes(sample) for sample in plan.samples]
    largest: dict[str, int] = {}
    for sample_sizes in sizes:
        for name, size in sample_sizes.items():
            largest[name] = max(size, largest.get(name, 0))
    rows = 0.0
    for at, weight in plan.mix or ((plan.timed, 1.0),):
        shares = [size / largest[name] for name, size in sizes[at].items() if size]
        rows += weight * min(shares, default=1.0)
    return rows


def _input_sizes(sample: Sample) -> dict[str, int]:
    """A shape input's values can be negative."""
    return {name: abs(math.prod(shape)) for name, shape in sample.input_shapes.items()}


def _measured_losses(prepared: Preparation, regions: Sequence[Region]) -> dict[str, _SharedLoss]:
    """A part that was not measured shares the whole region's loss."""
    whole_of = {}
    for whole in prepared.regions:
        for part in whole.parts:
            whole_of[part] = whole
    found = {}
    for region in regions:
        for value in region.formats:
            source, sharing = region, 1
            while value not in source.losses and source.name in whole_of:
                source = whole_of[source.name]
                sharing *= len(source.parts)
            if value in source.losses:
                sharing *= source.measured_with.get(value, 1)
                found[f"{region.name}={value}"] = _SharedLoss(source.losses[value], sharing)
    return found


def counts_answers(gate: Gate) -> bool:
    return gate.algorithm in LOSSES and LOSSES[gate.algorithm].reads in ("answers", "labels")


def _loss_errors(gate: Gate, measured: dict[str, _SharedLoss]) -> BySetting:
    errors = {}
    for setting, loss in measured.items():
        if loss.regions > 1 or counts_answers(gate):
            errors[setting] = _ROUGH_LOSS
    return errors


def _losses(gate: Gate, measured: dict[str, _SharedLoss]) -> BySetting:
    """As shares of ε."""
    shares = {}
    for setting, loss in measured.items():
        shares[setting] = min(gate.share(loss.accuracy), _MAX_LOSS) / loss.regions
    if counts_answers(gate):
        return shares | _smoothed(gate, measured, shares)
    return shares


def _smoothed(gate: Gate, measured: dict[str, _SharedLoss], shares: BySetting) -> BySetting:
    """In a few samples, answers change by chance. Their number grows with the scores' error, which is smooth."""
    errors = {}
    for setting, loss in measured.items():
        error = _error_of_scores(gate, loss.accuracy)
        is_ruinous = shares[setting] >= _MAX_LOSS / loss.regions
        if not is_ruinous and 0 < error < math.inf:
            errors[setting] = error / math.sqrt(loss.regions)
    if not errors:
        return {}
    pooled = sum(shares[setting] for setting in errors) / sum(errors.values())
    scale = max(pooled, _MIN_TYPICAL_LOSS / statistics.median(errors.values()))
    return {setting: scale * error for setting, error in errors.items()}


def _error_of_scores(gate: Gate, accuracy: Accuracy) -> float:
    """In the answers' leads. Labels that stand alone have none, and their divergence grows with the error's square."""
    worst = 0.0
    for output in gate.judged(accuracy):
        if output.is_guard:
            continue
        error = math.sqrt(accuracy.losses.get(output.name, {}).get("kl", 0.0))
        answers = accuracy.answers.get(output.name)
        if answers and answers.shift is not None:
            error = answers.shift
        worst = max(worst, error)
    return worst
