"""From the user's expression and a knob list to the routes to search."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from routes import Knobs, RouteError, make_search, parse
from routes.expression import literal_names
from routes.expression_edits import with_varied
from routes.space import Space
from tuner.backends.choice import searched_by_default
from tuner.backends.families import PRECISION
from tuner.core.errors import TunerError
from tuner.core.files import read_text
from tuner.core.progress import Progress
from tuner.measure.service import Measurer, open_measurer
from tuner.settings import Settings
from tuner.settings.gathering import resolve_backend
from tuner.store.history import History
from tuner.subject.protocol import DefaultSpace, SubjectKnobs

MAX_ROUTES_WITH_NO_BUDGET = 100_000


@dataclass(frozen=True)
class Plan:
    """A space, and the search to run over it."""

    space: Space
    expression: str
    search: str


def is_single(settings: Settings) -> bool:
    return settings.set_build_route is not None or settings.skip_inference or settings.load_engine is not None


def search_name(settings: Settings) -> str:
    if is_single(settings):
        return "fast"
    if settings.tuning_search:
        return settings.tuning_search
    if settings.tune_build_routes is None:
        return "adaptive"
    return "fast"


def plan_search(settings: Settings, knobs: Knobs, searched: DefaultSpace) -> Plan:
    expression = _expression(settings, searched)
    space = parse(expression, knobs)
    if settings.tune_precision:
        regions = [name for name in searched if name.startswith(PRECISION) and name not in space.baseline]
        expression = with_varied(expression, dict.fromkeys(regions))
        space = parse(expression, knobs)
    if is_single(settings) and space.choices:
        flag = "--skipInference" if settings.set_build_route is None else "--setBuildRoute"
        raise TunerError(f"{flag} builds one route, so give {next(iter(space.choices))} one value, not a list.")
    return Plan(space, expression, search_name(settings))


def stored_plan(history: History, knobs: Knobs) -> Plan:
    header = history.header
    # A pattern must match the knobs that it did then, whatever has been added since.
    then = Knobs(knob for name, knob in knobs.items() if name in history.baseline)
    space = parse(header.tuning_expr, then)
    if space.baseline != history.baseline:
        raise TunerError(f"The header of {history.path} is damaged: its default route does not fit its expression.")
    return Plan(space, header.tuning_expr, header.searching_algorithm)


def _expression(settings: Settings, searched: DefaultSpace) -> str:
    given = settings.tune_build_routes
    if given is not None and not literal_names(given):
        raise TunerError("The route expression names no knob. Give one such as '-a=[on|off]', or leave it out.")
    if is_single(settings):
        return settings.set_build_route or given or ""
    if given is None:
        return with_varied("", searched)
    return given


def check_size(settings: Settings, plan: Plan) -> None:
    search = make_search(plan.search, plan.space)
    has_budget = search.budget or settings.max_trials or settings.tuning_time_out is not None
    if not has_budget and search.most_builds > MAX_ROUTES_WITH_NO_BUDGET:
        raise TunerError(
            f"The {plan.search} search would need up to {count_text(search.most_builds)} builds, over the limit of "
            f"{MAX_ROUTES_WITH_NO_BUDGET:,} with no budget. Give --maxTrials or --tuningTimeOut, or use "
            "--tuningSearch adaptive."
        )


def count_text(count: int) -> str:
    if count < 10**15:
        return f"{count:,}"
    return f"about 2^{count.bit_length() - 1}"


def list_knobs(settings: Settings, progress: Progress) -> tuple[Knobs, DefaultSpace]:
    """The knobs, and those of them in the default space, with no build and no need of a GPU."""
    if settings.knob_file:
        return knobs_in_file(settings.knob_file)
    with dry_measurer(replace(settings, load_inputs=(), load_ref_outputs=(), load_labels=()), progress) as measurer:
        return listed_knobs(measurer)


def knobs_in_file(path: Path) -> tuple[Knobs, DefaultSpace]:
    try:
        knobs = Knobs.from_json(read_text(path, "knob list"))
    except RouteError as error:
        raise TunerError(f"{path}: {error}") from None
    return knobs, SubjectKnobs.of(searched_by_default(knobs)).default_space


@contextmanager
def dry_measurer(settings: Settings, progress: Progress) -> Iterator[Measurer[Settings]]:
    settings = replace(settings, dry_run=True)
    backend, announcement = resolve_backend(settings)
    progress.say(announcement)
    with (
        tempfile.TemporaryDirectory(prefix="tuner-") as work,
        open_measurer(replace(settings, backend=backend), Path(work), progress) as measurer,
    ):
        yield measurer


def listed_knobs(measurer: Measurer[Settings]) -> tuple[Knobs, DefaultSpace]:
    """It also refuses the samples that a sweep would."""
    listed = measurer.list_knobs()
    for note in listed.notes:
        measurer.progress.note(note)
    return listed.parse(), listed.default_space
