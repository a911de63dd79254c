"""A graph's edges, sorted by the node that they point to, and padded tables of neighbours cut from them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workloads.protocol import Array


@dataclass(frozen=True)
class Structure:
    """Node `i` hears from `sources[starts[i]:starts[i + 1]]`."""

    starts: Array
    sources: Array

    @classmethod
    def from_edges(cls, sources: Array, targets: Array, nodes: int, both_ways: bool) -> Structure:
        """An edge that is given twice counts once."""
        sources, targets = sources.astype(np.int64), targets.astype(np.int64)
        keys = targets * nodes + sources
        keys = np.sort(np.concatenate([keys, sources * nodes + targets]) if both_ways else keys)
        keys = keys[np.diff(keys, prepend=-1) > 0]
        return cls(np.searchsorted(keys, np.arange(nodes + 1) * nodes), (keys % nodes).astype(np.int32))

    @property
    def nodes(self) -> int:
        return len(self.starts) - 1

    @property
    def edges(self) -> int:
        return len(self.sources)

    @cached_property
    def degrees(self) -> Array:
        return np.diff(self.starts)

    def targets(self) -> Array:
        return np.repeat(np.arange(self.nodes, dtype=np.int32), self.degrees)

    def neighbours(self, node: int) -> Array:
        return self.sources[self.starts[node] : self.starts[node + 1]]

    def padded(self, members: Array, width: int) -> tuple[Array, Array]:
        """A table [members, width] of neighbours, and where it is real. Padding repeats a row's last neighbour."""
        places, degrees = np.arange(width), self.degrees[members, None]
        return self.sources[self.starts[members, None] + np.minimum(places, degrees - 1)], places < degrees


def generate(nodes: int, edges: int, random: np.random.Generator) -> Structure:
    """An undirected graph with a few hubs, a long tail of light nodes, and one node in a hundred isolated."""
    popularity = np.arange(1, nodes + 1) ** -0.6
    popularity[-max(1, nodes // 100) :] = 0
    ends = random.choice(nodes, (2, edges), p=random.permutation(popularity / popularity.sum()))
    return Structure.from_edges(ends[0], ends[1], nodes, both_ways=True)
