"""Making fixed weights constants of the graph, where the way by which they reach a product hides that they are."""

from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.graph.editor import attribute, operand, standard_type
from tuner.graph.ir_model import opset
from tuner.precision.network import Network

_SLICE_BY_INPUTS = 10


def expose_weights(network: Network) -> bool:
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
    nodes = _nodes(network, "CastLike")
    types = {node: element for node in nodes if (element := network.type_of(operand(node, 1))[0])}
    for node, element in types.items():
        node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", element)
        node.resize_inputs(1)
    return bool(types)


def _pass_weights_in(network: Network) -> bool:
    """Let a loop's body read directly each constant that it is handed and hands on unchanged."""
    is_changed = False
    for loop in _nodes(network, "Loop", "Scan"):
        body, is_loop = attribute(loop, "body"), loop.op_type == "Loop"
        state = slice(2, None) if is_loop else slice(-attribute(loop, "num_scan_inputs"))
        if len(loop.inputs) != len(body.inputs):
            continue
        for outer, inner, result in zip(loop.inputs[state], body.inputs[state], body.outputs[is_loop:], strict=False):
            while (node := result.producer()) and node.op_type == "Identity":
                result = node.inputs[0]
            if result is inner and outer in network.constants:
                for use in tuple(inner.uses()):
                    use.node.replace_input_with(use.idx, outer)
                    is_changed = True
    return is_changed


def _broadcast_results(network: Network) -> bool:
    """Where weights are copied for each item of a batch, multiply by one copy and broadcast the result instead."""
    is_changed = False
    for node in _nodes(network, "MatMul") if opset(network.model) >= _SLICE_BY_INPUTS else ():
        for index in (1, 0):
            copier = operand(node, index).producer()
            if not copier or operand(node, index) in network.constants or not _copies_matrices(network, copier):
                continue
            if (network.type_of(operand(node, 1 - index))[1] or 0) >= 2:
                node.replace_input_with(index, copier.inputs[0])
                network.replace(node.outputs[0], partial(_broadcast, network, node, operand(copier, 1)))
                is_changed = True
    return is_changed


def _copies_matrices(network: Network, node: ir.Node) -> bool:
    """Whether it repeats fixed matrices along leading axes alone, as broadcasting would."""
    kind = standard_type(node)
    weight = network.constants.get(node.inputs[0]) if kind in ("Expand", "Tile") else None
    if not weight or len(weight.shape) < 2 or 1 in weight.shape[-2:]:
        return False
    if kind == "Expand":
        return True
    joiner, counts = operand(node, 1).producer(), list[int]()
    for part in joiner.inputs if joiner and standard_type(joiner) == "Concat" else ():
        counts += fixed.read().tolist() if (fixed := network.constants.get(part)) else [0]
    return counts[-2:] == [1, 1] and set(weight.shape[:-2]) <= {1}


def _broadcast(network: Network, node: ir.Node, shape: ir.Value) -> ir.Value:
    add, integers = partial(network.add, node), partial(network.constant, dtype=np.int64)
    leading = add("Slice", shape, integers([0]), integers([-2]))
    return add("Expand", node.outputs[0], add("Concat", leading, integers([1, 1]), axis=0))
