"""Finding today's precision regions for the ones that a stored file names."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from tuner.precision.region import Region

Names = Mapping[str, tuple[str, ...]]
"""For each stored name, the knobs that take its place."""


def signatures_of(names: Collection[str], regions: Iterable[Region]) -> dict[str, str]:
    """What to store with these names, so that their regions can be found under any other."""
    return {region.name: region.signature for region in regions if region.name in names}


def current_names(signatures: Mapping[str, str], regions: Sequence[Region]) -> dict[str, str | None]:
    """For each stored name and signature, the region that has the signature now, or None where there is none."""
    found: dict[str, str | None] = {}
    for name, signature in signatures.items():
        matches = [region.name for region in regions if region.signature == signature]
        if name in matches:
            found[name] = name
        else:
            found[name] = next(iter(matches), None)
    return found


def regions_within(nodes: Iterable[str], regions: Sequence[Region]) -> tuple[str, ...]:
    """The fewest regions that hold as many of these nodes as can be held, and no other node."""
    left = set(nodes)
    chosen = set()
    for region in sorted(regions, key=_largest_first):
        if region.nodes and left.issuperset(region.nodes):
            left.difference_update(region.nodes)
            chosen.add(region.name)
    return tuple(region.name for region in regions if region.name in chosen)


def renamed_route(route: Mapping[str, str], names: Names) -> dict[str, str]:
    """Knobs that are not in `names` stay."""
    renamed: dict[str, str] = {}
    width: dict[str, int] = {}
    for old, value in route.items():
        successors = names.get(old, (old,))
        for new in successors:
            # A part overrules the region that holds it.
            if new not in width or len(successors) <= width[new]:
                renamed[new] = value
                width[new] = len(successors)
    return renamed


def _largest_first(region: Region) -> tuple[int, bool]:
    return -len(region.nodes), not region.is_listed
