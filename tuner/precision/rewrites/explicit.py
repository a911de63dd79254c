"""Explicit quantisation, placed where TensorRT can fuse it."""

import math
from collections.abc import Collection, Container

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.graph.editor import attribute, operand, sole_reader, standard_type
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.rewrites.base import unexercised, unseen_inputs
from tuner.precision.rewrites.cast import castable_nodes
from tuner.precision.rewrites.half import MIN_CHANNELS, InHalf
from tuner.precision.rewrites.scales import as_scale, dequantised, largest, per_channel, rounded

# Which convolutions TensorRT is taken to have a fast kernel for. These were not measured on a GPU.
_MAX_FP8_FILTER = 32
_INT8_ALIGNMENT = 8


class Explicit(InHalf):
    """Symmetric Q/DQ on each operator's input and weight, on attention's products and on a residual's skip input."""

    scheme = Scheme.EXPLICIT
    clips = True

    def takes(self, operator: Operator) -> bool:
        return True

    def watch(self, network: Network, calibration: Calibration) -> None:
        super().watch(network, calibration)
        for node, index in _rounded_operands(network, network.operators):
            calibration.watch_distribution(operand(node, index))

    def objections(self, network: Network, nodes: Collection[ir.Node]) -> dict[ir.Node, str]:
        return unseen_inputs(network, nodes)

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        quantised = dict.fromkeys(node for node in chosen if self._gains(network, network.operators[node]))
        # Taken before the casts go in, whose results were not measured.
        peaks = {}
        for node, index in _rounded_operands(network, quantised):
            low, high = network.clipped(operand(node, index))
            peaks[node, index] = max(high, -low)
        types = self.to_half(network, chosen, quantised)
        zero = np.zeros((), self.element.numpy())
        for (node, index), peak in peaks.items():
            scale = as_scale(peak / largest(self.element), types[node])
            node.replace_input_with(index, rounded(network, node, operand(node, index), scale, zero))
        for node in quantised:
            operator = network.operators[node]
            values, scale = per_channel(operator.weight.read(), operator.output_axis, self.element, types[node])
            node.replace_input_with(1, dequantised(network, node, values, scale, operator.output_axis))

    def _gains(self, network: Network, operator: Operator) -> bool:
        """Whether it is wide enough to be faster than in fp16."""
        inputs, outputs = operator.channels
        if not operator.is_convolution:
            has_one_row = network.measured(operator.data).size == inputs
            return min(inputs, outputs) >= MIN_CHANNELS and not has_one_row
        groups = attribute(operator.node, "group", 1)
        filter_size = math.prod(operator.weight.shape[2:])
        width = min(inputs // groups, outputs)
        if self.element.is_floating_point():
            return width > MIN_CHANNELS and filter_size <= _MAX_FP8_FILTER
        if width >= MIN_CHANNELS:
            return True
        # int8 also has kernels for a first layer of few channels, and for depthwise layers.
        if groups > 1 and filter_size == 1:
            return False
        return any(count >= MIN_CHANNELS and count % _INT8_ALIGNMENT == 0 for count in (inputs, outputs))


def _rounded_operands(network: Network, quantised: Container[ir.Node]) -> list[tuple[ir.Node, int]]:
    """Those that go through Q/DQ."""
    places = []
    for node, attachment in castable_nodes(network).items():
        if node in quantised:
            places.append((node, 0))
        elif node not in network.operators:
            for index in _light_operands(network, node, attachment.heavy, quantised):
                places.append((node, index))
    return places


def _light_operands(network: Network, node: ir.Node, heavy: ir.Node, quantised: Container[ir.Node]) -> list[int]:
    if len(node.inputs) != 2 or not network.data.issuperset(node.inputs):
        return []
    indices = []
    if standard_type(node) == "MatMul" and heavy in quantised:
        indices = [0, 1]
    elif standard_type(node) == "Add":
        indices = _skip_input(network, node, quantised)
    if unexercised(network, *(operand(node, index) for index in indices)):
        return []
    return indices


def _skip_input(network: Network, add: ir.Node, quantised: Container[ir.Node]) -> list[int]:
    """With that one quantised and the other not, the convolution, the Add and a ReLU become one kernel."""
    depths = {}
    for index in (0, 1):
        value = operand(add, index)
        source = value.producer()
        if source in network.operators and source.op_type == "Conv" and sole_reader(value) is add:
            depths[index] = network.depths[value]
    if not depths:
        return []
    main = max(depths, key=depths.__getitem__)
    if operand(add, main).producer() not in quantised:
        return []
    return [1 - main]
