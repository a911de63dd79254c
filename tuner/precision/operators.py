"""The heavy operators: convolutions and matrix products with fixed weights."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Array, Constant, Constants
from tuner.graph.editor import attribute, operand, standard_type

PRODUCTS = ("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose")
RECURRENT = ("GRU", "LSTM", "RNN")
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_QUANTISED = ("MatMulInteger", "MatMulNBits", "ConvInteger", "QLinear", "QGemm", "DynamicQuantizeMatMul")
_IS_QUANTISED = "already quantised"


@dataclass(frozen=True, eq=False)
class Operator:
    """A node whose second input is its weight."""

    node: ir.Node
    weight: Constant
    bias: Constant | None
    is_nested: bool
    """Whether it lies in a branch or a loop."""

    @property
    def name(self) -> str:
        return str(self.node.name)

    @property
    def data(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type.startswith("Conv")

    @property
    def is_matrix(self) -> bool:
        """Whether it is a product with one matrix, and not with a stack of them."""
        return len(self.weight.shape) == 2

    @property
    def size(self) -> int:
        return math.prod(self.weight.shape)

    @property
    def output_axis(self) -> int:
        """The weight's axis of output channels."""
        if self.is_convolution:
            return int(self.node.op_type == "ConvTranspose")
        return 0 if attribute(self.node, "transB") else len(self.weight.shape) - 1

    @property
    def channels(self) -> tuple[int, int]:
        """How many it reads and how many it writes, in all its groups."""
        shape, groups = self.weight.shape, attribute(self.node, "group", 1)
        if self.node.op_type == "ConvTranspose":
            return shape[0], shape[1] * groups
        return (shape[1] * groups, shape[0]) if self.output_axis == 0 else (shape[-2], shape[-1])

    def matrix(self) -> Array:
        """A product's weight in float32, as inputs by outputs, with a Gemm's transpose and factor folded in."""
        weight = self.weight.read() if self.output_axis else self.weight.read().T
        return np.asarray(weight, np.float32) * np.float32(attribute(self.node, "alpha", 1))


def heavy_operators(model: ir.Model, constants: Constants) -> list[Operator]:
    """In the order in which they run, the main graph's first."""
    nodes = [node for graph in model.graphs() for node in graph if standard_type(node) in PRODUCTS]
    found = (_operator(node, constants, node.graph is not model.graph) for node in nodes)
    return [operator for operator in found if isinstance(operator, Operator)]


def why_none(model: ir.Model, constants: Constants) -> str:
    """What each operator is that might have been heavy."""
    reasons = Counter[tuple[str, str]]()
    for node in model.graph.all_nodes():
        if standard_type(node) in PRODUCTS:
            found = _operator(node, constants, False)
            is_heavy = isinstance(found, Operator)
            reasons[node.op_type, "that no format here converts" if is_heavy else str(found)] += 1
        elif node.op_type.startswith(_QUANTISED):
            reasons[node.op_type, _IS_QUANTISED] += 1
        elif node.op_type in RECURRENT or (node.domain and any(map(constants.__contains__, node.inputs))):
            reasons[node.op_type, "whose products lie inside the operator"] += 1
    listed = ", ".join(f"{count} {kind} {reason}" for (kind, reason), count in reasons.most_common(4))
    return f"it has only {listed}" if listed else "it has no matrix product and no convolution"


def _operator(node: ir.Node, constants: Constants, is_nested: bool) -> Operator | str:
    """Or why it is none."""
    data, weight_value, bias_value = (*node.inputs, None, None, None)[:3]
    if not data or (data in constants) == (weight_value in constants):
        return "of constants alone" if data in constants else "whose weights depend on the inputs or on a branch"
    source = data.producer()
    while source and source.op_type == "Cast":
        source = operand(source, 0).producer()
    if source and source.op_type == "DequantizeLinear" and data not in constants:
        return _IS_QUANTISED
    if data in constants or node.op_type == "Einsum" or attribute(node, "transA"):
        return "that cannot be written as rows times weights"
    if not (weight := constants.get(weight_value)):
        return "whose weights pass through an operator that ONNX cannot evaluate"
    if weight.dtype not in _FLOATS:
        return f"in {weight.dtype.numpy().name}, where float32, float16 or bfloat16 is needed"
    operator = Operator(node, weight, constants.get(bias_value), is_nested)
    if 0 in weight.shape or len(weight.shape) < 2 + operator.is_convolution:
        return "whose weights are empty or lack an axis"
    if operator.is_convolution and bias_value and not operator.bias:
        return "whose bias is computed from the inputs"
    return operator
