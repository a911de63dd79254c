"""Rows of best values by capacity, computed in NumPy or by engines."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from workloads.knapsack.formulations import BATCH, step_graph
from workloads.protocol import Array, Runner, RunnerFactory, Tensors

# An engine has one width, so narrower rows share a few engines. Halves of a capacity fall either side of 0.5.
_NARROWING = 0.6
_MIN_WIDTH = 1024
# An engine always takes a whole batch. On a very wide row, filling one up costs far more than the few real items.
_MAX_FILLER_CELLS = 2**22


def advance(row: Array, weight: int, value: int) -> None:
    """Let `row` take one more item, in place."""
    if weight < len(row):
        np.maximum(row[weight:], row[: len(row) - weight] + value, out=row[weight:])


def batch_inputs(row: Array, weights: Array, values: Array) -> Tensors:
    """Engine inputs for up to BATCH items, filled up with items that change nothing."""
    inputs: Tensors = {"row": row, "weights": np.zeros(BATCH, np.int32), "values": np.zeros(BATCH, row.dtype)}
    inputs["weights"][: len(weights)] = np.minimum(weights, len(row))
    inputs["values"][: len(values)] = values
    return inputs


class HostRows:
    """For small segments, and for values too large for any engine's integers."""

    def last(self, weights: Array, values: Array, capacity: int) -> Array:
        row = np.zeros(capacity + 1, values.dtype)
        for weight, value in zip(weights.tolist(), values.tolist(), strict=True):
            advance(row, weight, value)
        return row

    def table(self, weights: Array, values: Array, capacity: int) -> Array:
        table = np.zeros((len(weights) + 1, capacity + 1), values.dtype)
        for item, (weight, value) in enumerate(zip(weights.tolist(), values.tolist(), strict=True), 1):
            table[item] = table[item - 1]
            advance(table[item], weight, value)
        return table


class EngineRows:
    """Rows from engines, which are built as their widths are met."""

    def __init__(self, factory: RunnerFactory, route: Mapping[str, str], capacity: int) -> None:
        self._factory, self._route, self._widest = factory, route, capacity + 1
        self._engines: dict[int, Runner] = {}

    def last(self, weights: Array, values: Array, capacity: int) -> Array:
        if _is_mostly_filler(len(weights), capacity):
            return HostRows().last(weights, values, capacity)
        width = self._widest
        while (narrower := math.ceil(width * _NARROWING)) > max(capacity, _MIN_WIDTH):
            width = narrower
        if width not in self._engines:
            self._engines[width] = self._factory(step_graph(width, values.dtype, self._route))
        row = np.zeros(width, values.dtype)
        for batch in _batches(len(weights)):
            row = self._engines[width](batch_inputs(row, weights[batch], values[batch]))["next_row"]
        return row[: capacity + 1].copy()

    def table(self, weights: Array, values: Array, capacity: int) -> Array:
        if _is_mostly_filler(len(weights), capacity):
            return HostRows().table(weights, values, capacity)
        engine = self._factory(step_graph(capacity + 1, values.dtype, self._route, every_row=True))
        table = np.zeros((len(weights) + 1, capacity + 1), values.dtype)
        for batch in _batches(len(weights)):
            rows = engine(batch_inputs(table[batch.start], weights[batch], values[batch]))["rows"]
            table[1:][batch] = rows[: batch.stop - batch.start]
        return table


def _is_mostly_filler(items: int, capacity: int) -> bool:
    return (BATCH - items) * capacity > _MAX_FILLER_CELLS


def _batches(count: int) -> Iterator[slice]:
    return (slice(start, min(start + BATCH, count)) for start in range(0, count, BATCH))
