"""Preparing a sweep that has no cache of ours yet, and writing that cache's first rows."""

import math
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from routes.route import Route
from routes.space import Space
from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.measure.service import Measurer
from tuner.settings import Settings
from tuner.store import trtexec, writing
from tuner.store.folder import CacheFolder
from tuner.store.history import History, SearchResult
from tuner.store.reading import read_cache
from tuner.store.rows import Prior, Row
from tuner.sweep.existing_cache import ExistingCache
from tuner.sweep.space import check_size, plan_search

MAX_PRIOR_ROUTES = 2000


def start_sweep(
    settings: Settings,
    folder: CacheFolder,
    earlier: ExistingCache,
    prior: Prior | None,
    measurer: Measurer[Settings],
    progress: Progress,
) -> tuple[History, Space]:
    rows = _inherited_rows(settings, earlier.imported, prior)
    if settings.warm_start and settings.tuning_search != "adaptive":
        progress.note("--warmStart guides only the adaptive search. Add --tuningSearch adaptive.")
    measurer.prepare()
    if settings != measurer.settings:  # each output has been given its loss, which also judges the inherited rows
        settings = measurer.settings
        rows = _inherited_rows(settings, earlier.imported, prior)
    plan = plan_search(settings, measurer.knobs, measurer.prepared.knob_list.default_space)
    check_size(settings, plan)
    header = writing.make_header(
        folder.cache, settings, plan.space, plan.expression, measurer.prepared, measurer.fingerprint()
    )
    if earlier.imported:
        _check_tuner_version(earlier.imported.header.tuner_version, measurer.knobs.version)
        header = structs.replace(header, notes=header.notes + earlier.imported.header.notes)
        for note in header.notes:
            progress.note(note)
    if earlier.is_finished:
        progress.note(f"The earlier sweep is set aside as {folder.set_aside()}.")
    history = writing.create(folder.cache, header, rows)
    if settings.load_engine:  # no header holds this flag, and the gate must know that the default is what it judges
        history.adjust(settings)
    return history, plan.space


def _inherited_rows(settings: Settings, imported: History | None, prior: Prior | None) -> list[Row]:
    """They are stored in the new cache, so that resuming does not depend on the old ones."""
    rows: list[Row] = []
    if imported:
        rows += trtexec.continued_rows(imported, settings)
    if prior:
        rows.append(prior)
    if settings.warm_start:
        rows.append(_warm_start_row(settings.warm_start, settings))
    return rows


def _check_tuner_version(then: str, now: str) -> None:
    if then and then != now:
        raise TunerError(
            f"trtexec made that cache with tuner version {then}, and this TensorRT has {now}. "
            "Start a new sweep; --warmStart can learn from the old one."
        )


def _warm_start_row(path: Path, settings: Settings) -> Prior:
    earlier = read_cache(path)
    _judge_by_new_rule(earlier, settings)
    results = [earlier.search_result(entry) for entry in earlier.entries.values()]
    if len(results) > MAX_PRIOR_ROUTES:
        results = sorted(results, key=_most_telling_first)[:MAX_PRIOR_ROUTES]
    stored = [(str(Route(route.changes)), ratio, share) for route, ratio, share in results]
    return Prior(baseline=str(earlier.baseline), results=stored)


def _judge_by_new_rule(earlier: History, settings: Settings) -> None:
    """Make its losses shares of the new ε, where the old records can be judged by that."""
    own = earlier.settings
    if settings.accuracy_threshold is None:
        return
    if settings.accuracy_function and not own.accuracy_function:
        return
    under_new_rule = replace(
        own,
        accuracy_algorithm=settings.accuracy_algorithm,
        accuracy_threshold=settings.accuracy_threshold,
        accuracy_over=settings.accuracy_over,
        accuracy_function=settings.accuracy_function,
    )
    earlier.adjust(under_new_rule)
    try:
        earlier.check_recorded()
    except TunerError:
        earlier.adjust(own)


def _most_telling_first(result: SearchResult) -> tuple[bool, bool, float]:
    """The default, then the routes that pass, fastest first."""
    route, ratio, share = result
    return bool(route.changes), share > 1, ratio or math.inf
