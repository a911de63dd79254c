"""Transposed convolutions in int8, for which ONNX Runtime has no kernel of their own.

One of stride s is a plain convolution with s times the output channels, which are then interleaved (Shi et al., "Is the
deconvolution layer the same as a convolutional layer?", 2016).
"""

import math
from collections.abc import Collection
from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.graph.constants import Array
from tuner.graph.editor import attribute, operand
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.rewrites.base import Rewrite, unexercised
from tuner.precision.rewrites.qlinear import FLOATS, grid, narrowed, quantised_weights, widened
from tuner.precision.rewrites.scales import rounded

_TO_THE_END = np.iinfo(np.int64).max


class Subpixel(Rewrite):
    """The convolution between Q/DQ, and the interleaving in float."""

    scheme = Scheme.QLINEAR
    clips = True

    def takes(self, operator: Operator) -> bool:
        node = operator.node
        if node.op_type != "ConvTranspose" or operator.weight.dtype not in FLOATS:
            return False
        if attribute(node, "auto_pad", "NOTSET") != "NOTSET" or "output_shape" in node.attributes:
            return False
        return bool(math.prod(attribute(node, "dilations", ())) == 1)

    def watch(self, network: Network, calibration: Calibration) -> None:
        for node, operator in self.operators(network).items():
            calibration.watch_distribution(operator.data)
            calibration.watch_distribution(node.outputs[0])
            calibration.watch_means(operator.data, len(operator.weight.shape), operator.channels[0])

    def objections(self, network: Network, nodes: Collection[ir.Node]) -> dict[ir.Node, str]:
        reasons = {}
        for node in nodes:
            reason = unexercised(network, operand(node, 0), node.outputs[0])
            if reason:
                reasons[node] = reason
        return reasons

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        for node in chosen:
            network.replace(node.outputs[0], partial(_convert, network, network.operators[node], self.has_wide_sums))


def _convert(network: Network, operator: Operator, has_wide_sums: bool) -> ir.Value:
    node = operator.node
    kernel = np.array(operator.weight.shape[2:])
    rank = len(kernel)
    strides = np.array(attribute(node, "strides", [1] * rank))
    pads = np.array(attribute(node, "pads", [0] * 2 * rank))
    taps = -(-kernel // strides)
    # The interleaved result is longer than the true one by this much at its end, or shorter, which more padding mends.
    surplus = taps * strides - kernel + pads[rank:] - attribute(node, "output_padding", 0)
    more_padding = np.maximum(-(surplus // strides), 0)
    surplus += more_padding * strides

    phases = _convolution(network, operator, strides, taps, more_padding, has_wide_sums)
    result = _interleaved(network, node, phases, operator.channels[1], strides)
    integers = partial(network.constant, dtype=np.int64)
    ends = [-int(count) if count else _TO_THE_END for count in surplus]
    result = network.add(node, "Slice", result, integers(pads[:rank]), integers(ends), integers(np.arange(2, 2 + rank)))
    return narrowed(network, node, result, operator.weight.dtype)


def _convolution(
    network: Network, operator: Operator, strides: Array, taps: Array, more_padding: Array, has_wide_sums: bool
) -> ir.Value:
    """In int8, with an output channel for each phase of each of the operator's own."""
    node = operator.node
    groups = attribute(node, "group", 1)
    weight = _phases(np.asarray(operator.weight.read(), np.float32), strides, taps, groups)
    own_bias = operator.bias.read() if operator.bias else np.zeros(operator.channels[1])
    bias = np.repeat(own_bias, strides.prod())
    data_grid = grid(network, operator.data)
    stored = quantised_weights(network, operator, weight, bias, data_grid.scale, has_wide_sums)
    data = rounded(network, node, widened(network, node, operator.data, operator.weight.dtype), *data_grid)
    pads = (taps - 1).tolist() + (taps - 1 + more_padding).tolist()
    result = network.add(node, "Conv", data, *stored, group=groups, pads=pads)
    return rounded(network, node, result, *grid(network, node.outputs[0]))


def _interleaved(network: Network, node: ir.Node, phases: ir.Value, channels: int, strides: Array) -> ir.Value:
    add = partial(network.add, node)
    integers = partial(network.constant, dtype=np.int64)
    rank = len(strides)
    sizes = add("Gather", add("Shape", phases), integers(np.arange(2, 2 + rank)))
    apart = add("Reshape", phases, add("Concat", integers([0, channels, *strides]), sizes, axis=0))
    # From batch × channel × phases × sizes, to each size followed by its phase.
    order = [0, 1]
    for axis in range(rank):
        order += [2 + rank + axis, 2 + axis]
    paired = add("Transpose", apart, perm=order)
    return add("Reshape", paired, add("Concat", integers([0, 0]), add("Mul", sizes, integers(strides)), axis=0))


def _phases(weight: Array, strides: Array, taps: Array, groups: int) -> Array:
    """From inputs × outputs × kernel to (outputs and their phases) × inputs × taps, with the taps reversed."""
    rank = len(strides)
    inputs = len(weight) // groups
    padding = [(0, 0), (0, 0)]
    split_kernel = []
    for tap_count, stride, size in zip(taps, strides, weight.shape[2:], strict=True):
        padding.append((0, tap_count * stride - size))
        split_kernel += [tap_count, stride]
    weight = np.pad(weight, padding).reshape(groups, inputs, -1, *split_kernel)
    tap_axes = range(3, 3 + 2 * rank, 2)
    phase_axes = range(4, 3 + 2 * rank, 2)
    weight = weight.transpose(0, 2, *phase_axes, 1, *tap_axes).reshape(-1, inputs, *taps)
    return np.flip(weight, tuple(range(2, 2 + rank)))
