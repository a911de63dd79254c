"""A fixed scale and shift for each channel, folded into the convolution before it.

Exporters write that as BatchNormalization, or as a Mul and an Add. Left in float between two quantised convolutions,
it would cost a round trip out of int8.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Array
from tuner.graph.editor import attribute, sole_reader, standard_type
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.transposes import cancel_transposes

_DEFAULT_EPSILON = 1e-5
"""ONNX's own."""


class _Affine(NamedTuple):
    """Each channel times its factor, plus its shift."""

    factor: Array
    shift: Array

    def then(self, later: "_Affine") -> "_Affine":
        return _Affine(self.factor * later.factor, self.shift * later.factor + later.shift)


def fold_scales(network: Network) -> None:
    convolutions = [operator for operator in network.operators.values() if operator.is_convolution]
    if not convolutions:
        return
    cancel_transposes(network, [operator.node for operator in convolutions])
    for operator in convolutions:
        _fold(network, operator)
    network.finish()


def _fold(network: Network, convolution: Operator) -> None:
    node = convolution.node
    channels = convolution.channels[1]
    bias = convolution.bias.read() if convolution.bias else np.zeros(channels)
    whole = _Affine(np.ones(channels, np.float32), bias.astype(np.float32))
    last = node.outputs[0]
    # A zero divisor or an overflow shows in the result, which is then not used.
    with np.errstate(all="ignore"):
        while reader := sole_reader(last):
            step = _as_affine(network, reader, last, convolution)
            if step is None:
                break
            whole = whole.then(step)
            last = reader.outputs[0]
        if last is node.outputs[0]:
            return
        dtype = convolution.weight.dtype.numpy()
        weight = _scaled_weight(convolution, whole.factor).astype(dtype)
        shift = whole.shift.astype(dtype)
    if not (np.isfinite(weight).all() and np.isfinite(shift).all()):
        return
    node.resize_inputs(3)
    node.replace_input_with(1, network.constant(weight))
    node.replace_input_with(2, network.constant(shift))
    network.replace(last, lambda: node.outputs[0])


def _scaled_weight(convolution: Operator, factor: Array) -> Array:
    weight = convolution.weight.read()
    if convolution.node.op_type == "Conv":
        return np.asarray((weight.T * factor).T)
    # A transposed convolution keeps its weight as inputs × the outputs of one group × kernel.
    groups = attribute(convolution.node, "group", 1)
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return np.asarray(grouped * factor.reshape(groups, 1, -1, 1)).reshape(weight.shape)


def _as_affine(network: Network, node: ir.Node, data: ir.Value, convolution: Operator) -> _Affine | None:
    """What the node does to each channel of `data`, where that is all that it does."""
    kind = standard_type(node)
    ones = np.ones(convolution.channels[1], np.float32)
    zeros = np.zeros_like(ones)
    if kind == "Identity":
        return _Affine(ones, zeros)
    if kind == "BatchNormalization":
        return _batch_norm(network, node, len(ones))
    if kind not in ("Add", "Div", "Mul", "Sub"):
        return None
    is_first = node.inputs[0] is data
    values = _by_channel(network, node.inputs[1 if is_first else 0], convolution)
    if values is None:
        return None
    if kind == "Add":
        return _Affine(ones, values)
    if kind == "Mul":
        return _Affine(values, zeros)
    if kind == "Sub":
        return _Affine(ones, -values) if is_first else _Affine(-ones, values)
    return _Affine(1 / values, zeros) if is_first else None


def _by_channel(network: Network, value: ir.Value | None, convolution: Operator) -> Array | None:
    """A constant that varies along the channels alone, once it is broadcast over the convolution's result."""
    constant = network.constants.get(value)
    rank = len(convolution.weight.shape)
    if not constant or len(constant.shape) > rank:
        return None
    batch, channels, *sides = (1,) * (rank - len(constant.shape)) + constant.shape
    if {batch, *sides} != {1} or channels not in (1, convolution.channels[1]):
        return None
    return np.broadcast_to(constant.read().astype(np.float32).ravel(), convolution.channels[1])


def _batch_norm(network: Network, norm: ir.Node, channels: int) -> _Affine | None:
    if len(norm.outputs) != 1 or attribute(norm, "training_mode"):
        return None
    parameters = []
    for value in norm.inputs[1:]:
        constant = network.constants.get(value)
        if not constant or constant.shape != (channels,):
            return None
        parameters.append(constant.read().astype(np.float32))
    scale, shift, mean, variance = parameters
    factor = scale / np.sqrt(variance + np.float32(attribute(norm, "epsilon", _DEFAULT_EPSILON)))
    return _Affine(factor, shift - mean * factor)
