"""The heavy operators: convolutions and matrix products with fixed float32 weights."""

import math
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto, NodeProto, TensorProto

from tuner.backends.precision import PrecisionStyle
from tuner.precision.constants import Constant, Constants, scopes
from tuner.precision.graphs import attribute, standard_type


@dataclass(frozen=True)
class Operator:
    node: NodeProto
    weight: Constant
    bias: Constant | None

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


def heavy_operators(model: ModelProto, folder: Path, style: PrecisionStyle) -> list[Operator]:
    """In the order in which they run. Those that are already quantised are left out."""
    found: list[Operator] = []
    for depth, (graph, constants) in enumerate(scopes(model.graph, folder)):
        kinds = _convertible(style, in_subgraph=depth > 0)
        dequantised = {name for node in graph.node if node.op_type == "DequantizeLinear" for name in node.output}
        for node in graph.node:
            if standard_type(node) in kinds and dequantised.isdisjoint(node.input[:2]):
                found += filter(None, [_operator(node, constants)])
    return found


def _convertible(style: PrecisionStyle, in_subgraph: bool) -> tuple[str, ...]:
    # Tensors inside a loop or branch cannot be calibrated, and only dynamic quantisation does without that.
    if style == "onnxruntime":
        return ("MatMul", "Gemm") if in_subgraph else ("MatMul", "Gemm", "Conv")
    return () if in_subgraph else ("MatMul", "Gemm", "Conv", "ConvTranspose")


def _operator(node: NodeProto, constants: Constants) -> Operator | None:
    data, weight_name, bias_name = (*node.input, "", "", "")[:3]
    weight, bias = constants.get(weight_name), constants.get(bias_name)
    if data in constants or weight is None or weight.data_type != TensorProto.FLOAT or 0 in weight.shape:
        return None
    operator = Operator(node, weight, bias)
    if operator.is_convolution:
        return operator if len(weight.shape) > 2 and (bias or not bias_name) else None
    return operator if len(weight.shape) == 2 and not attribute(node, "transA") else None
