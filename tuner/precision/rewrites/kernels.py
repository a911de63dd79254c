"""Larger operators, handed whole to the kernels in which ONNX Runtime runs their products in int8."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.precision.enclosed import INT8_ARITHMETIC, RUNTIME_DOMAIN, FusedAttention, Lstm, PackedProduct
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.rewrites.base import Rewrite
from tuner.precision.rewrites.qlinear import narrowed, widened
from tuner.precision.rewrites.scales import by_column

_LSTM_INPUTS = 8
_SEQUENCE_LENGTHS = 4
"""The position of LSTM's only input that holds integers."""
_ATTENTION_INPUTS = 5
_ATTENTION_ATTRIBUTES = ("mask_filter_value", "num_heads", "scale", "unidirectional")


class DynamicLstm(Rewrite):
    """`DynamicQuantizeLSTM`, which scales its input on each run and its state on each step."""

    scheme = Scheme.DYNAMIC
    kind = Lstm

    def takes(self, operator: Operator) -> bool:
        return True

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        for node in chosen:
            operator = network.all_operators[node]
            assert isinstance(operator, Lstm)
            inputs = _padded(node, _LSTM_INPUTS)
            for index, value in enumerate(inputs):
                if index != _SEQUENCE_LENGTHS:
                    inputs[index] = _in_float32(network, operator, value)
            for index, weight in ((1, operator.weight), (2, operator.recurrence)):
                directions = np.asarray(weight.read(), np.float32)
                values, scales = zip(*(by_column(each.T, self.has_wide_sums) for each in directions), strict=True)
                inputs[index] = network.constant(np.stack(values))
                inputs += [network.constant(np.stack(scales)), network.constant(np.zeros_like(scales, np.int8))]
            attributes = {name: given.value for name, given in node.attributes.items() if name != "layout"}
            _hand_over(network, operator, "DynamicQuantizeLSTM", inputs, attributes)


class DynamicAttention(Rewrite):
    """`QAttention`, whose projections are in int8 and whose scores stay in float."""

    scheme = Scheme.DYNAMIC
    kind = FusedAttention

    def takes(self, operator: Operator) -> bool:
        return True

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        for node in chosen:
            operator = network.all_operators[node]
            wide = partial(_in_float32, network, operator)
            data, _, bias, mask, past = _padded(node, _ATTENTION_INPUTS)
            values, scales = by_column(operator.matrix(), self.has_wide_sums)
            quantiser = network.add(node, "DynamicQuantizeLinear", wide(data), outputs=3).producer()
            assert quantiser
            data_values, data_scale, data_zero = quantiser.outputs
            zeros = np.zeros(scales.shape)
            bias = wide(bias) or network.constant(zeros, np.float32)
            inputs: list[ir.Value | None] = [data_values, network.constant(values), bias]
            inputs += [data_scale, network.constant(scales), mask, data_zero, network.constant(zeros, np.int8)]
            attributes = {name: given.value for name, given in node.attributes.items() if name in _ATTENTION_ATTRIBUTES}
            _hand_over(network, operator, "QAttention", [*inputs, wide(past)], attributes)


class AccuracyLevel(Rewrite):
    """A `MatMulNBits` keeps its weights, and rounds each block of its input to int8."""

    scheme = Scheme.MATMUL_NBITS
    kind = PackedProduct

    def takes(self, operator: Operator) -> bool:
        return True

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        for node in chosen:
            node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", INT8_ARITHMETIC)


def _padded(node: ir.Node, count: int) -> list[ir.Value | None]:
    return [*node.inputs, *[None] * count][:count]


def _in_float32(network: Network, operator: Operator, value: ir.Value | None) -> ir.Value | None:
    if value is None:
        return None
    return widened(network, operator.node, value, operator.weight.dtype)


def _hand_over(
    network: Network, operator: Operator, kind: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any]
) -> None:
    """Put a kernel that gives float32 in the operator's place."""
    node = operator.node
    kernel = network.add(node, f"{RUNTIME_DOMAIN}.{kind}", *inputs, outputs=len(node.outputs), **attributes).producer()
    assert kernel
    for old, new in zip(node.outputs, kernel.outputs, strict=True):
        if old.name:
            network.replace(old, partial(narrowed, network, node, new, operator.weight.dtype))
