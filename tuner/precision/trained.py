"""Operators that read Q/DQ from training, or from another tool. Only what lies around them can still be converted."""

import onnx_ir as ir

from tuner.graph.constants import Constants
from tuner.graph.editor import attribute, operand, standard_type
from tuner.precision.operators import Operator

_KINDS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Prequantised(Operator):
    """A product or a convolution whose input comes from a DequantizeLinear."""

    @property
    def family(self) -> str:
        return "quantised"


def prequantised_operators(model: ir.Model, constants: Constants) -> list[Prequantised]:
    """In the order in which they run, the main graph's first."""
    operators = []
    for graph in model.graphs():
        for node in graph:
            if standard_type(node) not in _KINDS or attribute(node, "transA"):
                continue
            source = operand(node, 0).producer()
            if not source or standard_type(source) != "DequantizeLinear" or node.inputs[0] in constants:
                continue
            weight = constants.get(node.inputs[1])
            if weight and len(weight.shape) > 1 and 0 not in weight.shape:
                operators.append(Prequantised(node, weight, None, is_nested=graph is not model.graph))
    return operators
