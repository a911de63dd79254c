"""Embedding tables in a narrow type. That saves no time, since only the rows that are looked up are ever read."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.rewrites import packed
from tuner.precision.rewrites.base import Rewrite
from tuner.precision.rewrites.evened import WEIGHTS_AT_ONCE, Rounded
from tuner.precision.tables import Table, replace_lookup


@dataclass(frozen=True)
class Lookup(Rewrite):
    """A `Gather` of the rounded rows, which are then scaled back."""

    block: int | None = None
    """The most weights that share a scale. With None, there is a scale for each row."""
    scheme = Scheme.LOOKUP
    kind = Table

    def takes(self, operator: Operator) -> bool:
        return True

    def bits_read(self, operator: Operator) -> float:
        return packed.bits_per_weight(operator.channels[1], self.element.bitwidth, self._block_of(operator))

    def objections(self, network: Network, nodes: Collection[ir.Node]) -> dict[ir.Node, str]:
        # Such a row would be ruined, whether or not a sample looks it up.
        reasons = {}
        for node in nodes:
            if not np.isfinite(network.all_operators[node].weight.read()).all():
                reasons[node] = "their table holds an infinity or a NaN"
        return reasons

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        for node in chosen:
            table = network.all_operators[node]
            rounded = Rounded(*network.once((self, table.name), partial(self._round, table)))
            replace_lookup(network, table, partial(packed.looked_up, network, table, rounded, self.element.bitwidth))

    def _round(self, table: Operator) -> Rounded:
        rows = table.weight.read()
        step = math.ceil(WEIGHTS_AT_ONCE / rows.shape[1])
        slices = []
        for start in range(0, len(rows), step):
            some = rows[start : start + step].astype(np.float32)
            slices.append(packed.pack(some, self.element.bitwidth, self._block_of(table)))
        return packed.join(slices)

    def _block_of(self, table: Operator) -> int:
        if self.block is None:
            return table.channels[1]
        return packed.smallest_block(table.channels[1], self.element.bitwidth, self.block)
