"""How long a sweep would take, before it has begun."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tuner.core.errors import TunerError
from tuner.measure.probe import Probe
from tuner.settings import Settings
from tuner.store.reading import read_cache
from tuner.sweep.budget import effort_options, with_delivery
from tuner.sweep.costs import probed_costs, recent_costs
from tuner.sweep.rules import time_plan
from tuner.sweep.rules.finalists import FINALISTS
from tuner.sweep.rules.time_plan import Costs


@dataclass(frozen=True)
class TimeEstimate:
    """Its fields are JSON keys of --dryRun."""

    seconds: float
    """For all the routes, with no time limit. The adaptive search often ends sooner."""
    seconds_per_route: float
    seconds_for_answer: float
    """The least --tuningTimeOut that gives a confirmed answer."""
    basis: Literal["cache", "run"]
    """The trials of an earlier sweep, or one run of the model."""


def estimate_time(settings: Settings, probe: Probe, cache: Path | None, builds: int) -> TimeEstimate | None:
    """None for a back end whose builds are not known to take any particular time, until it has made one."""
    basis: Literal["cache", "run"] = "cache"
    costs = _earlier_costs(cache, probe) or _earlier_costs(settings.warm_start, probe)
    if costs is None:
        basis = "run"
        costs = probed_costs(probe, settings.goal.runs(1, settings.streams))
    if costs is None:
        return None
    options = effort_options(settings, probe.shapes)
    is_sustained = not settings.traits.on_cpu

    # References take a run of each sample, and calibration takes a build and a run of each again.
    preparing = costs.load + costs.samples * costs.sample
    if settings.tune_precision:
        preparing += costs.build + costs.samples * costs.sample
    route = time_plan.trial_seconds(costs, options[0])
    confirming = time_plan.confirming_seconds(costs, options[0], min(FINALISTS, builds - 1), is_sustained=is_sustained)
    answering = time_plan.answering_seconds(costs, options, is_sustained=is_sustained)
    return TimeEstimate(
        seconds=round(preparing + builds * route + confirming, 1),
        seconds_per_route=round(route, 2),
        seconds_for_answer=round(with_delivery(settings, preparing + answering), 1),
        basis=basis,
    )


def _earlier_costs(cache: Path | None, probe: Probe) -> Costs | None:
    if cache is None or not cache.is_file():
        return None
    try:
        history = read_cache(cache)
    except TunerError:  # the dry run says elsewhere what is wrong with it
        return None
    if history.is_foreign:
        return None
    return recent_costs(history, probe.samples)
