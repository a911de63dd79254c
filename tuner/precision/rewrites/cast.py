"""Computing in a short float."""

from collections.abc import Collection, Container
from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.graph.editor import attribute, operand, standard_type
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import PRODUCTS, Operator
from tuner.precision.rewrites.base import Rewrite, unseen_inputs
from tuner.precision.rewrites.light_nodes import Member, follow
from tuner.precision.rewrites.overflow import NORMS, Ranges

_ARITHMETIC = ("Add", "BatchNormalization", "Clip", "Concat", "Div", "Max", "Min", "Mul", "PRelu", "Sub")
_ALL_INPUTS = (*PRODUCTS, *NORMS, *_ARITHMETIC)
_ACTIVATIONS = ("Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Softmax", "Tanh")
_MOVES = ("Expand", "Flatten", "Gather", "Identity", "Reshape", "Resize", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_FIRST_INPUT = (*_ACTIVATIONS, *_MOVES, "AveragePool", "GlobalAveragePool", "MaxPool", "Neg")
_FLOAT = ir.DataType.FLOAT


class Cast(Rewrite):
    """Casts at a region's edges, with the attention and the activations that follow inside, as far as they fit."""

    scheme = Scheme.CAST

    def takes(self, operator: Operator) -> bool:
        return operator.weight.dtype == _FLOAT

    def watch(self, network: Network, calibration: Calibration) -> None:
        for node, member in light_members(network).items():
            for value in (*(operand(node, index) for index in member.inputs), *node.outputs):
                if value.name and value not in network.constants:
                    calibration.watch_range(value)

    def objections(self, network: Network, nodes: Collection[ir.Node]) -> dict[ir.Node, str]:
        ranges = Ranges(network, self.element)
        unfit = (node for node in nodes if not (ranges.holds(node, [0]) and ranges.holds_weights(node)))
        return dict.fromkeys(unfit, f"their values may not fit in {self.element.numpy().name}") | unseen_inputs(
            network, nodes
        )

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        self.convert(network, chosen)

    def convert(
        self, network: Network, chosen: Container[ir.Node], own_weights: Container[ir.Node] = ()
    ) -> set[ir.Node]:
        """Gives the nodes that it converted. The caller replaces the weights of those in `own_weights`."""
        ranges = Ranges(network, self.element)

        def data_inputs(node: ir.Node) -> list[int]:
            inputs = _data_inputs(network, node)
            return inputs if node in network.operators or ranges.holds(node, inputs) else []

        members = follow(network.model.graph.all_nodes(), network.operators, data_inputs)
        members = {node: member for node, member in members.items() if member.leader in chosen}
        masks = {
            (node, index) for node, each in members.items() for index in each.inputs if ranges.is_mask(node, index)
        }
        narrow: dict[ir.Value, ir.Value] = {}
        for node, member in members.items():
            for index in member.inputs:
                if index != 1 or node not in own_weights:
                    value, least = operand(node, index), ranges.mask if (node, index) in masks else None
                    node.replace_input_with(index, narrow.get(value) or self._cast(network, node, value, least, ranges))
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", self.element)
            for value in filter(lambda value: value.name, node.outputs):
                # Pruned again where only converted nodes read the result.
                widen = partial(network.add, node, "Cast", value, to=_FLOAT)
                network.replace(value, widen)
                narrow[widen()] = value
        return set(members)

    def _cast(self, network: Network, node: ir.Node, value: ir.Value, least: float | None, ranges: Ranges) -> ir.Value:
        """A finite mask stays finite, or a row that is all padding would give NaN. An infinite one stays infinite."""
        if fixed := network.constants.get(value):
            array = fixed.read()
            clipped = np.where(np.isinf(array), array, array.clip(least or -ranges.largest, ranges.largest))
            return network.constant(clipped, self.element.numpy())
        add = partial(network.add, node)
        if least:
            floor, lowest = (network.constant(each, np.float32) for each in (least, np.finfo(np.float32).min))
            value = add("Where", add("Less", value, lowest), value, add("Max", value, floor))
        return add("Cast", value, to=self.element)


def light_members(network: Network) -> dict[ir.Node, Member]:
    """Every node that could follow a heavy one, whatever its values."""
    return follow(network.model.graph.all_nodes(), network.operators, partial(_data_inputs, network))


def _data_inputs(network: Network, node: ir.Node) -> list[int]:
    if node in network.angle_nodes and node not in network.operators:
        return []
    kind, given = standard_type(node), [index for index, value in enumerate(node.inputs) if value]
    if kind == "Attention":
        # Its mask may be boolean, and its last input holds lengths.
        mask = network.type_of(operand(node, 3))[0] if 3 in given else ir.DataType.BOOL
        return [index for index in given if index < 6 and (index != 3 or mask != ir.DataType.BOOL)] if mask else []
    if len(node.outputs) > 1 and kind != "Split":
        return []
    if kind in (*_ALL_INPUTS, "Where"):
        return given[kind == "Where" :]
    return [0] if kind in (*_FIRST_INPUT, "Split") or (kind == "Cast" and attribute(node, "to") == _FLOAT) else []
