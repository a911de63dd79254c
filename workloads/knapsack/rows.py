"""Rows of the dynamic programme, computed in NumPy or by an engine."""

from collections.abc import Iterator, Mapping

import numpy as np

from workloads.knapsack.batch import BATCH, batch_inputs
from workloads.protocol import Array, Runner, RunnerFactory

MAX_WIDTH = 2**24
# Less work than this is over before a back end has started and built an engine.
_MIN_ENGINE_CELLS = 2**31
# An engine always takes a whole batch. On a very wide row, filling one up costs far more than the few real items.
_MAX_FILLER_CELLS = 2**22


def advance(row: Array, weight: int, value: int) -> None:
    """Let `row` take one more item, in place."""
    if weight < len(row):
        np.maximum(row[weight:], row[: len(row) - weight] + value, out=row[weight:])


class Rows:
    """Computes rows with at most one engine. Without a factory, NumPy computes them all."""

    def __init__(self, factory: RunnerFactory | None = None, route: Mapping[str, str] | None = None) -> None:
        self._factory, self._route = factory, route or {}
        self._engine: Runner | None = None
        self._width = 0

    def cheapest(self, weights: Array, losses: Array, slack: int, limit: int) -> Array:
        """For each exact weight up to `limit`, `slack + 1` less the least loss that adds up to it, or else 0.

        `losses` must ascend. Each item then reads only as far as the last entry that can still pay for it.
        """
        row, reach = np.zeros(limit + 1, losses.dtype), 0
        row[0] = slack + 1
        for batch in _batches(len(weights)):
            sizes, prices = weights[batch].tolist(), losses[batch].tolist()
            reach = int(np.flatnonzero(row[: reach + 1] > prices[0])[-1]) if reach else 0
            part = row[: reach + sum(sizes) + 1]
            if engine := self._engine_for(part, len(weights) - batch.start, len(row)):
                padded = np.pad(part, (0, self._width - len(part)))
                part[:] = engine(batch_inputs(padded, weights[batch], -losses[batch]))["next_row"][: len(part)]
                reach = len(part) - 1
                continue
            for weight, loss in zip(sizes, prices, strict=True):
                reach += weight
                advance(row[: reach + 1], weight, -loss)
        return row

    def table(self, first: Array, weights: Array, values: Array) -> Array:
        """The row `first`, and the row after each item."""
        table = np.zeros((len(weights) + 1, len(first)), first.dtype)
        table[0] = first
        if self._factory is None or first.dtype.hasobject or (BATCH - len(weights)) * len(first) > _MAX_FILLER_CELLS:
            for item, (weight, value) in enumerate(zip(weights.tolist(), values.tolist(), strict=True), 1):
                table[item] = table[item - 1]
                advance(table[item], weight, value)
            return table
        engine = self._build(self._factory, len(first), first.dtype, every_row=True)
        for batch in _batches(len(weights)):
            rows = engine(batch_inputs(table[batch.start], weights[batch], values[batch]))["rows"]
            table[1:][batch] = rows[: batch.stop - batch.start]
        return table

    def _engine_for(self, part: Array, items_left: int, full_width: int) -> Runner | None:
        """The engine has one width, so it takes only the batches that nearly fill it."""
        width = self._width or full_width
        if self._factory is None or part.dtype.hasobject or items_left < BATCH or not 0.75 * width < len(part) <= width:
            return None
        if self._engine is None and items_left * width >= _MIN_ENGINE_CELLS:
            self._engine, self._width = self._build(self._factory, width, part.dtype, every_row=False), width
        return self._engine

    def _build(self, factory: RunnerFactory, width: int, dtype: np.dtype[np.generic], every_row: bool) -> Runner:
        from workloads.knapsack.formulations import step_graph  # Most solves need no engine, and so no ONNX.

        return factory(step_graph(width, dtype, self._route, every_row))


def _batches(count: int) -> Iterator[slice]:
    return (slice(start, min(start + BATCH, count)) for start in range(0, count, BATCH))
