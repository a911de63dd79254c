"""Convolutions that stay in int8 from one to the next."""

from collections.abc import Collection
from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.graph.constants import Array
from tuner.graph.editor import attribute, operand, sole_reader, standard_type
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.rewrites.base import Rewrite, unexercised
from tuner.precision.rewrites.light_nodes import Member, follow
from tuner.precision.rewrites.scales import MAX_7_BITS, along, as_scale, channel_peaks, dequantised, quantise, rounded

_KEEPS_RANGE = ("MaxPool", "Resize")
_ALL_INPUTS = ("Add", "Concat", "Mul")
_FIRST_INPUT = (*_KEEPS_RANGE, "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")
_FUSED_ACTIVATIONS = ("Clip", "Relu")
_MAX_BIAS = 1 << 30


class QLinear(Rewrite):
    """uint8 Q/DQ around each convolution, and around each node between two that has an int8 kernel."""

    scheme, clips = Scheme.QLINEAR, True

    def takes(self, operator: Operator) -> bool:
        return operator.node.op_type == "Conv" and operator.weight.dtype == ir.DataType.FLOAT

    def objections(self, network: Network, nodes: Collection[ir.Node]) -> dict[ir.Node, str]:
        return {node: why for node in nodes if (why := unexercised(network, operand(node, 0), _result(node)))}

    def watch(self, network: Network, calibration: Calibration) -> None:
        for node, member in self._members(network).items():
            for value in (*(operand(node, index) for index in member.inputs), _result(node)):
                calibration.watch_distribution(value)
            if member.leader is node:
                operator = network.operators[node]
                calibration.watch_means(operator.data, len(operator.weight.shape), operator.channels[0])

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        members, grids = self._members(network), dict[str | None, tuple[Array, Array]]()
        for node, member in members.items():
            for value in (*(operand(node, index) for index in member.inputs), _result(node)):
                grids.setdefault(value.name, grid(network, value))
            # The runtime stays in int8 across such a node only if both sides have one scale.
            if node.op_type in _KEEPS_RANGE:
                grids[_result(node).name] = grids[operand(node, 0).name]
        done = set()
        for node, member in members.items():
            if member.leader not in chosen:
                continue
            if member.leader is node:
                _convert_weights(network, network.operators[node], grids[operand(node, 0).name][0])
            for index in member.inputs:
                if (node.graph, (value := operand(node, index)).name) not in done:
                    node.replace_input_with(index, rounded(network, node, value, *grids[value.name]))
            done.add((node.graph, (result := _result(node)).name))
            network.replace(result, partial(rounded, network, node, result, *grids[result.name]))

    def _members(self, network: Network) -> dict[ir.Node, Member]:
        convolutions = self.operators(network)

        def data_inputs(node: ir.Node) -> range:
            if node in network.angle_nodes and node not in convolutions:
                return range(0)
            kind = standard_type(node)
            if kind in _ALL_INPUTS and not any(value in network.constants for value in node.inputs):
                inputs = range(len(node.inputs))
            else:
                inputs = range(node in convolutions or (kind in _FIRST_INPUT and len(node.outputs) == 1))
            is_blind = inputs and unexercised(network, *(operand(node, index) for index in inputs), _result(node))
            return range(0) if is_blind and node not in convolutions else inputs

        members = follow(network.model.graph.all_nodes(), convolutions, data_inputs, lambda node: [_result(node)])
        # What follows the last convolution stays in float: a detector's head, for one, joins values of unlike ranges.
        wanted = set[ir.Value | None]()
        for node in reversed(list(members)):
            if node in convolutions or _result(node) in wanted:
                wanted.update(node.inputs[index] for index in members[node].inputs)
            else:
                del members[node]
        return members


def _result(node: ir.Node) -> ir.Value:
    """The tensor to quantise, which lies after any activation that the runtime fuses with the node."""
    reader = sole_reader(node.outputs[0]) if node.op_type in ("Add", "Conv") else None
    is_fused = reader and standard_type(reader) in _FUSED_ACTIVATIONS and reader.inputs[0] is node.outputs[0]
    return reader.outputs[0] if reader and is_fused else node.outputs[0]


def grid(network: Network, value: ir.Value) -> tuple[Array, Array]:
    """A scale and a zero point."""
    low, high = network.clipped(value)
    scale = (high - low) / 255
    scale = scale if scale >= np.finfo(np.float32).tiny else 1
    return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)


def _convert_weights(network: Network, operator: Operator, data_scale: Array) -> None:
    node, weight = operator.node, operator.weight.read()
    bias = operator.bias.read() if operator.bias else np.zeros(len(weight))
    stored = quantised_weights(network, node, weight, bias, data_scale, network.measured(operator.data).means)
    node.resize_inputs(3)
    for index, value in enumerate(stored, 1):
        node.replace_input_with(index, value)


def quantised_weights(
    network: Network, node: ir.Node, weight: Array, bias: Array, data_scale: Array, means: list[float] | None
) -> tuple[ir.Value, ir.Value]:
    """A convolution's weight and bias. `means` are those of its input's channels."""
    bias = bias.astype(np.float64)
    # A channel whose weights are all but zero needs a coarser scale, or its bias would overflow int32.
    scale = as_scale(np.maximum(channel_peaks(weight, 0) / MAX_7_BITS, np.abs(bias) / data_scale / _MAX_BIAS))
    values = quantise(weight, along(scale, 0, weight.ndim), ir.DataType.INT8, MAX_7_BITS)
    if means:
        # Rounding errors do not cancel over inputs that are mostly positive. The bias takes up their mean.
        groups = attribute(node, "group", 1)
        errors = (values * along(scale, 0, weight.ndim) - weight).reshape(*weight.shape[:2], -1).sum(2)
        bias -= (errors.reshape(groups, -1, weight.shape[1]) * np.reshape(means, (groups, 1, -1))).sum(2).ravel()
    bias_scale, limit = scale * data_scale, np.iinfo(np.int32).max
    with np.errstate(all="ignore"):
        bias_values = np.nan_to_num(np.rint(bias / bias_scale)).clip(-limit, limit).astype(np.int32)
    return dequantised(network, node, values, scale, 0), dequantised(network, node, bias_values, bias_scale, 0)
