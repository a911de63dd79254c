"""Dividing a model into sections, so that a profile can tell the search where the time goes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from tuner.backends.protocol import Layer
from tuner.precision.region import original_node

REST = "rest"
"""The section of the nodes that lie in no searched region."""
_BLOCKS = 12
"""Where no regions are searched. That is about one section for each layer of a common network."""


def partition(nodes: Sequence[str], regions: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The section of each node: its precision region where those are searched, or else one of a dozen runs of nodes."""
    if not regions:
        return {node: f"block{index * _BLOCKS // len(nodes)}" for index, node in enumerate(nodes)}

    section_of = dict.fromkeys(nodes, REST)
    for name, members in regions.items():
        section_of.update(dict.fromkeys(members, name))

    # The light nodes between two operators of one region are converted or fused with them, so they count with it.
    heavy = [index for index, node in enumerate(nodes) if section_of[node] != REST]
    for first, last in pairwise(heavy):
        section = section_of[nodes[first]]
        if section == section_of[nodes[last]]:
            section_of.update(dict.fromkeys(nodes[first:last], section))
    return section_of


def shares_by_section(layers: Sequence[Layer], section_of: Mapping[str, str]) -> dict[str, float]:
    """Each section's share of the time. A layer with no known node counts with the next, whose input it prepares."""
    times: dict[str, float] = defaultdict(float)
    last_sections: list[str] = []
    pending_ms = 0.0
    for layer in layers:
        pending_ms += layer.time_ms or 0.0
        sections = _sections_of(layer, section_of)
        if not sections:
            continue
        for section in sections:
            times[section] += pending_ms / len(sections)
        last_sections = sections
        pending_ms = 0.0
    for section in last_sections:
        times[section] += pending_ms / len(last_sections)

    total = sum(times.values())
    if not total:
        return {}
    return {section: time / total for section, time in times.items()}


def with_original_nodes(layers: Sequence[Layer]) -> list[Layer]:
    """The layers of a converted model, naming the nodes of the user's model whose work they do."""
    renamed = []
    for layer in layers:
        nodes = dict.fromkeys(map(original_node, layer.nodes))
        renamed.append(replace(layer, nodes=tuple(nodes)))
    return renamed


def _sections_of(layer: Layer, section_of: Mapping[str, str]) -> list[str]:
    sections = []
    for node in layer.nodes:
        if node in section_of and section_of[node] not in sections:
            sections.append(section_of[node])
    if REST in sections and len(sections) > 1:
        sections.remove(REST)
    return sections
