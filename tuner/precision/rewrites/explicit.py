"""Explicit quantisation, placed where TensorRT can fuse it."""

import math
from collections.abc import Collection, Container, Iterator

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.graph.editor import attribute, operand, sole_reader, standard_type
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.rewrites.base import unexercised, unseen_inputs
from tuner.precision.rewrites.cast import light_members
from tuner.precision.rewrites.half import MIN_CHANNELS, InHalf
from tuner.precision.rewrites.scales import as_scale, dequantised, largest, per_channel, rounded

_MAX_FP8_FILTER, _INT8_ALIGNMENT = 32, 8


class Explicit(InHalf):
    """Symmetric Q/DQ on each operator's input and weight, on attention's products and on a residual's skip input."""

    scheme, clips = Scheme.EXPLICIT, True

    def takes(self, operator: Operator) -> bool:
        return True

    def watch(self, network: Network, calibration: Calibration) -> None:
        super().watch(network, calibration)
        for node, index in self._places(network, network.operators):
            calibration.watch_distribution(operand(node, index))

    def objections(self, network: Network, nodes: Collection[ir.Node]) -> dict[ir.Node, str]:
        return unseen_inputs(network, nodes)

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        quantised = dict.fromkeys(node for node in chosen if self._gains(network, network.operators[node]))
        ranges = {(node, at): network.clipped(operand(node, at)) for node, at in self._places(network, quantised)}
        type_of = self.to_half(network, chosen, quantised)
        zero = np.zeros((), self.element.numpy())
        for (node, index), (low, high) in ranges.items():
            scale = as_scale(max(high, -low) / largest(self.element), type_of(node))
            node.replace_input_with(index, rounded(network, node, operand(node, index), scale, zero))
        for node in quantised:
            weight, axis = network.operators[node].weight.read(), network.operators[node].output_axis
            values, scale = per_channel(weight, axis, self.element, type_of(node))
            node.replace_input_with(1, dequantised(network, node, values, scale, axis))

    def _gains(self, network: Network, operator: Operator) -> bool:
        inputs, outputs = operator.channels
        if not operator.is_convolution:
            has_one_row = network.measured(operator.data).size == inputs
            return min(inputs, outputs) >= MIN_CHANNELS and not has_one_row
        groups, filter_size = attribute(operator.node, "group", 1), math.prod(operator.weight.shape[2:])
        if self.element.is_floating_point():
            return min(inputs // groups, outputs) > MIN_CHANNELS and filter_size <= _MAX_FP8_FILTER
        # int8 also has kernels for a first layer of few channels, and for depthwise layers.
        is_aligned = any(count >= MIN_CHANNELS and count % _INT8_ALIGNMENT == 0 for count in (inputs, outputs))
        return min(inputs // groups, outputs) >= MIN_CHANNELS or (is_aligned and (groups == 1 or filter_size > 1))

    def _places(self, network: Network, quantised: Container[ir.Node]) -> Iterator[tuple[ir.Node, int]]:
        """The operands that go through Q/DQ."""
        for node, member in light_members(network).items():
            inputs: tuple[int, ...] = ()
            if node in network.operators:
                inputs = (0,) if node in quantised else ()
            elif all(value in network.data for value in node.inputs) and len(node.inputs) == 2:
                if standard_type(node) == "MatMul" and member.leader in quantised:
                    inputs = (0, 1)
                elif standard_type(node) == "Add":
                    inputs = _skip_input(network, node, quantised)
            if node in network.operators or not unexercised(network, *(operand(node, index) for index in inputs)):
                yield from ((node, index) for index in inputs)


def _skip_input(network: Network, add: ir.Node, quantised: Container[ir.Node]) -> tuple[int, ...]:
    """With that one quantised and the other not, the convolution, the Add and a ReLU become one kernel."""
    fusable = {
        index: network.depths[value]
        for index, value in enumerate(add.inputs)
        if value and (node := value.producer()) and node.op_type == "Conv" and sole_reader(value) is add
        if node in network.operators
    }
    main = max(fusable, key=fusable.__getitem__, default=None)
    return (1 - main,) if main is not None and operand(add, main).producer() in quantised else ()
