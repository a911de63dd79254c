"""The knobs that lay a graph out in dense tensors, and the groups of nodes that they lead to."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from workloads.builder import Builder
from workloads.errors import WorkloadError
from workloads.graph.structure import Structure
from workloads.memory import GIB, require_memory
from workloads.protocol import Array, chosen, formulation_knob

LAYOUT = formulation_knob(
    "layout",
    "buckets|heavy|padded|edges|online",
    "buckets",
    "Nodes bucketed by degree; the heaviest 1% apart; all padded alike; an edge list; or buckets in steps.",
)
GROWTH = formulation_knob("growth", "1.25|1.5|2", "2", "The ratio of degrees within a bucket (buckets, online).")
PIECE = formulation_knob("piece", "4|8|16|32", "8", "The size of one step (online).")
CONTRACT = formulation_knob("contract", "reduce|matmul", "reduce", "The operator that sums products.")
KNOBS = (LAYOUT, GROWTH, PIECE, CONTRACT)

# A step holds a piece for this many nodes: enough for an operator to outweigh its call, and few enough for the cache.
_STEP_SHARE, _MAX_STEP_NODES = 0.25, 4096
_MIN_PIECE, _MAX_PARTS = 128, 3
_HEAVY_QUANTILE = 0.99
# Both ONNX's file format and many of the back ends' kernels count in 32 bits.
_MAX_TENSOR = 2 * GIB
_TENSORS_ALIVE = 3
_TABLE_BYTES_A_SLOT = 8


class Group(NamedTuple):
    """Nodes whose rows of neighbours are padded to one length, and read in `steps`.

    A step reads `piece` neighbours of every member or, with `whole_rows`, all the neighbours of an equal share of them.
    """

    members: Array
    steps: int
    piece: int
    whole_rows: bool = False

    @property
    def rows_a_step(self) -> int:
        return len(self.members) // self.steps if self.whole_rows else len(self.members)

    def tables(self, structure: Structure) -> tuple[Array, Array]:
        """The neighbours, and which of them are real, as [steps, rows, piece]."""
        if self.whole_rows:
            table, real = structure.padded(self.members, self.piece)
            return table.reshape(self.steps, -1, self.piece), real.reshape(self.steps, -1, self.piece)
        table, real = structure.padded(self.members, self.steps * self.piece)
        shape = (len(self.members), self.steps, self.piece)
        return table.reshape(shape).swapaxes(0, 1), real.reshape(shape).swapaxes(0, 1)


def plan(structure: Structure, route: Mapping[str, str], row_bytes: int, layers: int) -> list[Group]:
    """The groups, none for an edge list. Nodes without neighbours are in no group."""
    layout, degrees = chosen(LAYOUT, route), structure.degrees
    if layout == "edges":
        _require_fit(layout, structure.edges * row_bytes, structure.edges * layers)
        return []
    bucket_of = np.searchsorted(_degree_limits(layout, degrees, float(chosen(GROWTH, route))), degrees)
    step_slots = int(chosen(PIECE, route)) * min(math.ceil(structure.nodes * _STEP_SHARE), _MAX_STEP_NODES)
    groups = []
    for bucket in np.unique(bucket_of[degrees > 0]):
        members = np.flatnonzero((bucket_of == bucket) & (degrees > 0))
        width = int(degrees[members].max())
        if layout != "online":
            groups.append(Group(members, 1, width))
            continue
        # A bucket that takes several steps anyway is cut by degree, so that its lighter parts need less padding.
        parts = min(_MAX_PARTS, len(members), -(-len(members) * width // step_slots))
        for part in np.array_split(members[np.argsort(degrees[members], kind="stable")], parts):
            groups.append(_in_steps(part, int(degrees[part].max()), step_slots))
    at_once = [group.rows_a_step * group.piece for group in groups]
    slots = sum(count * group.steps for count, group in zip(at_once, groups, strict=True))
    _require_fit(layout, max(at_once) * row_bytes, slots * layers)
    return groups


def in_node_order(
    graph: Builder, groups: list[Group], nodes: int, compute: Callable[[Group], str], zeros: Array
) -> str:
    """Join the groups' results along the last axis but one. `zeros` is the result of a node in no group."""
    members = np.concatenate([group.members for group in groups])
    places = np.full(nodes, len(members))
    places[members] = np.arange(len(members))
    axis = zeros.ndim - 2
    joined = graph.op("Concat", *map(compute, groups), graph.constant(zeros, np.float32), axis=axis)
    return graph.op("Gather", joined, graph.constant(places, np.int32), axis=axis)


def _in_steps(members: Array, width: int, slots: int) -> Group:
    """Carrying a row's state from step to step pays only over a long piece, so short rows are taken whole."""
    steps = -(-len(members) * width // slots)
    if steps == 1 or width // steps >= _MIN_PIECE:
        return Group(members, steps, -(-width // steps))
    tile = -(-len(members) // steps)
    steps = -(-len(members) // tile)
    return Group(np.pad(members, (0, steps * tile - len(members)), "edge"), steps, width, whole_rows=True)


def _degree_limits(layout: str, degrees: Array, growth: float) -> list[float]:
    if layout == "padded":
        return []
    if layout == "heavy":
        return [float(np.quantile(degrees, _HEAVY_QUANTILE))]
    limits, largest = [1.0], degrees.max()
    while limits[-1] < largest:
        limits.append(float(np.ceil(limits[-1] * growth)))
    return limits


def _require_fit(layout: str, gathered_bytes: int, slots: int) -> None:
    table_bytes = slots * _TABLE_BYTES_A_SLOT
    largest = max(gathered_bytes, table_bytes)
    what = f"{LAYOUT.name}={layout}"
    fix = "Use a smaller graph or narrower features." if layout == "online" else f"Use {LAYOUT.name}=online."
    if largest >= _MAX_TENSOR:
        raise WorkloadError(f"{what} does not fit: it needs {largest / GIB:,.1f} GiB in one piece, over 2 GiB. {fix}")
    require_memory(_TENSORS_ALIVE * (gathered_bytes + table_bytes), what, fix)
