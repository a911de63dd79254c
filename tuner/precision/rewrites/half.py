"""Quantising inside fp16, as NVIDIA's guide does: what is not quantised in a region computes in fp16."""

from collections.abc import Collection

import onnx_ir as ir

from tuner.graph.editor import operand
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.rewrites.base import Rewrite
from tuner.precision.rewrites.cast import HALF, castable_nodes

MIN_CHANNELS = 16
"""Tensor cores work on tiles at least this wide, so a narrower operator gains nothing."""


class InHalf(Rewrite):
    """A rewrite whose scales, and whose other nodes, are in fp16 wherever that holds their values."""

    def watch(self, network: Network, calibration: Calibration) -> None:
        HALF.watch(network, calibration)

    def to_half(
        self, network: Network, chosen: Collection[ir.Node], quantised: Collection[ir.Node]
    ) -> dict[ir.Node, ir.DataType]:
        """Gives the type in which each heavy node, and each light one that goes with it, now computes."""
        types = _own_types(network)
        for node in HALF.convert(network, _fitting(network, chosen), own_weights=set(quantised)):
            types[node] = HALF.element
        return types


def nodes_in_half(network: Network, chosen: Collection[ir.Node]) -> set[ir.Node]:
    """Those that will compute in fp16 after `to_half`. Nothing is edited."""
    already = {node for node, element in _own_types(network).items() if element == HALF.element}
    return already | HALF.would_convert(network, _fitting(network, chosen))


def _fitting(network: Network, chosen: Collection[ir.Node]) -> set[ir.Node]:
    wide = [node for node in chosen if HALF.takes(network.operators[node])]
    return set(wide) - HALF.objections(network, wide).keys()


def _own_types(network: Network) -> dict[ir.Node, ir.DataType]:
    types: dict[ir.Node, ir.DataType] = {}
    for node, attachment in castable_nodes(network).items():
        if node in network.products:
            types[node] = network.products[node].weight.dtype
        elif node.op_type == "Cast":
            # A float16 model may widen its attention, and only casts to float32 are attached.
            types[node] = ir.DataType.FLOAT
        else:
            sources = [operand(node, index).producer() for index in attachment.inputs]
            types[node] = next(types[source] for source in sources if source in types)
    return types


def is_wide_matrix(operator: Operator) -> bool:
    return operator.is_matrix and min(operator.channels) >= MIN_CHANNELS


def set_matrix(node: ir.Node, weight: ir.Value) -> None:
    """Give a product a weight that was made from `Operator.matrix`."""
    node.replace_input_with(1, weight)
    for name in ("alpha", "transB"):
        node.attributes.pop(name, None)
