"""The sum over each node's neighbours in ONNX."""

from collections.abc import Mapping

import numpy as np

from workloads.builder import Builder, Typed
from workloads.graph.layout import CONTRACT, Group, in_node_order
from workloads.graph.structure import Structure
from workloads.protocol import chosen


def neighbour_sum(
    graph: Builder, structure: Structure, width: int, groups: list[Group], route: Mapping[str, str]
) -> str:
    if not groups:
        messages = graph.op("Gather", "features", graph.constant(structure.sources, np.int32))
        targets = graph.constant(structure.targets()[:, None], np.int32)
        places = graph.op("Expand", targets, graph.constant([structure.edges, width]))
        return graph.op("ScatterElements", graph.filled(0, (structure.nodes, width)), places, messages, reduction="add")
    zeros = np.zeros((1, width))
    features = graph.op("Concat", "features", graph.constant(zeros, np.float32), axis=0)

    def piece_sum(body: Builder, neighbours: str, piece: int) -> str:
        messages = body.op("Gather", features, neighbours)
        if chosen(CONTRACT, route) == "matmul":
            return body.op("MatMul", body.constant(np.ones(piece), np.float32), messages)
        return body.reduce("Sum", messages, 1)

    def group_sum(group: Group) -> str:
        table, real = group.tables(structure)
        table = np.where(real, table, structure.nodes)  # Padding reads the row of zeros.
        if group.steps == 1:
            return piece_sum(graph, graph.constant(table[0], np.int32), group.piece)
        shape, pieces = (group.rows_a_step, width), [graph.slices(table.astype(np.int32))]

        def step(body: Builder, carried: list[str], piece: list[str]) -> list[Typed]:
            part = piece_sum(body, piece[0], group.piece)
            return [Typed(body.op("Add", carried[0], part) if carried else part, np.float32, shape)]

        totals = [] if group.whole_rows else [Typed(graph.filled(0, shape), np.float32, shape)]
        return graph.reshape(graph.loop(group.steps, totals, step, pieces)[0], -1, width)

    return in_node_order(graph, groups, structure.nodes, group_sum, zeros)
