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
from tuner.precision.rewrites.qlinear import grid, quantised_weights
from tuner.precision.rewrites.scales import rounded

_TO_THE_END = np.iinfo(np.int64).max


class Subpixel(Rewrite):
    """The convolution between Q/DQ, and the interleaving in float."""

    scheme, clips = Scheme.QLINEAR, True

    def takes(self, operator: Operator) -> bool:
        node = operator.node
        is_plain = attribute(node, "auto_pad", "NOTSET") == "NOTSET" and "output_shape" not in node.attributes
        is_dense = math.prod(attribute(node, "dilations", ())) == 1
        return node.op_type == "ConvTranspose" and operator.weight.dtype == ir.DataType.FLOAT and is_plain and is_dense

    def watch(self, network: Network, calibration: Calibration) -> None:
        for node, operator in self.operators(network).items():
            calibration.watch_distribution(operator.data)
            calibration.watch_distribution(node.outputs[0])
            calibration.watch_means(operator.data, len(operator.weight.shape), operator.channels[0])

    def objections(self, network: Network, nodes: Collection[ir.Node]) -> dict[ir.Node, str]:
        return {node: why for node in nodes if (why := unexercised(network, operand(node, 0), node.outputs[0]))}

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        for node in chosen:
            network.replace(node.outputs[0], partial(_convert, network, network.operators[node]))


def _convert(network: Network, operator: Operator) -> ir.Value:
    node, kernel, channels = operator.node, np.array(operator.weight.shape[2:]), operator.channels[1]
    add, rank, groups = partial(network.add, node), len(kernel), attribute(node, "group", 1)
    strides = np.array(attribute(node, "strides", [1] * rank))
    pads, extra = np.array(attribute(node, "pads", [0] * 2 * rank)), attribute(node, "output_padding", 0)
    taps = -(-kernel // strides)
    weight = _phases(operator.weight.read(), strides, taps, groups)
    bias = np.repeat(operator.bias.read() if operator.bias else np.zeros(channels), strides.prod())
    # The interleaved result is longer than the true one by this much at its end, or shorter, which more padding mends.
    surplus = taps * strides - kernel + pads[rank:] - extra
    more = np.maximum(-(surplus // strides), 0)
    data_grid, means = grid(network, operator.data), network.measured(operator.data).means
    stored = quantised_weights(network, node, weight, bias, data_grid[0], means)
    data = rounded(network, node, operator.data, *data_grid)
    result = add("Conv", data, *stored, group=groups, pads=[*(taps - 1).tolist(), *(taps - 1 + more).tolist()])
    result = rounded(network, node, result, *grid(network, node.outputs[0]))

    def integers(values: Array | list[int]) -> ir.Value:
        return network.constant(values, np.int64)

    sizes = add("Gather", add("Shape", result), integers(np.arange(2, 2 + rank)))
    result = add("Reshape", result, add("Concat", integers([0, channels, *strides]), sizes, axis=0))
    result = add("Transpose", result, perm=[0, 1, *(axis for at in range(rank) for axis in (2 + rank + at, 2 + at))])
    result = add("Reshape", result, add("Concat", integers([0, 0]), add("Mul", sizes, integers(strides)), axis=0))
    ends = [-int(count) or _TO_THE_END for count in surplus + more * strides]
    return add("Slice", result, integers(pads[:rank]), integers(ends), integers(np.arange(2, 2 + rank)))


def _phases(weight: Array, strides: Array, taps: Array, groups: int) -> Array:
    """From inputs × outputs × kernel to (outputs and their phases) × inputs × taps, with the taps reversed."""
    rank, inputs = len(strides), len(weight) // groups
    weight = np.pad(weight, [(0, 0), (0, 0), *((0, more) for more in taps * strides - weight.shape[2:])])
    weight = weight.reshape(groups, inputs, -1, *(size for pair in zip(taps, strides, strict=True) for size in pair))
    weight = weight.transpose(0, 2, *range(4, 3 + 2 * rank, 2), 1, *range(3, 3 + 2 * rank, 2))
    return np.flip(weight.reshape(-1, inputs, *taps), tuple(range(2, 2 + rank)))
