"""Fixed weights that reach a product by a way which hides that they are fixed. These edits make them constants."""

from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.graph.editor import attribute, operand, standard_type
from tuner.graph.ir_model import opset
from tuner.precision.network import Network

_SLICE_BY_INPUTS = 10
"""The opset from which Slice takes its bounds as inputs."""


def reveal_weights(network: Network) -> bool:
    """Whether anything changed."""
    is_changed = False
    for step in (_name_cast_types, _pass_weights_in, _broadcast_results):
        if step(network):
            network.finish()
            network.find_operators()
            is_changed = True
    return is_changed


def _nodes(network: Network, *kinds: str) -> list[ir.Node]:
    return [node for node in network.model.graph.all_nodes() if standard_type(node) in kinds]


def _name_cast_types(network: Network) -> bool:
    """`CastLike` reads only the type of its second input."""
    types = {}
    for node in _nodes(network, "CastLike"):
        element = network.element_type(operand(node, 1))
        if element:
            types[node] = element
    for node, element in types.items():
        node.op_type = "Cast"
        node.attributes["to"] = ir.AttrInt64("to", element)
        node.resize_inputs(1)
    return bool(types)


def _pass_weights_in(network: Network) -> bool:
    """Let a loop's body read directly each constant that it is handed and hands on unchanged."""
    is_changed = False
    for loop in _nodes(network, "Loop", "Scan"):
        for outer, inner in _unchanged_state(loop):
            if outer not in network.constants:
                continue
            for use in tuple(inner.uses()):
                use.node.replace_input_with(use.idx, outer)
                is_changed = True
    return is_changed


def _unchanged_state(loop: ir.Node) -> list[tuple[ir.Value | None, ir.Value]]:
    """Each as the loop is given it, and as its body reads it."""
    body = attribute(loop, "body")
    if len(loop.inputs) != len(body.inputs):
        return []
    if loop.op_type == "Loop":
        # The count and the condition come first.
        state, results = slice(2, None), body.outputs[1:]
    else:
        state, results = slice(-attribute(loop, "num_scan_inputs")), body.outputs
    unchanged = []
    for outer, inner, result in zip(loop.inputs[state], body.inputs[state], results, strict=False):
        while result.producer() and result.producer().op_type == "Identity":
            result = result.producer().inputs[0]
        if result is inner:
            unchanged.append((outer, inner))
    return unchanged


def _broadcast_results(network: Network) -> bool:
    """Where weights are copied for each item of a batch, multiply by one copy and broadcast the result instead."""
    if opset(network.model) < _SLICE_BY_INPUTS:
        return False
    is_changed = False
    for node in _nodes(network, "MatMul"):
        for index in (1, 0):
            copies = operand(node, index)
            copier = copies.producer()
            if not copier or copies in network.constants or not _copies_matrices(network, copier):
                continue
            if network.rank(operand(node, 1 - index)) in (None, 0, 1):
                continue
            node.replace_input_with(index, copier.inputs[0])
            network.replace(node.outputs[0], partial(_broadcast, network, node, operand(copier, 1)))
            is_changed = True
    return is_changed


def _copies_matrices(network: Network, node: ir.Node) -> bool:
    """Whether it repeats fixed matrices along leading axes alone, as broadcasting would."""
    kind = standard_type(node)
    if kind not in ("Expand", "Tile"):
        return False
    weight = network.constants.get(node.inputs[0])
    if not weight or len(weight.shape) < 2 or 1 in weight.shape[-2:]:
        return False
    if kind == "Expand":
        return True
    is_one_matrix = set(weight.shape[:-2]) <= {1}
    return is_one_matrix and _repeats(network, node)[-2:] == [1, 1]


def _repeats(network: Network, tile: ir.Node) -> list[int | None]:
    """A Tile's counts, with None for a stretch of them that is not fixed."""
    joiner = operand(tile, 1).producer()
    if not joiner or standard_type(joiner) != "Concat":
        return [None]
    counts: list[int | None] = []
    for part in joiner.inputs:
        fixed = network.constants.get(part)
        if fixed:
            counts += fixed.read().tolist()
        else:
            counts.append(None)
    return counts


def _broadcast(network: Network, node: ir.Node, shape: ir.Value) -> ir.Value:
    add = partial(network.add, node)
    integers = partial(network.constant, dtype=np.int64)
    leading = add("Slice", shape, integers([0]), integers([-2]))
    return add("Expand", node.outputs[0], add("Concat", leading, integers([1, 1]), axis=0))
