"""Computing in a short float."""

from collections.abc import Callable, Collection, Container
from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.graph.editor import attribute, operand, standard_type
from tuner.precision.attention import find_attentions
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import PRODUCTS, Operator
from tuner.precision.rewrites.base import Rewrite, unseen_inputs
from tuner.precision.rewrites.light_nodes import Attachment, attach
from tuner.precision.rewrites.overflow import ATTENTION_MASK, OverflowGuard
from tuner.precision.rewrites.quantisers import dequantised_to, dequantiser, is_dequantised_weight, narrow_scale
from tuner.precision.rewrites.tensor_kinds import NORMS
from tuner.precision.speed import GPU, Speed
from tuner.precision.trained import Prequantised

_ARITHMETIC = ("Add", "BatchNormalization", "Clip", "Concat", "Div", "Max", "Min", "Mul", "PRelu", "Sub")
_ALL_INPUTS = (*PRODUCTS, *NORMS, *_ARITHMETIC)
_ACTIVATIONS = ("Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Softmax", "Tanh")
_MOVES = ("Expand", "Flatten", "Gather", "Identity", "Reshape", "Resize", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_FIRST_INPUT = (*_ACTIVATIONS, *_MOVES, "AveragePool", "GlobalAveragePool", "MaxPool", "Neg")
_QUANTISERS = ("DequantizeLinear", "QuantizeLinear")
_ATTENTION_LENGTHS = 6
_FLOAT = ir.DataType.FLOAT


class Cast(Rewrite):
    """Casts at a region's edges, with the attention and the activations that follow inside, as far as they fit."""

    scheme = Scheme.CAST

    def takes(self, operator: Operator) -> bool:
        return operator.weight.dtype == _FLOAT

    def watch(self, network: Network, calibration: Calibration) -> None:
        for node, attachment in castable_nodes(network).items():
            values = [operand(node, index) for index in attachment.inputs]
            for value in (*values, *node.outputs):
                if value.name and value not in network.constants:
                    calibration.watch_range(value)

    def objections(self, network: Network, nodes: Collection[ir.Node]) -> dict[ir.Node, str]:
        guard = OverflowGuard(network, self.element)
        reasons = {}
        for node in nodes:
            if not guard.holds(node, [0]) or not guard.holds_weights(node):
                reasons[node] = f"their values may not fit in {self.element.numpy().name}"
            elif node.op_type == "ConvTranspose" and self.element == ir.DataType.BFLOAT16:
                reasons[node] = "the compiler refuses a transposed convolution in bfloat16"
        return reasons | unseen_inputs(network, nodes)

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        self.convert(network, chosen)

    def would_convert(self, network: Network, chosen: Container[ir.Node]) -> set[ir.Node]:
        return set(_nodes_that_fit(network, OverflowGuard(network, self.element), chosen, self.element))

    def convert(
        self, network: Network, chosen: Container[ir.Node], own_weights: Container[ir.Node] = ()
    ) -> set[ir.Node]:
        """Gives the nodes that it converted. The caller replaces the weights of those in `own_weights`."""
        guard = OverflowGuard(network, self.element)
        converted = _nodes_that_fit(network, guard, chosen, self.element)
        # Found first, since the edits rewire the tensors that the guard knows.
        masks = set()
        for node, attachment in converted.items():
            for index in attachment.inputs:
                if guard.is_mask(node, index):
                    masks.add((node, index))
        narrow: dict[ir.Value, ir.Value] = {}
        for node, attachment in converted.items():
            if node.op_type == "DequantizeLinear":
                # Each converted reader gets one of its own.
                continue
            for index in attachment.inputs:
                if index == 1 and node in own_weights:
                    continue
                value = operand(node, index)
                if value in narrow:
                    node.replace_input_with(index, narrow[value])
                else:
                    node.replace_input_with(index, self._narrowed(network, guard, node, value, (node, index) in masks))
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", self.element)
            if node.op_type == "QuantizeLinear":
                scale = narrow_scale(network, node, self.element)
                assert scale is not None
                node.replace_input_with(1, network.constant(scale))
            else:
                narrow.update(_widen_results(network, node))
        return set(converted)

    def _narrowed(
        self, network: Network, guard: OverflowGuard, node: ir.Node, value: ir.Value, is_mask: bool
    ) -> ir.Value:
        """A finite mask stays finite, or a row that is all padding would give NaN. An infinite one stays infinite."""
        fixed = network.constants.get(value)
        if not fixed or is_dequantised_weight(value):
            fixed = None
            dequantised = dequantised_to(network, node, value, self.element)
            if dequantised and not is_mask:
                return dequantised
        if fixed:
            array = fixed.read()
            least = guard.mask_floor if is_mask else -guard.largest
            clipped = np.where(np.isinf(array), array, array.clip(least, guard.largest))
            return network.constant(clipped, self.element.numpy())
        add = partial(network.add, node)
        if is_mask:
            floor = network.constant(guard.mask_floor, np.float32)
            lowest_finite = network.constant(np.finfo(np.float32).min, np.float32)
            value = add("Where", add("Less", value, lowest_finite), value, add("Max", value, floor))
        return add("Cast", value, to=self.element)


class AroundQuantisers(Cast):
    """For operators that came with Q/DQ, which is kept. What lies between one DQ and the next Q is converted."""

    kind = Prequantised

    def objections(self, network: Network, nodes: Collection[ir.Node]) -> dict[ir.Node, str]:
        reasons = super().objections(network, nodes)
        for node in nodes:
            for index in (0, 1):
                source = dequantiser(operand(node, index))
                if source and narrow_scale(network, source, self.element) is None:
                    reasons[node] = f"their scales cannot be had in {self.element.numpy().name}"
        return reasons


HALF = Cast(ir.DataType.FLOAT16, opset=9, speed=Speed(GPU, 0.5))


def castable_nodes(network: Network) -> dict[ir.Node, Attachment]:
    """The heavy nodes, and every light one that could be converted with them, whatever its values."""
    return _attach(network, partial(_data_inputs, network))


def _attach(network: Network, data_inputs: Callable[[ir.Node], list[int]]) -> dict[ir.Node, Attachment]:
    graph = network.model.graph
    # Attention fuses only where both its products have one type, whatever region its value comes from.
    leaders = {attention.mix: attention.scores for attention in find_attentions(graph)}
    return attach(graph.all_nodes(), network.products, data_inputs, leaders=leaders)


def _nodes_that_fit(
    network: Network, guard: OverflowGuard, chosen: Container[ir.Node], element: ir.DataType
) -> dict[ir.Node, Attachment]:
    """The chosen nodes, and the light ones that go with them."""

    def data_inputs(node: ir.Node) -> list[int]:
        inputs = _data_inputs(network, node)
        if standard_type(node) in _QUANTISERS and narrow_scale(network, node, element) is None:
            return []
        if node in network.products or guard.holds(node, inputs):
            return inputs
        return []

    attached = _attach(network, data_inputs)
    return {node: attachment for node, attachment in attached.items() if attachment.heavy in chosen}


def _widen_results(network: Network, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """Gives the narrow result behind each wide one. The cast is pruned again where only converted nodes read it."""
    narrow = {}
    for value in node.outputs:
        if value.name:
            widen = partial(network.add, node, "Cast", value, to=_FLOAT)
            network.replace(value, widen)
            narrow[widen()] = value
    return narrow


def _data_inputs(network: Network, node: ir.Node) -> list[int]:
    """Those that must be narrow for the node to compute in a short float. None, for a node that never does."""
    if node in network.angle_nodes and node not in network.products:
        return []
    kind = standard_type(node)
    given = [index for index, value in enumerate(node.inputs) if value]
    if kind == "Attention":
        return _attention_inputs(network, node, given)
    if kind == "Split" or kind in _QUANTISERS:
        return [0]
    if len(node.outputs) > 1:
        return []
    if kind in _ALL_INPUTS:
        return given
    if kind == "Where":
        return given[1:]
    if kind in _FIRST_INPUT or (kind == "Cast" and attribute(node, "to") == _FLOAT):
        return [0]
    return []


def _attention_inputs(network: Network, node: ir.Node, given: list[int]) -> list[int]:
    inputs = [index for index in given if index < _ATTENTION_LENGTHS]
    if ATTENTION_MASK in inputs:
        mask_type = network.element_type(operand(node, ATTENTION_MASK))
        if not mask_type:
            return []
        if mask_type == ir.DataType.BOOL:
            inputs.remove(ATTENTION_MASK)
    return inputs
