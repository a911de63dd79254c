"""What the graph says of each output, from the last operators that make it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal

import numpy as np
import onnx_ir as ir

from tuner.core.tensors import Shape
from tuner.data.accuracy.layout import Activation, Head, Split
from tuner.data.elements import Array
from tuner.graph.editor import attribute, standard_type, subgraphs

Picker = Literal["top-k", "suppression"]

_ACTIVATIONS: dict[str, Activation] = {
    "Conv": "linear",
    "ConvTranspose": "linear",
    "Gemm": "linear",
    "MatMul": "linear",
    "Softmax": "softmax",
    "LogSoftmax": "log-softmax",
    "Sigmoid": "sigmoid",
    "HardSigmoid": "sigmoid",
    "LayerNormalization": "normalisation",
    "RMSNormalization": "normalisation",
    "LpNormalization": "normalisation",
    "TopK": "top-k",
    "Loop": "opaque",
    "Scan": "opaque",
    "": "opaque",
}
_KEEP_AXES = {"BatchNormalization", "Cast", "Dropout", "GlobalAveragePool", "Identity", "Resize", "Slice", "Split"}
_KEEP_AXES |= {"Upsample"}
_RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_GATHERS = {"Compress", "Gather", "GatherElements", "GatherND"}
_ARITHMETIC = {"Add", "Div", "Mul", "Sub"}
_ELEMENTWISE = {"Clip", "HardSigmoid", "Log", "LogSoftmax", "Relu", "Sigmoid", "Softmax", "Tanh"}
_KEEP_ROWS = _RESHAPES | _GATHERS | _ARITHMETIC | _ELEMENTWISE | {"Cast", "Concat", "Exp", "Expand", "Floor", "Greater"}
_KEEP_ROWS |= {"Identity", "Less", "Max", "Min", "Mod", "NonZero", "Slice", "Split", "Tile", "Transpose", "Where"}
_AROUND_A_NORM = {"Add", "Cast", "Clip", "Div", "Expand", "Max", "Pow", "Reciprocal", "Sqrt", "Unsqueeze"}
_SUMS = {"ReduceMean", "ReduceSum", "ReduceSumSquare"}
_MAX_PARTS = 8
"""More parts than this are steps or tiles of one thing."""
_MAX_SPLIT_AXIS = 4096
_MAX_JOINED_ELEMENTS = 1 << 26


def read_heads(graph: ir.Graph, shapes: Callable[[], Mapping[str, Shape]]) -> dict[str, Head]:
    """`shapes` gives the tensors' shapes on one sample. It is slow, so it is called only where Concat joins parts."""
    pickers = _pickers(graph)
    heads = {}
    for output in graph.outputs:
        head = replace(_head(output), picker=pickers.get(output))
        if _is_joined(output):
            head = replace(head, joins=_joins(output, shapes()))
        heads[str(output.name)] = head
    return heads


def _head(output: ir.Value) -> Head:
    """Walks back to the last convolution or product."""
    activation: Activation | None = None
    transposes: list[list[int]] = []
    keeps_axes = True
    value: ir.Value | None = output
    while value is not None:
        node = value.producer()
        if node is None:
            break
        operator = standard_type(node)
        if operator == "If":
            value = next(subgraphs(node)).outputs[value.index() or 0]
            continue
        if _ACTIVATIONS.get(operator) == "linear":
            channels, axis = _channels(node)
            channel_axis = _after_transposes(axis, transposes) if keeps_axes else None
            return Head(activation or "linear", channels, channel_axis)
        if _divides_by_a_norm(node):
            return Head(activation or "normalisation")
        value = _only_data_input(node)
        if operator == "Add" and value is None:
            # The branches of a sum have the same channels.
            activation = activation or "other"
            value = node.inputs[0]
        elif operator == "Transpose":
            order = attribute(node, "perm")
            transposes.append(list(order or ()))
            keeps_axes = keeps_axes and order is not None
        elif operator in _RESHAPES | _GATHERS:
            keeps_axes = False
        elif operator not in _KEEP_AXES | _ARITHMETIC:
            activation = activation or _ACTIVATIONS.get(operator, "other")
            if operator not in _ELEMENTWISE:
                break
    return Head(activation or "other")


def _divides_by_a_norm(node: ir.Node) -> bool:
    """Exporters often spell a normalisation out, as x / sqrt(mean(x²)) or x * (1 / sqrt(mean(x²)))."""
    if node.op_type == "Div":
        return _is_a_norm(node.inputs[1])
    return node.op_type == "Mul" and any(map(_is_a_norm, node.inputs))


def _is_a_norm(value: ir.Value | None) -> bool:
    has_root = False
    while value is not None:
        node = value.producer()
        if node is None:
            return False
        if node.op_type not in _AROUND_A_NORM:
            return node.op_type == "ReduceL2" or (has_root and node.op_type in _SUMS)
        has_root = has_root or node.op_type in ("Pow", "Sqrt")
        value = _only_data_input(node)
    return False


def _only_data_input(node: ir.Node) -> ir.Value | None:
    """None for arithmetic on two computed tensors."""
    if node.op_type not in _ARITHMETIC:
        return next(iter(node.inputs), None)
    computed = [value for value in node.inputs if value is not None and not _is_stored(value)]
    return computed[0] if len(computed) == 1 else None


def _is_stored(value: ir.Value) -> bool:
    node = value.producer()
    return value.is_initializer() or (node is not None and node.op_type == "Constant")


def _channels(node: ir.Node) -> tuple[int | None, int]:
    """How many outputs a convolution or product has at each position, and along which axis."""
    axis = 1 if node.op_type.startswith("Conv") else -1
    weight = node.inputs[1]
    if weight is None or weight.const_value is None:
        return None, axis
    shape = weight.const_value.shape.numpy()
    if node.op_type == "ConvTranspose":
        return shape[1] * attribute(node, "group", 1), axis
    if node.op_type == "Conv" or attribute(node, "transB", 0):
        return shape[0], axis
    if len(shape) == 1:
        return 1, axis
    return shape[-1], axis


def _after_transposes(axis: int, transposes: list[list[int]]) -> int | None:
    """`transposes` are listed from the output backwards."""
    for order in reversed(transposes):
        if not order or axis % len(order) not in order:
            return None
        axis = order.index(axis % len(order))
    return axis


def _pickers(graph: ir.Graph) -> dict[ir.Value, Picker]:
    """The tensors whose rows are still in the order that TopK or NonMaxSuppression gave them."""
    pickers: dict[ir.Value, Picker] = {}
    for node in graph:
        operator = standard_type(node)
        found = {pickers[value] for value in node.inputs if value in pickers}
        if operator == "If":
            for branch in subgraphs(node):
                found.update(_pickers(branch).values())
        if operator == "NonMaxSuppression":
            found.add("suppression")
        elif operator == "TopK":
            found.add("top-k")
        elif operator not in _KEEP_ROWS and operator != "If":
            continue
        if found:
            picker: Picker = "suppression" if "suppression" in found else "top-k"
            pickers.update(dict.fromkeys(node.outputs, picker))
    return pickers


def _is_joined(value: ir.Value | None) -> bool:
    while value is not None:
        node = value.producer()
        if node is None:
            return False
        if node.op_type == "Concat":
            # A cache is an input with more appended, which is one thing and not two.
            return not any(each is not None and each.is_graph_input() for each in node.inputs)
        if node.op_type not in _RESHAPES | {"Cast", "Identity", "Transpose"}:
            return False
        value = node.inputs[0]
    return False


def _joins(output: ir.Value, shapes: Mapping[str, Shape]) -> tuple[Split, ...]:
    """Numbers each joined tensor, moves the numbers as the graph moves the values, and sees where they change."""
    if math.prod(shapes.get(str(output.name), ())) > _MAX_JOINED_ELEMENTS:
        return ()
    try:
        numbers = _numbered(output, shapes, {})
    except (KeyError, ValueError):
        # A shape is hidden from the trace. The values may still show the parts.
        return ()
    splits = []
    for axis, size in enumerate(numbers.shape):
        if not (1 < size <= _MAX_SPLIT_AXIS and numbers.size):
            continue
        rows = np.moveaxis(numbers, axis, 0).reshape(size, -1)
        changes = (rows[1:] != rows[:-1]).any(axis=1)
        if 0 < changes.sum() < _MAX_PARTS:
            splits.append(Split(axis, (0, *np.cumsum(changes).tolist())))
    return tuple(splits)


def _numbered(value: ir.Value, shapes: Mapping[str, Shape], numbers: dict[ir.Value, int]) -> Array:
    node = value.producer()
    if node is None or not _is_joined(value):
        number = numbers.setdefault(value, len(numbers))
        return np.full(shapes[str(value.name)], number % 256, np.uint8)
    if node.op_type == "Concat":
        parts = [_numbered(each, shapes, numbers) for each in node.inputs if each is not None]
        return np.concatenate(parts, attribute(node, "axis"))
    assert node.inputs[0] is not None
    inner = _numbered(node.inputs[0], shapes, numbers)
    if node.op_type == "Transpose":
        return inner.transpose(attribute(node, "perm"))
    return inner.reshape(shapes[str(value.name)])
