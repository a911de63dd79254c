"""Attention's two products, made to read the cache where it lies.

As exported, each step copies the whole cache several times: to repeat it for the query heads that share it, to
transpose it, and to scale it. Here the query heads that share a cache become rows of one product, whose kernel
transposes and scales. What lies between the two products, the mask above all, stays as it is.
"""

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from tuner.backends.ort.decoders.matcher import Matcher, maker
from tuner.graph.editor import attribute, operand, sole_reader
from tuner.graph.symbols import product

_RANK = 4
"""Batch × heads × tokens × channels."""


def fuse_attention(graph: Matcher) -> bool:
    """Whether there was any."""
    is_changed = False
    for node in graph.nodes("MatMul"):
        if any(len(graph.shape(value)) != _RANK or value in graph.constants for value in node.inputs):
            continue
        is_changed |= _fuse_scores(graph, node) or _fuse_mixing(graph, node)
    return is_changed


def _fuse_scores(graph: Matcher, node: ir.Node) -> bool:
    """Queries times transposed keys."""
    queries, query_factor = graph.unscaled(operand(node, 0))
    transposed, key_factor = graph.unscaled(operand(node, 1))
    keys = _before_transposing(graph, transposed)
    if keys is None:
        return False
    result = node.outputs[0]
    reader = sole_reader(result)
    later_factor = 1.0
    if reader and graph.unscaled(reader.outputs[0])[0] is result:
        result = reader.outputs[0]
        _, later_factor = graph.unscaled(result)
    attributes = {"transB": 1, "alpha": query_factor * key_factor * later_factor}
    graph.replace(result, partial(_product, graph, node, "com.microsoft.FusedMatMul", queries, keys, **attributes))
    return True


def _fuse_mixing(graph: Matcher, node: ir.Node) -> bool:
    """Probabilities times values."""
    weights, values = operand(node, 0), operand(node, 1)
    unguarded = _before_guard(graph, weights)
    if unguarded is None and _before_repeating(graph, values, weights) is None:
        return False

    def mixed() -> ir.Value:
        result = _product(graph, node, "MatMul", unguarded or weights, values)
        if unguarded is None:
            return result
        # A row of Softmax is NaN wholly or not at all, and so is its product, which does not grow with the cache.
        return graph.add(node, "Where", graph.add(node, "IsNaN", result), graph.constant(0, np.float32), result)

    graph.replace(node.outputs[0], mixed)
    return True


def _product(graph: Matcher, node: ir.Node, kind: str, left: ir.Value, right: ir.Value, **attributes: Any) -> ir.Value:
    shared = _before_repeating(graph, right, left)
    if shared is None:
        return graph.add(node, kind, left, right, **attributes)
    heads, shared_heads = graph.shape(right)[1], graph.shape(shared)[1]
    assert isinstance(heads, int) and isinstance(shared_heads, int)
    # In a shape, 0 copies the size of that axis.
    grouped = graph.reshape(node, left, [0, shared_heads, -1, 0])
    return graph.reshape(node, graph.add(node, kind, grouped, shared, **attributes), [0, heads, -1, 0])


def _before_transposing(graph: Matcher, value: ir.Value) -> ir.Value | None:
    """The tensor whose last two axes were swapped to give this one."""
    node = maker(value, "Reshape", "Transpose")
    if not node:
        return None
    if node.op_type == "Transpose":
        return operand(node, 0) if tuple(attribute(node, "perm", ())) == (0, 1, 3, 2) else None
    # The dynamo exporter swaps them with the batch and the heads joined.
    swap = maker(node.inputs[0], "Transpose")
    joiner = maker(swap.inputs[0], "Reshape") if swap else None
    if not (swap and joiner) or tuple(attribute(swap, "perm", ())) != (0, 2, 1):
        return None
    batch, heads, channels, tokens = graph.shape(value)
    is_swap = graph.shape(joiner.inputs[0]) == (batch, heads, tokens, channels)
    return operand(joiner, 0) if is_swap and graph.shape(joiner.outputs[0])[1:] == (tokens, channels) else None


def _before_repeating(graph: Matcher, value: ir.Value, other: ir.Value) -> ir.Value | None:
    """The tensor each of whose heads was repeated to give this one, which then has as many as `other`."""
    joiner = maker(value, "Reshape")
    copier = maker(joiner.inputs[0], "Expand") if joiner else None
    opener = maker(copier.inputs[0], "Reshape", "Unsqueeze") if copier else None
    if not (copier and opener) or len(graph.shape(opener.inputs[0])) != _RANK:
        return None
    batch, heads, tokens, channels = graph.shape(opener.inputs[0])
    copied = graph.shape(copier.outputs[0])
    if len(copied) != _RANK + 1 or not isinstance(heads, int) or not isinstance(copied[2], int):
        return None
    shapes = [graph.shape(opener.outputs[0]), copied, graph.shape(value)]
    expected = [
        (batch, heads, 1, tokens, channels),
        (batch, heads, copied[2], tokens, channels),
        (batch, product([heads, copied[2]]), tokens, channels),
    ]
    if shapes != expected or graph.shape(other)[1:2] != graph.shape(value)[1:2] or len(graph.shape(other)) != _RANK:
        return None
    return operand(opener, 0)


def _before_guard(graph: Matcher, value: ir.Value) -> ir.Value | None:
    """The Softmax whose rows of NaN, which are those that see no token, were set to zero to give this."""
    choice = maker(value, "Where")
    test = maker(choice.inputs[0], "IsNaN") if choice else None
    if not (choice and test) or test.inputs[0] is not choice.inputs[2] or graph.number(choice.inputs[1]) != 0:
        return None
    softmax = maker(choice.inputs[2], "Softmax")
    if not softmax or attribute(softmax, "axis", -1) not in (-1, _RANK - 1):
        return None
    return softmax.outputs[0]
