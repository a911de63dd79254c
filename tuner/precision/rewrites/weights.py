"""Weights alone in a narrow type, as TensorRT takes them."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.graph.constants import Array
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.rewrites.half import InHalf, is_wide_matrix, set_matrix
from tuner.precision.rewrites.scales import as_scale, largest, per_channel, quantise

_MIN_BLOCK = 16
"""Below this, the fp16 scales would add over a quarter to 4-bit weights."""


@dataclass(frozen=True)
class Weights(InHalf):
    """DQ on the weight of each matrix product."""

    block: int | None = None
    """Inputs that share a scale, halved until it divides them. With None, there is a scale for each output."""
    scheme = Scheme.WEIGHTS

    def takes(self, operator: Operator) -> bool:
        if self.block and operator.channels[0] % _MIN_BLOCK:
            return False
        return is_wide_matrix(operator)

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        types = self.to_half(network, chosen, chosen)
        for node in chosen:
            matrix = network.operators[node].matrix()
            if self.block:
                block = math.gcd(self.block, len(matrix))
                values, scale = self._in_blocks(matrix, block, types[node])
                layout = {"axis": 0, "block_size": block}
            else:
                values, scale = per_channel(matrix, 1, self.element, types[node])
                layout = {"axis": 1}
            weight = network.add(node, "DequantizeLinear", network.constant(values), network.constant(scale), **layout)
            set_matrix(node, weight)

    def _in_blocks(self, matrix: Array, block: int, scale_type: ir.DataType) -> tuple[Array, Array]:
        blocks = matrix.reshape(-1, block, matrix.shape[1])
        scale = as_scale(np.abs(blocks).max(1) / largest(self.element), scale_type)
        values = quantise(blocks, scale[:, None], self.element)
        return values.reshape(matrix.shape), scale
