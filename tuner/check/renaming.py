"""Following a route's precision regions to the names that they have in a new export, or in a new release."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from routes.expression_edits import rename_knobs
from routes.route import Route
from tuner.precision.region import Region
from tuner.store.region_names import Names, current_names, renamed_route
from tuner.store.route_file import RouteFile


@dataclass(frozen=True)
class Followed:
    """A route file under today's names."""

    recorded: RouteFile
    is_renamed: bool
    new_names: list[str]
    notes: list[str]
    gone: list[str]
    """The route's regions that the model no longer has."""


def follow(recorded: RouteFile, regions: Sequence[Region], successors: Names) -> Followed:
    """A signature decides first, and then `successors`, which says what an earlier release's names held.

    A region with no match keeps its name, unless no region has that name or it now belongs to another of the route's.
    """
    found = {old: new for old, new in successors.items() if new != (old,)}
    for old, new in current_names(recorded.regions, regions).items():
        if new:
            found[old] = (new,)
    renamed = {old: new for old, new in found.items() if new != (old,)}
    notes = [_renaming_note(old, new) for old, new in renamed.items()]

    taken = {name for names in found.values() for name in names}
    free = {region.name for region in regions} - taken
    gone = []
    for old in recorded.regions:
        if old in found:
            continue
        if old in taken:
            renamed[old] = ()
        if old in recorded.route and old in free:
            notes.append(f"{old} no longer has the structure that was recorded, and is checked as it is now.")
        elif old in recorded.route:
            gone.append(old)
    if renamed:
        recorded = _rename(recorded, renamed)
    return Followed(recorded, bool(renamed), sorted(taken), notes, gone)


def _renaming_note(old: str, new: tuple[str, ...]) -> str:
    if not new:
        return f"The operators of {old} now stay in float."
    if len(new) == 1:
        return f"{old} is now called {new[0]}: it has the same operators in the same place."
    return f"The operators of {old} are now in {', '.join(new)}."


def _rename(recorded: RouteFile, names: Names) -> RouteFile:
    default = Route(renamed_route(recorded.default, names))
    route = default.with_changes(renamed_route(recorded.route, names))
    settings = recorded.settings
    if settings.tune_build_routes:
        settings = replace(settings, tune_build_routes=rename_knobs(settings.tune_build_routes, names) or None)
    regions = renamed_route(recorded.regions, names)
    return replace(recorded, default=default, route=route, settings=settings, regions=regions)
