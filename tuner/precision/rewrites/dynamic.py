"""Dynamic quantisation of matrix products."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.graph.constants import Array
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.rewrites.evened import EvenedProduct, Rounded
from tuner.precision.rewrites.rounding_error import Grid
from tuner.precision.rewrites.scales import by_column

_MIN_PEAK = 1e-20
"""So that a row of zeros is not divided by zero."""


@dataclass(frozen=True)
class Dynamic(EvenedProduct):
    """The pattern that ONNX Runtime's `quantize_dynamic` writes and its optimisers fuse."""

    per_token: bool = False
    """Divide each row by its own peak first, so that one large token does not take the steps of all the others."""
    scheme = Scheme.DYNAMIC

    def takes(self, operator: Operator) -> bool:
        return not operator.is_convolution

    def grid(self, operator: Operator) -> Grid:
        return Grid(per_row=self.per_token)

    def round(self, operator: Operator, columns: Array) -> Rounded:
        return Rounded(*by_column(columns, self.has_wide_sums))

    def join(self, slices: Sequence[Rounded]) -> Rounded:
        values, scales = zip(*slices, strict=True)
        return Rounded(np.concatenate(values, axis=-1), np.concatenate(scales))

    def multiply(self, network: Network, operator: Operator, data: ir.Value, matrix: Rounded) -> ir.Value:
        add = partial(network.add, operator.node)
        if not self.per_token:
            return _integer_product(network, operator.node, data, matrix)
        peaks = network.reduce(operator.node, "ReduceMax", add("Abs", data), [-1], keep=1)
        peaks = add("Max", peaks, network.constant(_MIN_PEAK, np.float32))
        product = _integer_product(network, operator.node, add("Div", data, peaks), matrix)
        return add("Mul", product, peaks)

    def columns(self, network: Network, table: Operator, matrix: Rounded) -> ir.Value:
        add = partial(network.add, table.node)
        # The runtime transposes once, as it opens the file.
        values = add("Gather", add("Transpose", network.constant(matrix.values)), table.data)
        scales = add("Gather", network.reshape(table.node, network.constant(matrix.scales), [-1, 1]), table.data)
        return add("Mul", add("Cast", values, to=ir.DataType.FLOAT), scales)


def _integer_product(network: Network, node: ir.Node, data: ir.Value, matrix: Rounded) -> ir.Value:
    add = partial(network.add, node)
    weight_values = network.constant(matrix.values)
    weight_scale = network.constant(matrix.scales)
    quantiser = add("DynamicQuantizeLinear", data, outputs=3).producer()
    assert quantiser
    data_values, data_scale, data_zero = quantiser.outputs
    sums = add("MatMulInteger", data_values, weight_values, data_zero)
    return add("Mul", add("Cast", sums, to=ir.DataType.FLOAT), add("Mul", data_scale, weight_scale))
