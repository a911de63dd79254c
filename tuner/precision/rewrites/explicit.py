"""Explicit quantisation, placed where TensorRT can fuse it."""

import math
from collections.abc import Collection, Container

import numpy as np
import onnx_ir as ir

from routes.knobs import Knob
from tuner.backends.precision import Scheme
from tuner.graph.constants import Array
from tuner.graph.editor import attribute, operand, sole_reader, standard_type
from tuner.precision.attention import Attention, find_attentions, fuses, readers, shaped_tensors
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.region import ATTENTION, CALIBRATION
from tuner.precision.rewrites import smoothing
from tuner.precision.rewrites.base import Rewrite, unexercised, unseen_inputs
from tuner.precision.rewrites.cast import HALF, castable_nodes
from tuner.precision.rewrites.half import MIN_CHANNELS, InHalf, nodes_in_half
from tuner.precision.rewrites.scales import as_scale, dequantised, largest, per_channel, rounded

# Which convolutions TensorRT is taken to have a fast kernel for. These were not measured on a GPU.
_MAX_FP8_FILTER = 32
_INT8_ALIGNMENT = 8


class Explicit(InHalf):
    """Symmetric Q/DQ on each operator's input and weight, and on a residual's skip input.

    Attention's products get it too where the route asks for that, and where they are known to stay fused.
    """

    scheme = Scheme.EXPLICIT
    clips = True

    def takes(self, operator: Operator) -> bool:
        return True

    def watch(self, network: Network, calibration: Calibration) -> None:
        super().watch(network, calibration)
        operands = _rounded_operands(network, network.operators)
        for attention in _plain_attentions(network):
            operands += attention.operands
            for value in shaped_tensors(attention):
                calibration.watch_shape(value)
        for node, index in operands:
            calibration.watch_distribution(operand(node, index))
        if self._smooths:
            smoothing.watch(network.operators.values(), calibration)

    def knobs(self, network: Network) -> list[Knob]:
        attentions = _plain_attentions(network)
        if network.is_measured:
            attentions = [attention for attention in attentions if self._fuses(network, attention)]
        return [CALIBRATION, ATTENTION] if attentions else [CALIBRATION]

    def performer(self, network: Network, operator: Operator) -> Rewrite:
        return self if self._gains(network, operator) else HALF

    def objections(self, network: Network, nodes: Collection[ir.Node]) -> dict[ir.Node, str]:
        return unseen_inputs(network, nodes)

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        quantised = dict.fromkeys(node for node in chosen if self._gains(network, network.operators[node]))
        attentions = self._attentions_to_quantise(network, chosen, quantised)
        operands = _rounded_operands(network, quantised)
        for attention in attentions:
            operands += attention.operands
        # Taken before the casts go in, whose results were not measured.
        peaks = {}
        for node, index in operands:
            low, high = network.clipped(operand(node, index))
            peaks[node, index] = max(high, -low)
        smoothed = smoothing.Smoothing()
        if self._smooths:
            # Smoothing those would divide a value whose grid was chosen for it as it is.
            smoothed = smoothing.smooth(network, quantised, spared={attention.result for attention in attentions})
        for node, peak in smoothed.peaks.items():
            peaks[node, 0] = min(peak, peaks[node, 0])

        types = self.to_half(network, chosen, quantised)
        zero = np.zeros((), self.element.numpy())
        for (node, index), peak in peaks.items():
            value = operand(node, index)
            if node in smoothed.unfolded:
                factors = network.constant(1 / smoothed.row_factors[node], types[node].numpy())
                value = network.add(node, "Mul", value, factors)
            scale = as_scale(peak / largest(self.element), types[node])
            node.replace_input_with(index, rounded(network, node, value, scale, zero))
        for node in quantised:
            self._quantise_weight(network, network.operators[node], smoothed, types[node])

    @property
    def _smooths(self) -> bool:
        """A float's steps grow with its values, so an outlier costs the other channels nothing."""
        return not self.element.is_floating_point()

    def _quantise_weight(
        self, network: Network, operator: Operator, smoothed: smoothing.Smoothing, scale_type: ir.DataType
    ) -> None:
        def compute() -> tuple[Array, Array]:
            return per_channel(smoothed.weight(operator), operator.output_axis, self.element, scale_type)

        node = operator.node
        values, scale = network.once((self, operator.name, scale_type, smoothed.key(node)), compute)
        node.replace_input_with(1, dequantised(network, node, values, scale, operator.output_axis))

    def _attentions_to_quantise(
        self, network: Network, chosen: Collection[ir.Node], quantised: Container[ir.Node]
    ) -> list[Attention]:
        """An 8-bit attention kernel also writes 8 bits, so the product that follows must read them."""
        if not network.quantises_attention:
            return []
        attached = castable_nodes(network)
        in_half = nodes_in_half(network, chosen)
        found = []
        for attention in _plain_attentions(network):
            if not in_half.issuperset((attention.scores, *attention.steps, attention.mix)):
                continue
            if attention.scores not in attached or attached[attention.scores].heavy not in quantised:
                continue
            following = readers(attention.result)
            if len(following) != 1 or following[0] not in quantised or attention.result.is_graph_output():
                continue
            is_seen = not unexercised(network, *(operand(node, index) for node, index in attention.operands))
            if is_seen and self._fuses(network, attention):
                found.append(attention)
        return found

    def _fuses(self, network: Network, attention: Attention) -> bool:
        return fuses(self.element, *map(network.measured, shaped_tensors(attention)))

    def _gains(self, network: Network, operator: Operator) -> bool:
        """Whether it is wide enough to be faster than in fp16."""
        inputs, outputs = operator.channels
        if not operator.is_convolution:
            has_one_row = network.measured(operator.data).size == inputs
            return min(inputs, outputs) >= MIN_CHANNELS and not has_one_row
        if operator.node.op_type == "ConvTranspose":
            # The compiler widens both its operands again, in kernels of their own.
            return False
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


def _plain_attentions(network: Network) -> list[Attention]:
    return [attention for attention in find_attentions(network.model.graph) if attention.is_plain]


def _rounded_operands(network: Network, quantised: Container[ir.Node]) -> list[tuple[ir.Node, int]]:
    """Those that go through Q/DQ, apart from attention's."""
    places = []
    for node in castable_nodes(network):
        if node in quantised:
            places.append((node, 0))
        elif standard_type(node) == "Add" and network.data.issuperset(node.inputs):
            for index in _skip_input(network, node, quantised):
                if not unexercised(network, operand(node, index)):
                    places.append((node, index))
    return places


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
