"""GATv2 and dot-product attention in ONNX. Inside the graph, heads come first: [heads, nodes, channels]."""

from collections.abc import Mapping

import numpy as np

from workloads.builder import Builder, Typed
from workloads.graph.layers import SLOPE
from workloads.graph.layout import CONTRACT, Group, in_node_order
from workloads.graph.structure import Structure
from workloads.protocol import chosen

# No finite score is lower. Padding repeats a real neighbour and comes last, so a row's largest score is always finite.
_MASKED = -np.inf


class Attention:
    """One layer's nodes, added to a graph that already has the layer's inputs."""

    def __init__(
        self, graph: Builder, layer: str, structure: Structure, shape: tuple[int, ...], route: Mapping[str, str]
    ) -> None:
        self._graph, self._structure = graph, structure
        _, self._heads, self._channels = shape
        self._additive = layer == "gatv2"
        self._matmul = chosen(CONTRACT, route) == "matmul"
        if self._additive:
            self._own, self._keys = self._swap_heads("target"), self._swap_heads("source")
            self._values = self._keys
            vector = (self._channels, 1) if self._matmul else (1, self._channels)
            self._vector = graph.reshape("attention", self._heads, 1, *vector)
        else:
            scaled = graph.op("Mul", "query", graph.constant(self._channels**-0.5, np.float32))
            self._own, self._keys, self._values = map(self._swap_heads, (scaled, "key", "value"))

    def output(self, groups: list[Group]) -> str:
        if not groups:
            return self._swap_heads(self._edge_list())
        zeros = np.zeros((self._heads, 1, self._channels))
        return self._swap_heads(in_node_order(self._graph, groups, self._structure.nodes, self._group, zeros))

    def _swap_heads(self, tensor: str) -> str:
        return self._graph.op("Transpose", tensor, perm=[1, 0, 2])

    def _scores(self, body: Builder, own: str, neighbours: str) -> tuple[str, str]:
        """For `own` [H, n, 1, D] and `neighbours` [n, w]: the scores [H, n, w] and the messages [H, n, w, D]."""
        keys = body.op("Gather", self._keys, neighbours, axis=1)
        if self._additive:
            left, right, messages = body.op("LeakyRelu", body.op("Add", own, keys), alpha=SLOPE), self._vector, keys
        else:
            left, messages = keys, body.op("Gather", self._values, neighbours, axis=1)
            right = body.reshape(own, 0, 0, self._channels, 1) if self._matmul else own
        if self._matmul:
            return body.reshape(body.op("MatMul", left, right), 0, 0, -1), messages
        return body.reduce("Sum", body.op("Mul", left, right), 3), messages

    def _weighted_sum(self, body: Builder, weights: str, messages: str) -> str:
        if self._matmul:
            return body.reshape(body.op("MatMul", body.reshape(weights, 0, 0, 1, -1), messages), 0, 0, -1)
        return body.reduce("Sum", body.op("Mul", body.reshape(weights, 0, 0, -1, 1), messages), 2)

    def _group(self, group: Group) -> str:
        graph = self._graph
        table, real = group.tables(self._structure)
        bias = np.where(real, np.float32(0), np.float32(_MASKED))
        members = group.members.astype(np.int32).reshape(-1, group.rows_a_step, 1)
        if group.steps == 1:
            constants = [graph.constant(array[0], array.dtype) for array in (members, table, bias)]
            return self._whole_rows(graph, *constants)
        if not group.whole_rows:
            own = graph.op("Gather", self._own, graph.constant(members[0], np.int32), axis=1)
            return self._online(group, own, [graph.slices(table), graph.slices(bias)])

        def step(body: Builder, carried: list[str], tile: list[str]) -> list[Typed]:
            return [Typed(self._whole_rows(body, *tile), np.float32, (self._heads, group.rows_a_step, self._channels))]

        [stacked] = graph.loop(group.steps, [], step, [graph.slices(array) for array in (members, table, bias)])
        return graph.reshape(graph.op("Transpose", stacked, perm=[1, 0, 2, 3]), self._heads, -1, self._channels)

    def _whole_rows(self, body: Builder, members: str, neighbours: str, bias: str) -> str:
        scores, messages = self._scores(body, body.op("Gather", self._own, members, axis=1), neighbours)
        return self._weighted_sum(body, body.op("Softmax", body.op("Add", scores, bias), axis=2), messages)

    def _online(self, group: Group, own: str, pieces: list[Typed]) -> str:
        """Carry each row's largest score, and its sums of weights and of messages scaled to that score."""
        graph, rows = self._graph, (self._heads, len(group.members))
        state = [
            Typed(graph.filled(start, (*rows, width)), np.float32, (*rows, width))
            for start, width in ((_MASKED, 1), (0, 1), (0, self._channels))
        ]

        def step(body: Builder, carried: list[str], piece: list[str]) -> list[Typed]:
            peak, total, weighted = carried
            scores, messages = self._scores(body, own, piece[0])
            scores = body.op("Add", scores, piece[1])
            new_peak = body.op("Max", peak, body.reduce("Max", scores, 2, keep=True))
            rescale, weights = (body.op("Exp", body.op("Sub", tensor, new_peak)) for tensor in (peak, scores))
            total = body.op("Add", body.op("Mul", total, rescale), body.reduce("Sum", weights, 2, keep=True))
            weighted = body.op("Add", body.op("Mul", weighted, rescale), self._weighted_sum(body, weights, messages))
            return [old.renamed(new) for old, new in zip(state, (new_peak, total, weighted), strict=True)]

        _, total, weighted = graph.loop(group.steps, state, step, pieces)
        return graph.op("Div", weighted, total)

    def _edge_list(self) -> str:
        graph, nodes, edges = self._graph, self._structure.nodes, self._structure.edges
        targets = graph.constant(self._structure.targets()[:, None], np.int32)
        own = graph.op("Gather", self._own, targets, axis=1)
        scores, messages = self._scores(graph, own, graph.constant(self._structure.sources[:, None], np.int32))

        def gathered_by_target(per_edge: str, width: int, start: float, reduction: str) -> str:
            into = graph.filled(start, (self._heads, nodes, width))
            places = graph.op("Expand", targets, graph.constant([self._heads, edges, width]))
            return graph.op("ScatterElements", into, places, per_edge, axis=1, reduction=reduction)

        peaks = graph.op("Gather", gathered_by_target(scores, 1, _MASKED, "max"), graph.reshape(targets, -1), axis=1)
        weights = graph.op("Exp", graph.op("Sub", scores, peaks))
        weighted = graph.op("Mul", weights, graph.reshape(messages, 0, 0, -1))
        # A row's largest weight is 1, so this floor touches only the nodes without neighbours.
        totals = graph.op("Max", gathered_by_target(weights, 1, 0, "add"), graph.constant(1, np.float32))
        return graph.op("Div", gathered_by_target(weighted, self._channels, 0, "add"), totals)
