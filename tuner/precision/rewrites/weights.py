"""Weights alone in a narrow type, as TensorRT takes them."""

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


@dataclass(frozen=True)
class Weights(InHalf):
    """DQ on the weight of each matrix product."""

    block: int | None = None
    """Inputs that share a scale, halved until it divides them. With None, there is a scale for each output."""
    scheme = Scheme.WEIGHTS

    def takes(self, operator: Operator) -> bool:
        return is_wide_matrix(operator) and not (self.block and operator.channels[0] % _MIN_BLOCK)

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        type_of = self.to_half(network, chosen, chosen)
        for node in chosen:
            matrix = network.operators[node].matrix()
            if self.block:
                block = int(np.gcd(self.block, len(matrix)))
                stored, layout = self._in_blocks(matrix, block, type_of(node)), {"axis": 0, "block_size": block}
            else:
                stored, layout = per_channel(matrix, 1, self.element, type_of(node)), {"axis": 1}
            set_matrix(node, network.add(node, "DequantizeLinear", *map(network.constant, stored), **layout))

    def _in_blocks(self, matrix: Array, block: int, scale_type: ir.DataType) -> tuple[Array, Array]:
        blocks = matrix.reshape(-1, block, matrix.shape[1])
        scale = as_scale(np.abs(blocks).max(1) / largest(self.element), scale_type)
        return quantise(blocks, scale[:, None], self.element).reshape(matrix.shape), scale
