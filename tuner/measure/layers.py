"""Comparing two engines layer by layer. Layers' own names differ between builds, so ONNX nodes tie them together."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from tuner.backends.protocol import Layer

MAX_CHANGES, _MAX_NAMED = 30, 8
REST = "rest"
_BLOCKS = 12


@dataclass(frozen=True)
class LayerChange:
    """Places where the winner's layers differ from the default's in one way, as in every block of a transformer."""

    before: str
    after: str
    places: int
    nodes: tuple[str, ...]
    """The first few ONNX nodes there. Empty for the layers that the compiler adds."""
    before_ms: float | None
    after_ms: float | None
    """As the profiler saw them."""


def compare(default: Sequence[Layer], winner: Sequence[Layer]) -> tuple[LayerChange, ...]:
    """Those that changed the time most come first."""
    alike: dict[tuple[str, str], list[tuple[list[Layer], list[Layer]]]] = defaultdict(list)
    for before, after in _places(default, winner):
        if (key := (_describe(before), _describe(after)))[0] != key[1]:
            alike[key].append((before, after))
    changes = []
    for (was, now), places in alike.items():
        before, after = ([layer for place in places for layer in place[side]] for side in (0, 1))
        nodes = tuple(dict.fromkeys(node for layer in before or after for node in layer.nodes))
        changes.append(LayerChange(was, now, len(places), nodes[:_MAX_NAMED], _total(before), _total(after)))
    return tuple(sorted(changes, key=lambda each: -abs((each.before_ms or 0) - (each.after_ms or 0)))[:MAX_CHANGES])


def partition(nodes: Sequence[str], regions: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The part of each node: its precision region where those are searched, or else one of a dozen runs of nodes.

    The light nodes between two operators of one region are converted or fused with them, so they count with it.
    """
    if regions:
        part_of = dict.fromkeys(nodes, REST) | {node: name for name, members in regions.items() for node in members}
        heavy = [at for at, node in enumerate(nodes) if part_of[node] != REST]
        for first, last in pairwise(heavy):
            if part_of[nodes[first]] == part_of[nodes[last]]:
                part_of.update(dict.fromkeys(nodes[first:last], part_of[nodes[first]]))
        return part_of
    return {node: f"block{at * _BLOCKS // len(nodes)}" for at, node in enumerate(nodes)}


def shares_by_part(layers: Sequence[Layer], part_of: Mapping[str, str]) -> dict[str, float]:
    """Each part's share of the time. A layer with no known node counts with the next, whose input it prepares."""
    times: dict[str, float] = defaultdict(float)
    parts: list[str] = []
    pending = 0.0
    for layer in layers:
        pending += layer.time_ms or 0.0
        if known := [part_of[node] for node in layer.nodes if node in part_of]:
            parts = [part for part in dict.fromkeys(known) if part != REST] or [REST]
            for part in parts:
                times[part] += pending / len(parts)
            pending = 0.0
    for part in parts:
        times[part] += pending / len(parts)
    total = sum(times.values())
    return {part: time / total for part, time in times.items()} if total else {}


def _places(default: Sequence[Layer], winner: Sequence[Layer]) -> list[tuple[list[Layer], list[Layer]]]:
    """Each engine's layers over the smallest sets of nodes that no layer of either crosses."""
    from scipy.cluster.hierarchy import DisjointSet

    layers = [*default, *winner]
    joined = DisjointSet(["", *(node for layer in layers for node in layer.nodes)])
    for layer in layers:
        for node in layer.nodes[1:]:
            joined.merge(layer.nodes[0], node)
    places: dict[str, tuple[list[Layer], list[Layer]]] = defaultdict(lambda: ([], []))
    for side, engine in enumerate((default, winner)):
        for layer in engine:
            places[joined[layer.nodes[0] if layer.nodes else ""]][side].append(layer)
    return list(places.values())


def _describe(layers: Sequence[Layer]) -> str:
    kinds = Counter(f"{layer.kind} ({layer.tactic})" if layer.tactic else layer.kind for layer in layers)
    return " + ".join(f"{count} {kind}" if count > 1 else kind for kind, count in sorted(kinds.items())) or "nothing"


def _total(layers: Sequence[Layer]) -> float | None:
    times = [layer.time_ms for layer in layers if layer.time_ms is not None]
    return float(f"{sum(times):.4g}") if len(times) == len(layers) else None
