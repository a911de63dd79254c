"""Convolutions that stay in int8 from one to the next."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.graph.constants import Array
from tuner.graph.editor import attribute, operand, sole_reader, standard_type
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.rewrites.base import Rewrite, unexercised
from tuner.precision.rewrites.light_nodes import Attachment, attach
from tuner.precision.rewrites.scales import (
    MAX_7_BITS,
    along,
    as_scale,
    channel_peaks,
    dequantised,
    largest,
    quantise,
    rounded,
)

_KEEPS_RANGE = ("MaxPool", "Resize")
_ALL_INPUTS = ("Add", "Concat", "Mul")
_FIRST_INPUT = (*_KEEPS_RANGE, "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")
_FUSED_ACTIVATIONS = ("Clip", "Relu")
_MAX_BIAS = 1 << 30
"""Half of int32, which leaves the other half for the sum that it is added to."""
_UINT8_STEPS = 255
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
"""Q/DQ works on float32, so the other is widened at each edge of what is converted."""


class Grid(NamedTuple):
    """The values that a tensor is rounded to."""

    scale: Array
    zero: Array


class QLinear(Rewrite):
    """uint8 Q/DQ around each convolution, and around each node between two that has an int8 kernel."""

    scheme = Scheme.QLINEAR
    clips = True

    def takes(self, operator: Operator) -> bool:
        return operator.node.op_type == "Conv" and operator.weight.dtype in FLOATS

    def watch(self, network: Network, calibration: Calibration) -> None:
        for node, attachment in self._quantisable_nodes(network).items():
            for value in _rounded_tensors(node, attachment):
                calibration.watch_distribution(value)
            if attachment.heavy is node:
                operator = network.operators[node]
                calibration.watch_means(operator.data, len(operator.weight.shape), operator.channels[0])

    def objections(self, network: Network, nodes: Collection[ir.Node]) -> dict[ir.Node, str]:
        reasons = {}
        for node in nodes:
            reason = unexercised(network, operand(node, 0), _result(node))
            if reason:
                reasons[node] = reason
        return reasons

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        nodes = self._quantisable_nodes(network)
        grids = _grids(network, nodes)
        already_rounded: dict[tuple[ir.Graph | None, str | None], ir.Value] = {}
        for node, attachment in nodes.items():
            if attachment.heavy not in chosen:
                continue
            if attachment.heavy is node:
                _convert_weights(
                    network, network.operators[node], grids[operand(node, 0).name].scale, self.has_wide_sums
                )
            dtype = network.operators[attachment.heavy].weight.dtype
            for index in attachment.inputs:
                value = operand(node, index)
                on_grid = already_rounded.get((node.graph, value.name))
                if on_grid is None:
                    on_grid = rounded(network, node, widened(network, node, value, dtype), *grids[value.name])
                node.replace_input_with(index, on_grid)
            name = _result(node).name
            already_rounded[node.graph, name] = _round_result(network, node, grids[name], dtype)

    def _quantisable_nodes(self, network: Network) -> dict[ir.Node, Attachment]:
        convolutions = self.operators(network)

        def data_inputs(node: ir.Node) -> list[int]:
            if node in convolutions:
                return [0]
            return _light_inputs(network, node)

        nodes = attach(network.model.graph.all_nodes(), convolutions, data_inputs, lambda node: [_result(node)])
        # What follows the last convolution stays in float: a detector's head, for one, joins values of unlike ranges.
        wanted = set[ir.Value | None]()
        for node in reversed(list(nodes)):
            if node in convolutions or _result(node) in wanted:
                wanted.update(node.inputs[index] for index in nodes[node].inputs)
            else:
                del nodes[node]
        return nodes


def widened(network: Network, place: ir.Node, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """A value of that type, in float32."""
    if dtype == ir.DataType.FLOAT:
        return value
    return network.add(place, "Cast", value, to=ir.DataType.FLOAT)


def narrowed(network: Network, place: ir.Node, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """A float32 value, in that type."""
    if dtype == ir.DataType.FLOAT:
        return value
    return network.add(place, "Cast", value, to=dtype)


def _round_result(network: Network, node: ir.Node, result_grid: Grid, dtype: ir.DataType) -> ir.Value:
    """Gives the rounded result in float32. Its readers get it in the model's own type."""
    result = _result(node)
    activation = result.producer()
    if activation and activation is not node and dtype != ir.DataType.FLOAT:
        node.outputs[0].type = None
        for index, bound in enumerate(activation.inputs):
            if index and bound:
                activation.replace_input_with(index, widened(network, node, bound, dtype))

    def on_grid() -> ir.Value:
        return rounded(network, node, result, *result_grid)

    network.replace(result, lambda: narrowed(network, node, on_grid(), dtype))
    return on_grid()


def grid(network: Network, value: ir.Value) -> Grid:
    low, high = network.clipped(value)
    scale = (high - low) / _UINT8_STEPS
    if not scale >= np.finfo(np.float32).tiny:
        scale = 1
    return Grid(np.array(scale, np.float32), np.array(round(-low / scale), np.uint8))


def quantised_weights(
    network: Network, operator: Operator, weight: Array, bias: Array, data_scale: Array, has_wide_sums: bool
) -> tuple[ir.Value, ir.Value]:
    """For the operator's convolution, or for one that takes its place on the same input."""
    node = operator.node
    means = network.measured(operator.data).means
    peak = largest(ir.DataType.INT8) if has_wide_sums else MAX_7_BITS
    bias = bias.astype(np.float64)
    # A channel whose weights are all but zero needs a coarser scale, or its bias would overflow int32.
    scale = as_scale(np.maximum(channel_peaks(weight, 0) / peak, np.abs(bias) / data_scale / _MAX_BIAS))
    steps = along(scale, 0, weight.ndim)
    values = quantise(weight, steps, ir.DataType.INT8, peak)
    if means:
        # Rounding errors do not cancel over inputs that are mostly positive. The bias takes up their mean.
        bias -= _mean_results(values * steps - weight, means, attribute(node, "group", 1))
    bias_scale = scale * data_scale
    limit = np.iinfo(np.int32).max
    with np.errstate(all="ignore"):
        bias_values = np.nan_to_num(np.rint(bias / bias_scale)).clip(-limit, limit).astype(np.int32)
    return dequantised(network, node, values, scale, 0), dequantised(network, node, bias_values, bias_scale, 0)


def _mean_results(weight: Array, means: list[float], groups: int) -> Array:
    """Of each output channel, for an input whose channels have these means."""
    outputs, inputs_per_group = weight.shape[:2]
    filter_sums = weight.reshape(outputs, inputs_per_group, -1).sum(2)
    terms = filter_sums.reshape(groups, -1, inputs_per_group) * np.reshape(means, (groups, 1, -1))
    return np.asarray(terms.sum(2).ravel())


def _light_inputs(network: Network, node: ir.Node) -> list[int]:
    """Those that are rounded where the node runs in int8. None, for a node that cannot."""
    kind = standard_type(node)
    if node in network.angle_nodes:
        return []
    if kind in _ALL_INPUTS and not any(value in network.constants for value in node.inputs):
        inputs = list(range(len(node.inputs)))
    elif kind in _FIRST_INPUT and len(node.outputs) == 1:
        inputs = [0]
    else:
        return []
    if unexercised(network, *(operand(node, index) for index in inputs), _result(node)):
        return []
    return inputs


def _result(node: ir.Node) -> ir.Value:
    """The tensor to quantise, which lies after any activation that the runtime fuses with the node."""
    own = node.outputs[0]
    if node.op_type not in ("Add", "Conv"):
        return own
    reader = sole_reader(own)
    if reader and standard_type(reader) in _FUSED_ACTIVATIONS and reader.inputs[0] is own:
        return reader.outputs[0]
    return own


def _rounded_tensors(node: ir.Node, attachment: Attachment) -> list[ir.Value]:
    inputs = [operand(node, index) for index in attachment.inputs]
    return [*inputs, _result(node)]


def _grids(network: Network, nodes: dict[ir.Node, Attachment]) -> dict[str | None, Grid]:
    """By name, which a tensor's replacement takes over."""
    grids: dict[str | None, Grid] = {}
    for node, attachment in nodes.items():
        for value in _rounded_tensors(node, attachment):
            grids.setdefault(value.name, grid(network, value))
        # The runtime stays in int8 across such a node only if both sides have one scale.
        if node.op_type in _KEEPS_RANGE:
            grids[_result(node).name] = grids[operand(node, 0).name]
    return grids


def _convert_weights(network: Network, operator: Operator, data_scale: Array, has_wide_sums: bool) -> None:
    node = operator.node
    weight = np.asarray(operator.weight.read(), np.float32)
    bias = operator.bias.read() if operator.bias else np.zeros(len(weight))
    new_weight, new_bias = quantised_weights(network, operator, weight, bias, data_scale, has_wide_sums)
    node.resize_inputs(3)
    node.replace_input_with(1, new_weight)
    node.replace_input_with(2, new_bias)
