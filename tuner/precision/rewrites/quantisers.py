"""A model's own Q/DQ beside fp16. Its integers stay as they are, and its scales take the type of the data."""

import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Array
from tuner.graph.editor import operand, standard_type
from tuner.graph.ir_model import opset
from tuner.precision.network import Network
from tuner.precision.rewrites.scales import as_scale

_HALF_SCALES = 19
"""The first opset in which a scale may be fp16."""
_MAX_SCALE_ERROR = 1 / 256
"""Of the largest scale. The largest int8 value then moves by under half a step."""
_LAYOUT = ("axis", "block_size")


def dequantiser(value: ir.Value) -> ir.Node | None:
    """The DequantizeLinear that gives this tensor, or that gives it but for a Transpose."""
    node = value.producer()
    if node and standard_type(node) == "Transpose":
        node = operand(node, 0).producer()
    if node and standard_type(node) == "DequantizeLinear":
        return node
    return None


def narrow_scale(network: Network, node: ir.Node, element: ir.DataType) -> Array | None:
    """The scale of a Q or a DQ in that type, where that is allowed and keeps the grid."""
    scale = network.constants.get(node.inputs[1])
    if element != ir.DataType.FLOAT16 or opset(network.model) < _HALF_SCALES:
        return None
    if not scale or scale.dtype != ir.DataType.FLOAT:
        return None
    wide = scale.read()
    narrow = as_scale(wide, element)
    if np.abs(narrow - wide).max(initial=0) > _MAX_SCALE_ERROR * wide.max(initial=0):
        return None
    return narrow


def dequantised_to(network: Network, reader: ir.Node, value: ir.Value, element: ir.DataType) -> ir.Value | None:
    """The same integers, dequantised straight into that type. With a cast between, the reader would not get them."""
    node = dequantiser(value)
    if not node:
        return None
    scale = narrow_scale(network, node, element)
    if scale is None:
        return None
    layout = {name: given.value for name, given in node.attributes.items() if name in _LAYOUT}
    result = network.add(reader, node.op_type, node.inputs[0], network.constant(scale), *node.inputs[2:], **layout)
    last = value.producer()
    assert last
    if last is node:
        return result
    return network.add(reader, last.op_type, result, **{name: given.value for name, given in last.attributes.items()})


def is_dequantised_weight(value: ir.Value) -> bool:
    """A bias is not: it comes in int32, and is added in float."""
    node = dequantiser(value)
    if not node:
        return False
    stored = operand(node, 0).const_value
    return stored is None or stored.dtype != ir.DataType.INT32
