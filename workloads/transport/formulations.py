"""The engine's step: the row and column sums of `exp(alpha[i] + beta[j] - cost[i, j])`, all in units of eta.

Less the marginals, these sums are the gradient of the entropic dual.
"""

from collections.abc import Mapping

import numpy as np
import onnx

from workloads.builder import Builder, Typed
from workloads.protocol import chosen, formulation_knob

PASSES = formulation_knob(
    "passes",
    "fused|multi|tiled|kernel",
    "fused",
    "One Exp for both sums; a log-sum-exp for each; fused, in tiles of rows; or products with a stored kernel.",
)
TILE = formulation_knob("tile", "16|32|64|128|256", "64", "Rows in a tile (tiled).")
CONTRACT = formulation_knob("contract", "reduce|matmul", "reduce", "The operator that sums (fused, tiled).")
ALPHA = formulation_knob(
    "alpha", "exponent|factor", "exponent", "Add alpha to each exponent, or scale the sums by its Exp (fused, tiled)."
)
KNOBS = (PASSES, TILE, CONTRACT, ALPHA)

_NO_MASS = -1e30


def matrix_name(route: Mapping[str, str]) -> str:
    """The matrix that a formulation reads: `cost`, or `kernel`, which is `exp(-cost)`."""
    return "kernel" if chosen(PASSES, route) == "kernel" else "cost"


def sums_graph(rows: int, columns: int, route: Mapping[str, str], both_matrices: bool = False) -> onnx.ModelProto:
    """`(matrix[rows, columns], alpha[rows], beta[columns]) -> (row_sums, column_sums)`.

    A sweep gives every formulation the same inputs, and so asks for `both_matrices`.
    """
    graph = Builder()
    for name in ("cost", "kernel") if both_matrices else (matrix_name(route),):
        graph.input(name, np.float32, [rows, columns])
    graph.input("alpha", np.float32, [rows])
    graph.input("beta", np.float32, [columns])
    passes = chosen(PASSES, route)
    if passes == "kernel":
        row_sums, column_sums = _products(graph)
    elif passes == "multi":
        row_sums, column_sums = _log_sum_exps(graph)
    elif passes == "fused":
        row_sums, column_sums = _fused(graph, "cost", "alpha", (rows, columns), route)
    else:
        row_sums, column_sums = _tiled(graph, rows, columns, min(rows, int(chosen(TILE, route))), route)
    graph.output("row_sums", Typed(row_sums, np.float32, [rows]))
    graph.output("column_sums", Typed(column_sums, np.float32, [columns]))
    return graph.model("transport")


def _products(graph: Builder) -> tuple[str, str]:
    # With the vector on the right, ONNX Runtime's product is many times slower.
    u, v = (graph.reshape(graph.op("Exp", name), 1, -1) for name in ("alpha", "beta"))
    across, down = graph.op("Gemm", v, "kernel", transB=1), graph.op("Gemm", u, "kernel")
    return graph.reshape(graph.op("Mul", u, across), -1), graph.reshape(graph.op("Mul", v, down), -1)


def _log_sum_exps(graph: Builder) -> tuple[str, str]:
    def one_pass(own: str, other: str, axis: int) -> str:
        return graph.op("Exp", graph.op("Add", own, graph.reduce("LogSumExp", graph.op("Sub", other, "cost"), axis)))

    return one_pass("alpha", "beta", 1), one_pass("beta", graph.reshape("alpha", -1, 1), 0)


def _fused(body: Builder, cost: str, alpha: str, shape: tuple[int, int], route: Mapping[str, str]) -> tuple[str, str]:
    def summed(matrix: str, axis: int) -> str:
        if chosen(CONTRACT, route) == "reduce":
            return body.reduce("Sum", matrix, axis)
        ones = body.constant(np.ones((1, shape[axis])), np.float32)
        return body.reshape(body.op("Gemm", ones, matrix, transB=axis), -1)

    exponents = body.op("Sub", "beta", cost)
    if chosen(ALPHA, route) == "exponent":
        plan = body.op("Exp", body.op("Add", exponents, body.reshape(alpha, -1, 1)))
        return summed(plan, 1), summed(plan, 0)
    # One pass fewer. It overflows sooner, on steps beyond about 88, which the line search then shortens.
    kernel, factors = body.op("Exp", exponents), body.op("Exp", alpha)
    return body.op("Mul", factors, summed(kernel, 1)), body.op("MatMul", factors, kernel)


def _tiled(graph: Builder, rows: int, columns: int, tile: int, route: Mapping[str, str]) -> tuple[str, str]:
    tiles = -(-rows // tile)
    # The last tile is filled up with copies of the last row, which an alpha far below zero leaves without mass.
    places = np.minimum(np.arange(tiles * tile), rows - 1).reshape(tiles, tile)
    filler = graph.constant(np.full(tile, _NO_MASS), np.float32)
    alphas = graph.op("Slice", graph.op("Concat", "alpha", filler, axis=0), *map(graph.constant, ([0], [tiles * tile])))
    total = Typed(graph.filled(0, [columns]), np.float32, [columns])

    def step(body: Builder, carried: list[str], sliced: list[str]) -> list[Typed]:
        across, down = _fused(body, body.op("Gather", "cost", sliced[0]), sliced[1], (tile, columns), route)
        return [total.renamed(body.op("Add", carried[0], down)), Typed(across, np.float32, [tile])]

    sliced = [
        Typed(graph.constant(places, np.int32), np.int32, [tile]),
        Typed(graph.reshape(alphas, tiles, tile), np.float32, [tile]),
    ]
    column_sums, stacked = graph.loop(tiles, [total], step, sliced)
    return graph.op("Slice", graph.reshape(stacked, -1), graph.constant([0]), graph.constant([rows])), column_sums
