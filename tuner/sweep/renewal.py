"""Going on from a cache whose results were measured under other rules.

The sweep is planned again from its own settings, with today's regions. Its trials then guide the search or are measured
again, as `store/migrations/results.py` decides.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from routes import Knobs
from routes.expression import literal_names, matching_knobs
from routes.expression_edits import narrow, rename_knobs
from routes.knobs import Knob
from routes.route import Route
from routes.space import Space
from tuner.backends.families import PRECISION
from tuner.core.progress import Progress
from tuner.measure.service import Measurer
from tuner.precision.region import KEEP, Region
from tuner.settings import Settings
from tuner.store import writing
from tuner.store.history import Entry, History
from tuner.store.migrations.regions import successors
from tuner.store.migrations.results import trusted_entries, without_own_changes
from tuner.store.region_names import Names, current_names, regions_within, renamed_route
from tuner.store.rows import Renewal
from tuner.sweep.existing_cache import check_fingerprint
from tuner.sweep.space import Plan, check_size, plan_search


def renew(settings: Settings, history: History, measurer: Measurer[Settings], progress: Progress) -> Space:
    """Prepare the measurer, append the renewal, and give the space to search from now on."""
    measurer.require(history.header.fingerprint)
    measurer.prepare()
    check_fingerprint(history, without_own_changes(history, measurer.fingerprint()), whole=True)

    names = _todays_names(history, measurer)
    plan = _plan_again(settings, history, measurer, names, progress)
    check_size(settings, plan)
    header = writing.make_header(
        history.path, settings, plan.space, plan.expression, measurer.prepared, measurer.fingerprint()
    )

    carried = []
    for entry in trusted_entries(history, plan.space.baseline, len(measurer.mix)):
        if _within(plan.space, entry.route.changes) == entry.route.changes:
            carried.append(entry)
    waiting = _to_measure_again(history, carried, names, plan.space, measurer.prepared.regions)
    numbers = tuple(entry.trial.iter for entry in carried)
    writing.append(history, Renewal(header=header, carried=numbers, waiting=waiting))
    progress.note(
        "Another release measured this sweep, under other rules for losses and precision. The default and the "
        f"finalists are measured again, and so are the routes whose results no longer hold ({len(waiting)})."
    )
    return plan.space


def _todays_names(history: History, measurer: Measurer[Settings]) -> Names:
    """A signature decides first, and then what is known of the release that gave the name."""
    names = successors(history.baseline, history.rules, measurer)
    for old, new in current_names(history.header.regions, measurer.prepared.regions).items():
        if new:
            names[old] = (new,)
    return names


def _plan_again(
    settings: Settings, history: History, measurer: Measurer[Settings], names: Names, progress: Progress
) -> Plan:
    typed = _typed_names(settings.expression, names, measurer.knobs)
    if typed:
        # Some regions are knobs only once they are named.
        measurer.prepare(new for now in typed.values() for new in now)

    # A knob that has been added since is no part of this sweep.
    knobs = Knobs(knob for name, knob in measurer.knobs.items() if _may_search(history, name))
    default_space = measurer.prepared.knob_list.default_space
    searched = {name: values for name, values in default_space.items() if _may_search(history, name)}
    if settings.set_build_route:
        settings = replace(settings, set_build_route=rename_knobs(settings.set_build_route, typed))
    elif settings.tune_build_routes:
        narrowed = narrow(rename_knobs(settings.tune_build_routes, typed), knobs)
        for sentence in narrowed.sentences():
            progress.note(sentence)
        settings = replace(settings, tune_build_routes=narrowed.expression)
    return plan_search(settings, knobs, searched)


def _may_search(history: History, name: str) -> bool:
    return name in history.baseline or name.startswith(PRECISION)


def _typed_names(expression: str, names: Names, knobs: Knobs) -> Names:
    """What takes the place of each name in the user's expression, and of each pattern that matches no knob now."""
    earlier = Knobs(Knob(name, (KEEP,), KEEP, "") for name in names)
    typed = {}
    for written in literal_names(expression):
        if written not in earlier and matching_knobs([written], knobs):
            continue
        matched = matching_knobs([written], earlier)
        now = tuple(new for old in matched for new in names[old])
        if matched and now != (written,):
            typed[written] = now
    return typed


def _to_measure_again(
    history: History, carried: Sequence[Entry], names: Names, space: Space, regions: Sequence[Region]
) -> tuple[str, ...]:
    """Each by its changes from the default. The winner comes first, then those that passed, fastest first."""
    winners = [result.winner for result in history.results if result.verdict != "unconfirmed"]

    def rank(entry: Entry) -> tuple[bool, bool, float]:
        return entry.trial.iter not in winners[-1:], not history.passes(entry), entry.ratio

    known = {space.baseline.with_changes(entry.route.changes) for entry in carried}
    known.add(space.baseline)
    waiting = []
    for entry in sorted(history.entries.values(), key=rank):
        changes = _on_regions_of(space, renamed_route(entry.route.changes, names), regions)
        route = space.baseline.with_changes(_within(space, changes))
        if route not in known:
            known.add(route)
            waiting.append(str(Route(route.changes)))
    return tuple(waiting)


def _on_regions_of(space: Space, changes: Mapping[str, str], regions: Sequence[Region]) -> dict[str, str]:
    """The same formats for the same operators, though the space may split its regions further or less far."""
    by_name = {region.name: region for region in regions}
    searched = [region for region in regions if region.name in space.choices]
    moved = {}
    nodes_in: dict[str, list[str]] = {}
    for name, value in changes.items():
        if name in by_name and name not in space.choices:
            nodes_in.setdefault(value, []).extend(by_name[name].nodes)
        else:
            moved[name] = value
    for value, nodes in nodes_in.items():
        for name in regions_within(nodes, searched):
            moved.setdefault(name, value)
    return moved


def _within(space: Space, changes: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in changes.items() if value in space.choices.get(name, ())}
