"""Weights alone in a narrow type, through ONNX Runtime's `MatMulNBits`."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.graph.constants import Array
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.products import in_float32
from tuner.precision.rewrites import outliers
from tuner.precision.rewrites.base import Rewrite

_INT8_ARITHMETIC = 4
"""The accuracy level at which the kernel rounds each block of its input to int8. The others compute in float."""


@dataclass(frozen=True)
class MatMulNBits(Rewrite):
    """Symmetric weights, with a scale for each block of inputs to each output."""

    block: int
    scheme = Scheme.MATMUL_NBITS

    def takes(self, operator: Operator) -> bool:
        return operator.is_matrix

    def watch(self, network: Network, calibration: Calibration) -> None:
        outliers.watch(self.operators(network).values(), calibration)

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        for node in chosen:
            operator = network.operators[node]
            multiply = partial(self._product, network, operator)
            in_float32(network, operator, partial(outliers.centred, network, operator, multiply))

    def _product(self, network: Network, operator: Operator, data: ir.Value) -> ir.Value:
        inputs, outputs = operator.channels
        values, scales = self._packed(operator.matrix())
        return network.add(
            operator.node,
            "com.microsoft.MatMulNBits",
            data,
            network.constant(values),
            network.constant(scales),
            accuracy_level=_INT8_ARITHMETIC,
            K=inputs,
            N=outputs,
            bits=self.element.bitwidth,
            block_size=self.block,
        )

    def _packed(self, matrix: Array) -> tuple[Array, Array]:
        inputs, outputs = matrix.shape
        zero = 1 << (self.element.bitwidth - 1)
        padded = np.pad(matrix.T, [(0, 0), (0, -inputs % self.block)])
        blocks = padded.reshape(outputs, -1, self.block)
        # There is one step more below zero than above, so the sign of the scale puts each block's peak there.
        lows = blocks.min(2)
        highs = blocks.max(2)
        scales = np.where(highs > -lows, highs, lows) / np.float32(-zero)
        with np.errstate(invalid="ignore"):
            steps = np.rint(blocks / np.where(scales == 0, 1, scales)[..., None])
            values = (steps.clip(-zero, zero - 1) + zero).astype(np.uint8)
        if self.element.bitwidth == 4:
            # Two to a byte, with the first in the low half.
            values = values[..., ::2] | (values[..., 1::2] << 4)
        return values, scales
