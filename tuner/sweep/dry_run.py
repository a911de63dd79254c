"""What a sweep would build."""

from dataclasses import dataclass, replace
from pathlib import Path

from routes import make_search
from tuner.backends.families import PRECISION
from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.data.accuracy.rules import refuse_generated
from tuner.precision.region import WHOLE_MODEL_KNOBS
from tuner.settings import Settings
from tuner.settings.gathering import check_combination
from tuner.settings.table import FLAGS
from tuner.store.rows import MAX_INDEX
from tuner.subject.kinds import kind_of
from tuner.sweep.delivery import Delivery
from tuner.sweep.estimate import TimeEstimate, estimate_time
from tuner.sweep.existing_cache import cache_path, find_existing
from tuner.sweep.space import (
    MAX_ROUTES_WITH_NO_BUDGET,
    Plan,
    check_size,
    count_text,
    dry_measurer,
    is_single,
    list_knobs,
    listed_knobs,
    plan_search,
)

SHOWN = 1000


@dataclass(frozen=True)
class DryRun:
    """Its fields are the JSON keys of --dryRun."""

    count: int
    """For adaptive, the size of the space."""
    routes: list[str]
    search: str
    knobs: dict[str, tuple[str, ...]]
    budget: int | None
    recipes: bool = False
    """Whole-model recipes are built after the default. They depend on results, and so are not among `routes`."""
    time: TimeEstimate | None = None


def dry_run(settings: Settings, progress: Progress) -> DryRun:
    check_combination(settings)
    cache = None
    if kind_of(settings):
        cache = cache_path(settings)
    if cache is None or settings.knob_file:
        return _routes(settings, plan_search(settings, *list_knobs(settings, progress)), cache, progress)
    with dry_measurer(settings, progress) as measurer:
        Delivery(measurer, FLAGS, cache, resumed=None)  # which claims every output
        found = _routes(settings, plan_search(settings, *listed_knobs(measurer)), cache, progress)
        probe = None if is_single(settings) else measurer.probe()
    if probe is None:
        return found
    builds = min(found.count, found.budget or found.count, MAX_INDEX)
    return replace(found, time=estimate_time(measurer.settings, probe, cache, builds))


def _routes(settings: Settings, plan: Plan, cache: Path | None, progress: Progress) -> DryRun:
    try:  # neither keeps the routes from being listed
        check_size(settings, plan)
        if settings.model and any(name.startswith(PRECISION) for name in plan.space.choices):
            refuse_generated(settings)
        if cache and cache.is_file() and not is_single(settings):
            find_existing(cache, settings, None)
    except TunerError as error:
        progress.note(f"Without --dryRun this would be refused. {error}")
    choices = dict(plan.space.choices)
    has_recipes = any(name.startswith(PRECISION) and name not in WHOLE_MODEL_KNOBS for name in choices)
    if plan.search == "adaptive":
        budget = make_search(plan.search, plan.space, settings.max_trials).budget
        return DryRun(plan.space.size, [], plan.search, choices, budget, has_recipes)
    search = make_search(plan.search, plan.space)
    if plan.search.startswith("mixed"):
        raise TunerError(
            f"--dryRun cannot list the {plan.search} search, whose routes depend on timings. It needs at most "
            f"{count_text(search.most_builds)} builds; --tuningSearch fast lists its first phase."
        )
    shown = min(settings.max_trials or SHOWN, search.most_builds)
    if shown > MAX_ROUTES_WITH_NO_BUDGET:
        raise TunerError(f"--dryRun lists at most {MAX_ROUTES_WITH_NO_BUDGET:,} routes. Lower --maxTrials.")
    routes = [str(search.ask()) for _ in range(shown)]
    return DryRun(search.most_builds, routes, plan.search, choices, settings.max_trials, has_recipes)
