"""The transposes that a channels-last network has around each convolution, moved on until they meet and cancel."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.graph.editor import attribute, operand, standard_type
from tuner.precision.network import Network

_ACTIVATIONS = ("Clip", "Elu", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Relu", "Sigmoid", "Tanh")
_ANY_LAYOUT = (*_ACTIVATIONS, "Add", "Concat", "Div", "Mul", "Sub")
_POOLS = ("AveragePool", "MaxPool")

Order = tuple[int, ...]


def cancel_transposes(network: Network, convolutions: Iterable[ir.Node]) -> None:
    """Only those that follow a convolution, so that a transformer's stay where its fusions look for them."""
    channels_first = {node.outputs[0] for node in convolutions}
    for node in list(network.model.graph.all_nodes()):
        kind = standard_type(node)
        if kind == "Transpose":
            _cancel(node, channels_first)
        elif kind in _ANY_LAYOUT:
            _move_past(network, node, channels_first)
        if kind in (*_ANY_LAYOUT, *_POOLS, "BatchNormalization") and not channels_first.isdisjoint(node.inputs):
            channels_first.add(node.outputs[0])
    network.finish()


def _order(value: ir.Value | None, channels_first: set[ir.Value]) -> Order | None:
    """How one of those tensors was transposed to give this one."""
    node = value.producer() if value else None
    if not node or standard_type(node) != "Transpose" or node.inputs[0] not in channels_first:
        return None
    return tuple(attribute(node, "perm", ())) or None


def _cancel(node: ir.Node, channels_first: set[ir.Value]) -> None:
    earlier = _order(node.inputs[0], channels_first)
    if not earlier or tuple(attribute(node, "perm", ())) != tuple(np.argsort(earlier)):
        return
    source = _untransposed(operand(node, 0))
    for use in tuple(node.outputs[0].uses()):
        use.node.replace_input_with(use.idx, source)


def _move_past(network: Network, node: ir.Node, channels_first: set[ir.Value]) -> None:
    data = [value for value in node.inputs if value and value not in network.constants]
    orders = {_order(value, channels_first) for value in data}
    if len(orders) != 1 or not all(map(_can_leave, data)):
        return
    order = orders.pop()
    if order is None:
        return
    inputs: list[ir.Value | None] = []
    for value in node.inputs:
        if value and value in data:
            inputs.append(_untransposed(value))
            continue
        if value is not None:
            value = _constant_before(network, value, order)
            if value is None:
                return
        inputs.append(value)

    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    if node.op_type == "Concat":
        node.attributes["axis"] = ir.AttrInt64("axis", order[attribute(node, "axis")])
    result = node.outputs[0]
    network.replace(result, partial(network.add, node, "Transpose", result, perm=order))


def _can_leave(value: ir.Value) -> bool:
    """Whether no reader is sure to need the transposed tensor, which would then be made twice."""
    readers = [standard_type(use.node) for use in value.uses()]
    return all(kind in (*_ANY_LAYOUT, "Transpose") for kind in readers)


def _untransposed(value: ir.Value) -> ir.Value:
    node = value.producer()
    assert node
    return operand(node, 0)


def _constant_before(network: Network, value: ir.Value, order: Order) -> ir.Value | None:
    """The constant that this order would transpose into that one."""
    constant = network.constants.get(value)
    if not constant or len(constant.shape) > len(order):
        return None
    if set(constant.shape) <= {1}:
        return value
    array = constant.read().reshape((1,) * (len(order) - len(constant.shape)) + constant.shape)
    return network.constant(array.transpose(np.argsort(order)))
