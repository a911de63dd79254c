"""The heavy operators: convolutions and matrix products with fixed float32 weights."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Array, Constant, constant
from tuner.graph.editing import attribute, operand, standard_type


@dataclass(frozen=True, eq=False)
class Operator:
    """A node whose second input is its weight."""

    node: ir.Node
    weight: Constant
    bias: Constant | None
    is_nested: bool
    """Whether it lies in a branch or a loop."""

    @property
    def data(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type.startswith("Conv")

    @property
    def size(self) -> int:
        return math.prod(self.weight.shape)

    @property
    def output_axis(self) -> int:
        """The weight's axis of output channels."""
        return 0 if self.node.op_type == "Conv" or attribute(self.node, "transB") else 1

    def matrix(self) -> Array:
        """A product's weight as inputs by outputs, with a Gemm's transpose and factor folded in."""
        weight = self.weight.read() if self.output_axis == 1 else self.weight.read().T
        return np.asarray(weight * np.float32(attribute(self.node, "alpha", 1)))


def heavy_operators(model: ir.Model, folder: Path) -> list[Operator]:
    """In the order in which they run, the main graph's first. Those that are already quantised are left out."""
    nodes = [node for graph in model.graphs() for node in graph]
    kinds = ("MatMul", "Gemm", "Conv", "ConvTranspose")
    found = (_operator(node, folder, node.graph is not model.graph) for node in nodes if standard_type(node) in kinds)
    return list(filter(None, found))


def _operator(node: ir.Node, folder: Path, is_nested: bool) -> Operator | None:
    data, weight_value, bias_value = (*node.inputs, None, None, None)[:3]
    weight, bias = constant(weight_value, folder), constant(bias_value, folder)
    if not data or constant(data, folder) or not weight or weight.dtype != ir.DataType.FLOAT or 0 in weight.shape:
        return None
    if (source := data.producer()) and source.op_type == "DequantizeLinear":
        return None
    operator = Operator(node, weight, bias, is_nested)
    if operator.is_convolution:
        return operator if len(weight.shape) > 2 and (bias or not bias_value) else None
    return operator if len(weight.shape) == 2 and not attribute(node, "transA") else None
