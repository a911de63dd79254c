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
_MAX_SHOWN_REASONS = 4


@dataclass(frozen=True, eq=False)
class Operator:
    """A product or a convolution, whose second input is its weight. Each other kind of heavy node is a subclass."""

    node: ir.Node
    weight: Constant
    bias: Constant | None
    is_nested: bool
    """Whether it lies in a branch or a loop."""

    @property
    def name(self) -> str:
        return str(self.node.name)

    @property
    def family(self) -> str:
        """Operators of another kind are cut apart from the rest, into regions of this name."""
        return ""

    @property
    def data(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def result(self) -> ir.Value:
        """The first that the node does not leave out."""
        return next((value for value in self.node.outputs if value.name), self.node.outputs[0])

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
    def weights_read(self) -> int:
        """For one row or position."""
        return self.size

    @property
    def output_axis(self) -> int:
        """The weight's axis of output channels."""
        if self.is_convolution:
            return int(self.node.op_type == "ConvTranspose")
        if attribute(self.node, "transB"):
            return 0
        return len(self.weight.shape) - 1

    @property
    def channels(self) -> tuple[int, int]:
        """How many it reads and how many it writes, in all its groups."""
        shape = self.weight.shape
        groups = attribute(self.node, "group", 1)
        if self.node.op_type == "ConvTranspose":
            return shape[0], shape[1] * groups
        if self.output_axis == 0:
            return shape[1] * groups, shape[0]
        return shape[-2], shape[-1]

    @property
    def multiplications_per_row(self) -> int:
        """Not for a convolution."""
        return math.prod(self.channels)

    def matrix(self, step: int = 1) -> Array:
        """A product's weight in float32, as inputs by outputs, with a Gemm's transpose and factor folded in.

        With a `step`, only one column in so many.
        """
        weight = self.weight.read()
        if self.output_axis == 0:
            weight = weight.T
        return np.asarray(weight[..., ::step], np.float32) * np.float32(attribute(self.node, "alpha", 1))


def heavy_operators(model: ir.Model, constants: Constants) -> list[Operator]:
    """In the order in which they run, the main graph's first."""
    operators = []
    for graph in model.graphs():
        for node in graph:
            if standard_type(node) not in PRODUCTS or _why_not_heavy(node, constants):
                continue
            weight = constants.get(node.inputs[1])
            assert weight
            operators.append(Operator(node, weight, constants.get(_bias(node)), is_nested=graph is not model.graph))
    return operators


def why_none(model: ir.Model, constants: Constants) -> str:
    """What each operator is that might have been heavy."""
    reasons = Counter[str]()
    for node in model.graph.all_nodes():
        is_custom_with_weights = node.domain and any(value in constants for value in node.inputs)
        if standard_type(node) in PRODUCTS:
            reason = _why_not_heavy(node, constants) or "that no format here converts"
        elif node.op_type.startswith(_QUANTISED):
            reason = _IS_QUANTISED
        elif node.op_type in RECURRENT or is_custom_with_weights:
            reason = "whose products lie inside the operator"
        else:
            continue
        reasons[f"{node.op_type} {reason}"] += 1
    if not reasons:
        return "it has no matrix product and no convolution"
    listed = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common(_MAX_SHOWN_REASONS))
    return f"it has only {listed}"


def _why_not_heavy(node: ir.Node, constants: Constants) -> str | None:
    data, weight_value = (*node.inputs, None, None)[:2]
    if data in constants and weight_value in constants:
        return "of constants alone"
    if not data or (data not in constants and weight_value not in constants):
        return "whose weights depend on the inputs or on a branch"
    if data not in constants and _is_dequantised(data):
        return _IS_QUANTISED
    if data in constants or node.op_type == "Einsum" or attribute(node, "transA"):
        return "that cannot be written as rows times weights"
    weight = constants.get(weight_value)
    if not weight:
        return "whose weights pass through an operator that ONNX cannot evaluate"
    if weight.dtype not in _FLOATS:
        return f"in {weight.dtype.numpy().name}, where float32, float16 or bfloat16 is needed"
    is_convolution = node.op_type.startswith("Conv")
    least_rank = 3 if is_convolution else 2
    if 0 in weight.shape or len(weight.shape) < least_rank:
        return "whose weights are empty or lack an axis"
    if is_convolution and _bias(node) and not constants.get(_bias(node)):
        return "whose bias is computed from the inputs"
    return None


def _is_dequantised(value: ir.Value) -> bool:
    source = value.producer()
    while source and source.op_type == "Cast":
        source = operand(source, 0).producer()
    return source is not None and source.op_type == "DequantizeLinear"


def _bias(node: ir.Node) -> ir.Value | None:
    return node.inputs[2] if len(node.inputs) > 2 else None
