"""Quantising inside fp16, as NVIDIA's guide does: what is not quantised in a region computes in fp16."""

from collections.abc import Callable, Collection

import onnx_ir as ir

from tuner.graph.editor import operand
from tuner.precision.calibration import Calibration
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.rewrites.base import Rewrite
from tuner.precision.rewrites.cast import Cast, light_members

MIN_CHANNELS = 16
"""Tensor cores work on tiles at least this wide, so a narrower operator gains nothing."""
_HALF, _FLOAT = Cast(ir.DataType.FLOAT16, opset=9), ir.DataType.FLOAT


class InHalf(Rewrite):
    """A rewrite whose scales, and whose other nodes, are in fp16 wherever that holds their values."""

    def watch(self, network: Network, calibration: Calibration) -> None:
        _HALF.watch(network, calibration)

    def to_half(
        self, network: Network, chosen: Collection[ir.Node], quantised: Collection[ir.Node]
    ) -> Callable[[ir.Node], ir.DataType]:
        """Gives the type in which each chosen node, or any that follows one, now computes."""
        types: dict[ir.Node | None, ir.DataType] = {}
        for node, member in light_members(network).items():
            sources = (operand(node, index).producer() for index in member.inputs)
            if node in network.operators:
                types[node] = network.operators[node].weight.dtype
            else:
                # A float16 model may widen its attention, and only casts to float32 are members.
                types[node] = _FLOAT if node.op_type == "Cast" else next(filter(None, map(types.get, sources)))
        wide = [node for node in chosen if _HALF.takes(network.operators[node])]
        halves = _HALF.convert(network, set(wide) - _HALF.objections(network, wide).keys(), set(quantised))
        return lambda node: _HALF.element if node in halves else types[node]


def is_wide_matrix(operator: Operator) -> bool:
    return operator.is_matrix and min(operator.channels) >= MIN_CHANNELS


def set_matrix(node: ir.Node, weight: ir.Value) -> None:
    """Give a product a weight that was made from `Operator.matrix`."""
    node.replace_input_with(1, weight)
    for name in ("alpha", "transB"):
        node.attributes.pop(name, None)
