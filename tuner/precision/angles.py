"""The nodes that compute an angle for Sin or Cos, which no format may convert.

A sine needs its angle to a fixed absolute error, and narrow types keep a relative one. So a rotary angle or a timestep
embedding that is right on the samples is noise at position 3,000, and no check on those samples can tell.

The search runs backwards from each Sin and Cos, and stops at a layer that reads features. There the sine is an
activation, as in SIREN or Snake: its angle does not grow with a position, so the samples do show its loss.
"""

import math
from collections.abc import Mapping

import onnx_ir as ir

from tuner.graph.dependence import DataFlow
from tuner.graph.editor import standard_type
from tuner.precision.operators import Operator

_PERIODIC = ("Cos", "Sin")
_MAX_COORDINATES = 4
"""A position has one coordinate, a point two or three, and a box four. A product that reads no more is no layer."""
_SUMS = ("Add", "Concat", "CumSum", "If", "Loop", "Scan", "Sub", "Sum", "Where")
_SCALINGS = ("Div", "Einsum", "Gemm", "MatMul", "Mul", "Neg")
_MOVES = ("Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile")
_LINEAR_IN_ONE_INPUT = (*_SCALINGS, *_MOVES, "CastLike", "Pad", "Transpose", "Unsqueeze")


def angle_nodes(graph: ir.Graph, operators: Mapping[ir.Node, Operator]) -> set[ir.Node]:
    """Heavy and light, in subgraphs too."""
    periodic = [node for node in graph.all_nodes() if standard_type(node) in _PERIODIC]
    if not periodic:
        return set()
    flow = DataFlow(graph)
    features = _features(flow, operators, periodic)
    layer_results: set[ir.Value] = set()
    for node, operator in operators.items():
        if _is_layer(operator, features):
            layer_results.update(node.outputs)
    angles = flow.upstream([node.inputs[0] for node in periodic], stop_at=layer_results)
    return {node for node in graph.all_nodes() if not angles.isdisjoint(node.outputs)}


def _is_layer(operator: Operator, features: set[ir.Value]) -> bool:
    """As opposed to positions times frequencies, even where the model has predicted those positions."""
    if _reads_coordinates(operator):
        return False
    return operator.is_convolution or operator.data in features


def _reads_coordinates(operator: Operator) -> bool:
    values_read = operator.channels[0]
    if operator.is_convolution:
        values_read *= math.prod(operator.weight.shape[2:])
    return values_read <= _MAX_COORDINATES


def _features(flow: DataFlow, operators: Mapping[ir.Node, Operator], periodic: list[ir.Node]) -> set[ir.Value]:
    """The tensors that lie after a sine, or after a heavy operator and then anything that is not linear.

    Positions times frequencies is no such operator: clipped or raised to a power, it still grows with the position.
    """
    wide = [node for node, operator in operators.items() if not _reads_coordinates(operator)]
    weighted = flow.downstream([node.outputs[0] for node in wide])
    activations = [node.outputs[0] for node in periodic]
    for value in weighted:
        node = value.producer()
        if node and not _is_linear(node, weighted):
            activations.append(value)
    return flow.downstream(activations)


def _is_linear(node: ir.Node, weighted: set[ir.Value]) -> bool:
    kind = standard_type(node)
    if kind in _SUMS:
        return True
    weighted_inputs = [value for value in node.inputs if value in weighted]
    return kind in _LINEAR_IN_ONE_INPUT and len(weighted_inputs) <= 1
