"""RMS norms, each with the residual sum before it."""

from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from tuner.backends.ort.decoders.matcher import Matcher, either_way, maker
from tuner.graph.editor import attribute, operand

_SKIP_RANK = 3
"""Batch × tokens × channels."""
_SUM = 3
"""The position of the sum among the fused node's results."""


class _Norm(NamedTuple):
    """data / root × gain, where root is the square root of the mean square plus epsilon."""

    data: ir.Value
    root: ir.Value
    gain: ir.Value
    epsilon: float


def fuse_norms(graph: Matcher) -> bool:
    """Whether there was any."""
    is_changed = False
    for node in graph.nodes("Mul"):
        norm = _norm(graph, node)
        if norm:
            graph.replace(node.outputs[0], partial(_fused, graph, node, norm))
            is_changed = True
    return is_changed


def _norm(graph: Matcher, last: ir.Node) -> _Norm | None:
    for normalised, gain in either_way(last):
        quotient = _quotient(graph, normalised)
        if not quotient or gain not in graph.constants:
            continue
        data, root = quotient
        epsilon = _epsilon(graph, root, data)
        if epsilon is not None and graph.shape(gain) == graph.shape(data)[-1:]:
            return _Norm(data, root, gain, epsilon)
    return None


def _quotient(graph: Matcher, value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """The dividend and the divisor, also where one is multiplied by the inverse of the other."""
    node = maker(value, "Div", "Mul")
    if not node:
        return None
    if node.op_type == "Div":
        return operand(node, 0), operand(node, 1)
    for data, factor in either_way(node):
        inverse = maker(factor, "Div", "Reciprocal")
        if inverse and (inverse.op_type == "Reciprocal" or graph.number(inverse.inputs[0]) == 1):
            return data, operand(inverse, -1)
    return None


def _epsilon(graph: Matcher, root: ir.Value, data: ir.Value) -> float | None:
    square_root = maker(root, "Sqrt")
    total = maker(square_root.inputs[0], "Add") if square_root else None
    for mean, epsilon in either_way(total) if total else ():
        if _is_mean_square(graph, mean, data):
            return graph.number(epsilon)
    return None


def _is_mean_square(graph: Matcher, value: ir.Value, data: ir.Value) -> bool:
    mean = maker(value, "ReduceMean")
    square = maker(mean.inputs[0], "Mul", "Pow") if mean else None
    if not (mean and square) or square.inputs[0] is not data or not attribute(mean, "keepdims", 1):
        return False
    axes = graph.integers(mean.inputs[1]) if len(mean.inputs) > 1 else list(attribute(mean, "axes", ()))
    if axes not in ([-1], [len(graph.shape(data)) - 1]):
        return False
    return square.inputs[1] is data if square.op_type == "Mul" else graph.number(square.inputs[1]) == 2


def _fused(graph: Matcher, node: ir.Node, norm: _Norm) -> ir.Value:
    total = maker(norm.data, "Add")
    shape = graph.shape(norm.data)
    has_skip = total and total.graph is node.graph and all(graph.shape(value) == shape for value in total.inputs)
    if not (total and has_skip and len(shape) == _SKIP_RANK):
        # ONNX's checker refuses the runtime's operator for a norm alone. From this spelling, the runtime makes it.
        return graph.add(node, "Mul", graph.add(node, "Div", norm.data, norm.root), norm.gain)
    kind = "com.microsoft.SkipSimplifiedLayerNormalization"
    result = graph.add(node, kind, *total.inputs, norm.gain, outputs=_SUM + 1, epsilon=norm.epsilon)
    fused = result.producer()
    assert fused
    for statistic in fused.outputs[1:_SUM]:
        statistic.name = ""
    graph.replace(norm.data, lambda: fused.outputs[_SUM])
    return result
