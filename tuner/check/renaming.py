"""Following a route's precision regions to the names that they have in a new export of the model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from routes.route import Route
from tuner.precision.region import Region, changed_since_version_1, current_names
from tuner.store.route_file import RouteFile

_TERM = re.compile(r"(?<!\S)(-[^\s=]+)(=(?:\[[^\]]*\]|\S*))")


def follow(recorded: RouteFile, regions: Sequence[Region]) -> tuple[RouteFile, list[str], list[str]]:
    """The route under today's names, notes on what has changed, and the route's regions that are gone.

    A region with no match keeps its name, unless no region has that name or it now belongs to another of the route's.
    """
    found = current_names(recorded.regions, regions)
    renamed = {old: new for old, new in found.items() if new and new != old}
    notes = [f"{old} is now called {new}: it has the same operators in the same place." for old, new in renamed.items()]
    free = {region.name for region in regions}.difference(found.values())
    lost = [old for old, new in found.items() if new is None and old not in free]
    gone = [old for old in lost if old in recorded.route]
    notes += [
        f"{old} no longer has the structure that was recorded, and is checked as it is now."
        for old, new in found.items()
        if new is None and old in free and old in recorded.route
    ]
    if not recorded.revision and (changed := changed_since_version_1(recorded.route, regions)):
        notes.append(f"{', '.join(changed)} now makes another graph than it did, and that one is checked.")
    if not renamed:
        return recorded, notes, gone

    displaced = set(lost).intersection(renamed.values())

    def rename(values: Mapping[str, str]) -> dict[str, str]:
        return {renamed.get(name, name): value for name, value in values.items() if name not in displaced}

    def rename_term(term: re.Match[str]) -> str:
        return "" if term[1] in displaced else renamed.get(term[1], term[1]) + term[2]

    default, expression = Route(rename(recorded.default)), recorded.settings.tune_build_routes
    expression = expression and _TERM.sub(rename_term, expression)
    return (
        replace(
            recorded,
            default=default,
            route=default.with_changes(rename(recorded.route)),
            settings=replace(recorded.settings, tune_build_routes=expression),
            regions=rename(recorded.regions),
        ),
        notes,
        gone,
    )
