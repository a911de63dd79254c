"""The operators on which the samples compute nothing, as in a branch that none takes. No check sees their loss."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from tuner.precision import names
from tuner.precision.region import Region


def checked_parts(name: str, regions: Mapping[str, Region], unchecked: Container[str]) -> list[str]:
    """The region, or else the largest of its parts, that hold none of these nodes."""
    region = regions[name]
    if not any(node in unchecked for node in region.nodes):
        return [name]
    found = []
    for part in region.parts:
        if regions[part].formats:
            found += checked_parts(part, regions, unchecked)
    return found


def unchecked_notes(reasons: Mapping[str, str], offered: Iterable[Region]) -> list[str]:
    """`reasons` says why for each such node. `offered` are the regions that have a knob."""
    convertible = {node for region in offered for node in region.nodes}
    nodes_by_remark = defaultdict(list)
    for node, reason in reasons.items():
        if node in convertible:
            nodes_by_remark[f"Where a route converts these, their loss is not checked, as {reason}"].append(node)
        else:
            nodes_by_remark[f"The search leaves these in float, as {reason}"].append(node)
    notes = []
    for remark, nodes in nodes_by_remark.items():
        notes.append(f"{remark}: {names.first_few(nodes)}. Add samples that use them.")
    return notes
