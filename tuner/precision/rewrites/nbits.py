"""Weights alone in a narrow type, through ONNX Runtime's `MatMulNBits`."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.graph.constants import Array
from tuner.precision.enclosed import INT8_ARITHMETIC
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.rewrites import packed
from tuner.precision.rewrites.evened import EvenedProduct, Rounded
from tuner.precision.rewrites.rounding_error import Grid


@dataclass(frozen=True)
class MatMulNBits(EvenedProduct):
    """Symmetric weights, with a scale for each block of inputs to each output."""

    block: int
    """The longest. A shorter one is taken where it needs fewer bytes, as it does where it divides the inputs."""
    scheme = Scheme.MATMUL_NBITS

    def takes(self, operator: Operator) -> bool:
        return operator.is_matrix

    def bits_read(self, operator: Operator) -> float:
        return packed.bits_per_weight(operator.channels[0], self.element.bitwidth, self._block_of(operator))

    def grid(self, operator: Operator) -> Grid:
        return Grid(per_row=True, block=self._block_of(operator), weight_bits=self.element.bitwidth)

    def round(self, operator: Operator, columns: Array) -> Rounded:
        return packed.pack(columns.T, self.element.bitwidth, self._block_of(operator))

    def join(self, slices: Sequence[Rounded]) -> Rounded:
        return packed.join(slices)

    def multiply(self, network: Network, operator: Operator, data: ir.Value, matrix: Rounded) -> ir.Value:
        inputs, outputs = operator.channels
        return network.add(
            operator.node,
            "com.microsoft.MatMulNBits",
            data,
            network.constant(matrix.values),
            network.constant(matrix.scales),
            accuracy_level=INT8_ARITHMETIC,
            K=inputs,
            N=outputs,
            bits=self.element.bitwidth,
            block_size=self._block_of(operator),
        )

    def columns(self, network: Network, table: Operator, matrix: Rounded) -> ir.Value:
        return packed.looked_up(network, table, matrix, self.element.bitwidth)

    def _block_of(self, operator: Operator) -> int:
        return packed.smallest_block(operator.channels[0], self.element.bitwidth, self.block)
