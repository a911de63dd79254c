"""x·cos + rotate_half(x)·sin, as one `RotaryEmbedding`.

That operator looks its angles up in a table. It is given the model's own cosines and sines as a table with a row for
each token, so it holds for any positions, and for any way of scaling them.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.backends.ort.decoders.matcher import Matcher, either_way, maker
from tuner.graph.editor import attribute, operand

_RANK = 4
"""Batch × heads × tokens × channels."""
_LAST_AXIS = (-1, _RANK - 1)


def fuse_rotary(graph: Matcher) -> bool:
    """Whether there was any."""
    is_changed = False
    for node in graph.nodes("Add"):
        found = _operands(graph, node)
        if found:
            graph.replace(node.outputs[0], partial(_fused, graph, node, *found))
            is_changed = True
    return is_changed


def _operands(graph: Matcher, total: ir.Node) -> tuple[ir.Value, ir.Value, ir.Value] | None:
    """The data, the cosines and the sines."""
    for first, second in either_way(total):
        straight, crossed = maker(first, "Mul"), maker(second, "Mul")
        if not (straight and crossed):
            return None
        for data, cosines in either_way(straight):
            for rotated, sines in either_way(crossed):
                if _is_rotation(graph, rotated, data) and _fits(graph, cosines, data) and _fits(graph, sines, data):
                    return data, cosines, sines
    return None


def _is_rotation(graph: Matcher, value: ir.Value, data: ir.Value) -> bool:
    """Whether it is the second half of the data's channels, negated, and then the first half."""
    joiner = maker(value, "Concat")
    if not joiner or len(joiner.inputs) != 2 or attribute(joiner, "axis") not in _LAST_AXIS:
        return False
    negation = maker(joiner.inputs[0], "Neg")
    shape = graph.shape(data)
    if not negation or len(shape) != _RANK or not isinstance(shape[-1], int) or shape[-1] % 2:
        return False
    channels = range(shape[-1])
    half = len(channels) // 2
    parts = [_channels_of(graph, part, data, channels) for part in (joiner.inputs[1], negation.inputs[0])]
    return parts == [channels[:half], channels[half:]]


def _channels_of(graph: Matcher, part: ir.Value | None, data: ir.Value, channels: range) -> range | None:
    node = maker(part, "Slice", "Split")
    if not node or node.inputs[0] is not data:
        return None
    if node.op_type == "Split":
        width = graph.shape(part)[-1:]
        if len(node.outputs) != 2 or attribute(node, "axis") not in _LAST_AXIS or width != (len(channels) // 2,):
            return None
        return channels[: len(channels) // 2] if part is node.outputs[0] else channels[len(channels) // 2 :]
    if len(node.inputs) < 4:
        return None
    starts, ends, axes, *steps = map(graph.integers, node.inputs[1:])
    if not (starts and ends and axes) or len(axes) != 1 or axes[0] not in _LAST_AXIS or steps not in ([], [[1]]):
        return None
    return channels[starts[0] : ends[0]]


def _fits(graph: Matcher, table: ir.Value, data: ir.Value) -> bool:
    """Whether all heads share it, and both halves of the channels."""
    shape = graph.shape(table)
    if len(shape) != _RANK or shape[1] != 1 or shape[-1] != graph.shape(data)[-1]:
        return False
    return _has_equal_halves(graph, table)


def _has_equal_halves(graph: Matcher, value: ir.Value) -> bool:
    value, _ = graph.unscaled(value)
    constant = graph.constants.get(value)
    if constant:
        first, second = np.array_split(constant.read(), 2, axis=-1)
        return np.array_equal(first, second)
    node = value.producer()
    rank = len(graph.shape(value))
    if not node or node.domain or not rank:
        return False
    if node.op_type == "Concat":
        is_twice = len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
        return is_twice and attribute(node, "axis") in (-1, rank - 1)
    return _keeps_last_axis(graph, node) and _has_equal_halves(graph, operand(node, 0))


def _keeps_last_axis(graph: Matcher, node: ir.Node) -> bool:
    """Whether each channel of its result comes from the same channel of its first input, all in the same way."""
    if node.op_type in ("Cast", "Cos", "Sin"):
        return True
    before, after = graph.shape(node.inputs[0]), graph.shape(node.outputs[0])
    if not before or before[-1] != after[-1]:
        return False
    if node.op_type == "Gather":
        return bool(attribute(node, "axis", 0) % len(before) != len(before) - 1)
    if node.op_type == "Slice":
        return len(node.inputs) < 5 or set(graph.integers(node.inputs[4]) or [0]) == {1}
    return node.op_type in ("Expand", "Reshape", "Squeeze", "Unsqueeze")


def _fused(graph: Matcher, node: ir.Node, data: ir.Value, cosines: ir.Value, sines: ir.Value) -> ir.Value:
    add = partial(graph.add, node)
    integers = partial(graph.constant, dtype=np.int64)
    channels = graph.shape(data)[-1]
    assert isinstance(channels, int)
    shape = add("Shape", data)
    batch, tokens = (add("Gather", shape, integers([axis])) for axis in (0, 2))
    # Positions may be given once for a whole batch.
    spread = add("Concat", batch, integers([1]), tokens, integers([1]), axis=0)
    tables = []
    for table in (cosines, sines):
        half = add("Slice", table, integers([0]), integers([channels // 2]), integers([-1]))
        tables.append(graph.reshape(node, add("Expand", half, spread), [-1, channels // 2]))
    rows = add("Range", integers(0), add("Squeeze", add("Mul", batch, tokens)), integers(1))
    rows = add("Reshape", rows, add("Concat", batch, tokens, axis=0))
    return add("com.microsoft.RotaryEmbedding", data, rows, *tables)
