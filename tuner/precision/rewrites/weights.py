"""Weights alone in a narrow type, as TensorRT takes them."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.graph.constants import Array
from tuner.graph.editor import operand, standard_type
from tuner.precision.attention import find_attentions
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
        at_risk = _would_be_widened(network, chosen)
        types = self.to_half(network, chosen, chosen)
        for node in at_risk:
            _multiply_as_rows(network, network.operators[node])
        for node in chosen:
            operator = network.operators[node]
            key = (self, operator.name, types[node])
            values, scale = network.once(key, partial(self._rounded, operator, types[node]))
            layout = {"axis": 1}
            if self.block:
                layout = {"axis": 0, "block_size": len(values) // len(scale)}
            weight = network.add(node, "DequantizeLinear", network.constant(values), network.constant(scale), **layout)
            set_matrix(node, weight)

    def _rounded(self, operator: Operator, scale_type: ir.DataType) -> tuple[Array, Array]:
        matrix = operator.matrix()
        if not self.block:
            return per_channel(matrix, 1, self.element, scale_type)
        blocks = matrix.reshape(-1, math.gcd(self.block, len(matrix)), matrix.shape[1])
        scale = as_scale(np.abs(blocks).max(1) / largest(self.element), scale_type)
        values = quantise(blocks, scale[:, None], self.element)
        return values.reshape(matrix.shape), scale


def _would_be_widened(network: Network, chosen: Collection[ir.Node]) -> list[ir.Node]:
    """The products whose whole weight the compiler would widen on each run, in a kernel apart.

    It does so straight after attention, and to merge a product with one in another format that reads the same tensor.
    """
    attended = {attention.result for attention in find_attentions(network.model.graph)}
    shared = {_before_casts(operand(node, 0)) for node in network.operators if node not in chosen}
    found = []
    for node in chosen:
        data = operand(node, 0)
        if node.op_type == "MatMul" and (data in attended or _before_casts(data) in shared):
            found.append(node)
    return found


def _before_casts(value: ir.Value) -> ir.Value:
    node = value.producer()
    if node and standard_type(node) == "Cast":
        return _before_casts(operand(node, 0))
    return value


def _multiply_as_rows(network: Network, operator: Operator) -> None:
    """The compiler then keeps the product apart from its neighbours, and its kernel reads the narrow weight."""
    node = operator.node
    add = partial(network.add, node)
    data = operand(node, 0)
    inputs, outputs = operator.channels
    shape = add("Concat", add("Shape", data, end=-1), network.constant([outputs], np.int64), axis=0)
    node.replace_input_with(0, network.reshape(node, data, [-1, inputs]))
    network.replace(node.outputs[0], partial(add, "Reshape", node.outputs[0], shape, allowzero=1))
