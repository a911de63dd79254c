"""Operators whose products lie inside a larger node. Each kind has rewrites of its own, and regions of its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from tuner.graph.constants import Constant, Constants
from tuner.graph.editor import attribute
from tuner.precision.operators import Operator

RUNTIME_DOMAIN = "com.microsoft"
INT8_ARITHMETIC = 4
"""The accuracy level at which `MatMulNBits` rounds each block of its input to int8. The others compute in float."""
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_ATTENTION_BIAS = 5
"""The position of the first input of `Attention` that `QAttention` lacks."""


@dataclass(frozen=True, eq=False)
class Lstm(Operator):
    """Both weights are directions × gates × inputs."""

    recurrence: Constant

    @property
    def family(self) -> str:
        return "lstm"

    @property
    def size(self) -> int:
        return math.prod(self.weight.shape) + math.prod(self.recurrence.shape)

    @property
    def channels(self) -> tuple[int, int]:
        directions, gates, inputs = self.weight.shape
        return inputs, directions * gates

    @property
    def multiplications_per_row(self) -> int:
        return self.size


class FusedAttention(Operator):
    """ONNX Runtime's `Attention`, with one matrix for the query, the key and the value."""

    @property
    def family(self) -> str:
        return "fused_attention"


class PackedProduct(Operator):
    """A `MatMulNBits` that computes in float."""

    @property
    def family(self) -> str:
        return "matmul_nbits"

    @property
    def size(self) -> int:
        return math.prod(self.channels)

    @property
    def channels(self) -> tuple[int, int]:
        return attribute(self.node, "K"), attribute(self.node, "N")


def enclosed_operators(model: ir.Model, constants: Constants) -> list[Operator]:
    """In the order in which they run, the main graph's first."""
    operators = []
    for graph in model.graphs():
        for node in graph:
            reader = _READERS.get((node.domain, node.op_type))
            if not reader or node.inputs[0] in constants:
                continue
            operator = reader(node, constants, graph is not model.graph)
            if operator:
                operators.append(operator)
    return operators


def has_int8_kernel(attention: ir.Node) -> bool:
    """Whether `QAttention` can do all that this `Attention` does."""
    sizes = set(attribute(attention, "qkv_hidden_sizes", ()))
    is_special = attribute(attention, "do_rotary") or attribute(attention, "past_present_share_buffer")
    return len(sizes) < 2 and not is_special and not any(attention.inputs[_ATTENTION_BIAS:])


def _lstm(node: ir.Node, constants: Constants, is_nested: bool) -> Operator | None:
    weight = constants.get(node.inputs[1])
    recurrence = constants.get(node.inputs[2])
    # ONNX Runtime runs no LSTM whose batch comes first.
    if not weight or not recurrence or weight.dtype not in _FLOATS or attribute(node, "layout"):
        return None
    return Lstm(node, weight, None, is_nested, recurrence)


def _attention(node: ir.Node, constants: Constants, is_nested: bool) -> Operator | None:
    weight = constants.get(node.inputs[1])
    if not weight or weight.dtype not in _FLOATS or not has_int8_kernel(node):
        return None
    return FusedAttention(node, weight, None, is_nested)


def _packed_product(node: ir.Node, constants: Constants, is_nested: bool) -> Operator | None:
    weight = constants.get(node.inputs[1])
    if not weight or attribute(node, "accuracy_level") == INT8_ARITHMETIC:
        return None
    return PackedProduct(node, weight, None, is_nested)


_READERS: dict[tuple[str, str], Callable[[ir.Node, Constants, bool], Operator | None]] = {
    ("", "LSTM"): _lstm,
    (RUNTIME_DOMAIN, "Attention"): _attention,
    (RUNTIME_DOMAIN, "MatMulNBits"): _packed_product,
}
