"""Comparing two engines layer by layer. Layers' own names differ between builds, so ONNX nodes tie them together."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tuner.backends.protocol import Layer

PROFILED_RUNS = 10
MAX_CHANGES = 30
_MAX_NAMED_NODES = 8
_NO_NODE = ""
"""Stands for the node of each layer that the compiler added."""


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


@dataclass
class _Place:
    """Each engine's layers over one set of nodes."""

    before: list[Layer] = field(default_factory=list)
    after: list[Layer] = field(default_factory=list)


def compare(default: Sequence[Layer], winner: Sequence[Layer]) -> tuple[LayerChange, ...]:
    """Those that changed the time most come first."""
    alike: dict[tuple[str, str], list[_Place]] = defaultdict(list)
    for place in _places(default, winner):
        before = _describe(place.before)
        after = _describe(place.after)
        if before != after:
            alike[before, after].append(place)
    changes = [_change(before, after, places) for (before, after), places in alike.items()]
    changes.sort(key=_changed_ms, reverse=True)
    return tuple(changes[:MAX_CHANGES])


def _change(before: str, after: str, places: Sequence[_Place]) -> LayerChange:
    every = _Place()
    for place in places:
        every.before += place.before
        every.after += place.after
    nodes: dict[str, None] = {}
    for layer in every.before or every.after:
        nodes.update(dict.fromkeys(layer.nodes))
    named = tuple(nodes)[:_MAX_NAMED_NODES]
    return LayerChange(before, after, len(places), named, _total_ms(every.before), _total_ms(every.after))


def _changed_ms(change: LayerChange) -> float:
    return abs((change.before_ms or 0) - (change.after_ms or 0))


def _places(default: Sequence[Layer], winner: Sequence[Layer]) -> list[_Place]:
    """Each engine's layers over the smallest sets of nodes that no layer of either crosses."""
    from scipy.cluster.hierarchy import DisjointSet

    joined = DisjointSet([_NO_NODE])
    for layer in (*default, *winner):
        for node in layer.nodes:
            joined.add(node)
            joined.merge(layer.nodes[0], node)
    places: dict[str, _Place] = defaultdict(_Place)
    for layer in default:
        places[joined[_first_node(layer)]].before.append(layer)
    for layer in winner:
        places[joined[_first_node(layer)]].after.append(layer)
    return list(places.values())


def _first_node(layer: Layer) -> str:
    return next(iter(layer.nodes), _NO_NODE)


def _describe(layers: Sequence[Layer]) -> str:
    if not layers:
        return "nothing"
    counts = Counter(map(_kind, layers))
    terms = []
    for kind, count in sorted(counts.items()):
        if count > 1:
            terms.append(f"{count} {kind}")
        else:
            terms.append(kind)
    return " + ".join(terms)


def _kind(layer: Layer) -> str:
    if layer.tactic:
        return f"{layer.kind} ({layer.tactic})"
    return layer.kind


def _total_ms(layers: Sequence[Layer]) -> float | None:
    total = 0.0
    for layer in layers:
        if layer.time_ms is None:
            return None
        total += layer.time_ms
    return float(f"{total:.4g}")
