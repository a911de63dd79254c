"""What a sweep would build."""

from dataclasses import dataclass

from routes import make_search
from tuner.backends.families import PRECISION
from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.data.accuracy.rules import refuse_generated
from tuner.settings import Settings
from tuner.settings.gathering import check_combination
from tuner.subject.kinds import kind_of
from tuner.sweep.existing_cache import cache_path, find_existing
from tuner.sweep.space import MAX_ROUTES_WITH_NO_BUDGET, check_size, count_text, is_single, list_knobs, plan_search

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


def dry_run(settings: Settings, progress: Progress) -> DryRun:
    check_combination(settings)
    cache = None
    if kind_of(settings):
        cache = cache_path(settings)
    plan = plan_search(settings, *list_knobs(settings, progress, cache))
    try:  # neither keeps the routes from being listed
        check_size(settings, plan)
        if settings.model and any(name.startswith(PRECISION) for name in plan.space.choices):
            refuse_generated(settings)
        if cache and cache.is_file() and not is_single(settings):
            find_existing(cache, settings, None)
    except TunerError as error:
        progress.note(f"Without --dryRun this would be refused. {error}")
    choices = dict(plan.space.choices)
    if plan.search == "adaptive":
        budget = make_search(plan.search, plan.space, settings.max_trials).budget
        return DryRun(plan.space.size, [], plan.search, choices, budget)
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
    return DryRun(search.most_builds, routes, plan.search, choices, settings.max_trials)
