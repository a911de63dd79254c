"""The engine's step: advance the row of best values by a batch of items.

For each item, `row'[c] = max(row[c], row[c - weight] + value)`. Rows are never negative, so a shift may fill with 0.
"""

from collections.abc import Callable, Mapping

import numpy as np
import onnx
from numpy.typing import DTypeLike

from workloads.builder import Builder, Typed
from workloads.knapsack.batch import BATCH
from workloads.protocol import chosen, formulation_knob

SHIFT = formulation_knob("shift", "gather|elements|sentinel|pad|slice", "gather", "How the row moves by a weight.")
CONTROL = formulation_knob("control", "loop|scan", "loop", "The operator that repeats over the items.")
UNROLL = formulation_knob("unroll", "1|2|4", "1", "Items in each trip.")
KNOBS = (SHIFT, CONTROL, UNROLL)


def step_graph(width: int, dtype: DTypeLike, route: Mapping[str, str], every_row: bool = False) -> onnx.ModelProto:
    """`(row[width], weights[BATCH], values[BATCH]) -> next_row`; weights are at most `width`.

    With `every_row`, `rows[BATCH, width]` also gives the row after each item, for the full table.
    """
    shift, unroll = _SHIFTS[chosen(SHIFT, route)], int(chosen(UNROLL, route))
    trips = BATCH // unroll
    graph = Builder()
    start = Typed(graph.input("row", dtype, [width]), dtype, [width])
    items = [
        Typed(graph.reshape(graph.input(name, kind, [BATCH]), trips, unroll, 1), kind, [unroll, 1])
        for name, kind in (("weights", np.int32), ("values", dtype))
    ]

    def step(body: Builder, state: list[str], slices: list[str]) -> list[Typed]:
        rows = [state[0]]
        for place in range(unroll):
            weight, value = (body.op("Gather", tensor, body.constant(place)) for tensor in slices)
            gained = start.renamed(body.op("Add", rows[-1], value))
            rows.append(_larger(body, rows[-1], shift(body, gained, weight), dtype))
        stacked = [Typed(body.op("Concat", *rows[1:], axis=0), dtype, [unroll * width])] if every_row else []
        return [start.renamed(rows[-1]), *stacked]

    looped = chosen(CONTROL, route) == "loop"
    results = graph.loop(trips, [start], step, items) if looped else graph.scan([start], step, items)
    graph.output("next_row", start.renamed(results[0]))
    if every_row:
        graph.output("rows", Typed(graph.reshape(results[1], BATCH, width), dtype, [BATCH, width]))
    return graph.model("knapsack")


def _larger(body: Builder, left: str, right: str, dtype: DTypeLike) -> str:
    if np.dtype(dtype) == np.int32:
        return body.op("Max", left, right)
    # On int64, ONNX Runtime 1.23's Max takes 0 for larger than 2**31.
    return body.op("Where", body.op("Less", left, right), right, left)


def _clamped(kind: str) -> Callable[[Builder, Typed, str], str]:
    def shift(body: Builder, row: Typed, weight: str) -> str:
        places = body.op("Sub", body.constant(np.arange(row.shape[0]), np.int32), weight)
        zero = body.constant(0, np.int32)
        moved = body.op(kind, row.name, body.op("Max", places, zero))
        return body.op("Where", body.op("Less", places, zero), body.constant(0, row.dtype), moved)

    return shift


def _after_zeros(body: Builder, row: Typed) -> str:
    return body.op("Concat", body.constant(np.zeros(row.shape), row.dtype), row.name, axis=0)


def _sentinel(body: Builder, row: Typed, weight: str) -> str:
    (width,) = row.shape
    places = body.op("Sub", body.constant(np.arange(width, 2 * width), np.int32), weight)
    return body.op("Gather", _after_zeros(body, row), places)


def _pad(body: Builder, row: Typed, weight: str) -> str:
    # A negative pad cuts as much from the end.
    pads = body.op("Mul", body.op("Cast", weight, to=onnx.TensorProto.INT64), body.constant([1, -1]))
    return body.op("Pad", row.name, pads)


def _slice(body: Builder, row: Typed, weight: str) -> str:
    (width,) = row.shape
    start, end = (body.op("Sub", body.constant([edge], np.int32), weight) for edge in (width, 2 * width))
    return body.op("Slice", _after_zeros(body, row), start, end)


_SHIFTS: dict[str, Callable[[Builder, Typed, str], str]] = {
    "gather": _clamped("Gather"),
    "elements": _clamped("GatherElements"),
    "sentinel": _sentinel,
    "pad": _pad,
    "slice": _slice,
}
