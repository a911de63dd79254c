"""The engine's step: the row and column sums of `exp(alpha[i] + beta[j] - cost[i, j])`, all in units of eta.

Less the marginals, these sums are the gradient of the entropic dual.
"""

from collections.abc import Mapping

import numpy as np
import onnx

from workloads.builder import Builder, Typed
from workloads.protocol import chosen, formulation_knob

PASSES = formulation_knob(
    "passes", "fused|multi|tiled", "fused", "One Exp for both sums; a log-sum-exp for each; or fused, in tiles of rows."
)
TILE = formulation_knob("tile", "16|32|64|128|256", "64", "Rows in a tile (tiled).")
CONTRACT = formulation_knob("contract", "reduce|matmul", "reduce", "The operator that sums (fused, tiled).")
KNOBS = (PASSES, TILE, CONTRACT)

_NO_MASS = -1e30


def sums_graph(rows: int, columns: int, route: Mapping[str, str]) -> onnx.ModelProto:
    """`(cost[rows, columns], alpha[rows], beta[columns]) -> (row_sums, column_sums)`."""
    graph = Builder()
    for name, shape in (("cost", [rows, columns]), ("alpha", [rows]), ("beta", [columns])):
        graph.input(name, np.float32, shape)
    passes, matmul = chosen(PASSES, route), chosen(CONTRACT, route) == "matmul"
    if passes == "multi":
        row_sums, column_sums = _log_sum_exps(graph)
    elif passes == "fused":
        row_sums, column_sums = _fused(graph, "cost", "alpha", (rows, columns), matmul)
    else:
        row_sums, column_sums = _tiled(graph, rows, columns, min(rows, int(chosen(TILE, route))), matmul)
    graph.output("row_sums", Typed(row_sums, np.float32, [rows]))
    graph.output("column_sums", Typed(column_sums, np.float32, [columns]))
    return graph.model("transport")


def _log_sum_exps(graph: Builder) -> tuple[str, str]:
    def one_pass(own: str, other: str, axis: int) -> str:
        return graph.op("Exp", graph.op("Add", own, graph.reduce("LogSumExp", graph.op("Sub", other, "cost"), axis)))

    return one_pass("alpha", "beta", 1), one_pass("beta", graph.reshape("alpha", -1, 1), 0)


def _fused(body: Builder, cost: str, alpha: str, shape: tuple[int, int], matmul: bool) -> tuple[str, str]:
    plan = body.op("Exp", body.op("Add", body.op("Sub", "beta", cost), body.reshape(alpha, -1, 1)))
    if not matmul:
        return body.reduce("Sum", plan, 1), body.reduce("Sum", plan, 0)
    down, across = (body.constant(np.ones(size), np.float32) for size in shape)
    return body.op("MatMul", plan, across), body.op("MatMul", down, plan)


def _tiled(graph: Builder, rows: int, columns: int, tile: int, matmul: bool) -> tuple[str, str]:
    tiles = -(-rows // tile)
    # The last tile is filled up with copies of the last row, which an alpha far below zero leaves without mass.
    places = np.minimum(np.arange(tiles * tile), rows - 1).reshape(tiles, tile)
    filler = graph.constant(np.full(tile, _NO_MASS), np.float32)
    alphas = graph.op("Slice", graph.op("Concat", "alpha", filler, axis=0), *map(graph.constant, ([0], [tiles * tile])))
    total = Typed(graph.filled(0, [columns]), np.float32, [columns])

    def step(body: Builder, carried: list[str], sliced: list[str]) -> list[Typed]:
        across, down = _fused(body, body.op("Gather", "cost", sliced[0]), sliced[1], (tile, columns), matmul)
        return [total.renamed(body.op("Add", carried[0], down)), Typed(across, np.float32, [tile])]

    sliced = [
        Typed(graph.constant(places, np.int32), np.int32, [tile]),
        Typed(graph.reshape(alphas, tiles, tile), np.float32, [tile]),
    ]
    column_sums, stacked = graph.loop(tiles, [total], step, sliced)
    return graph.op("Slice", graph.reshape(stacked, -1), graph.constant([0]), graph.constant([rows])), column_sums
