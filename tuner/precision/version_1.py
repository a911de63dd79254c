"""The regions of version 1, whose names stand in users' commands, route files and caches. They must never change."""

from operator import attrgetter

import onnx_ir as ir

from tuner.backends.precision import PrecisionTraits, Scheme
from tuner.graph.editing import operand
from tuner.precision import naming, roles
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.roles import Role

_size = attrgetter("size")


def regions(network: Network, traits: PrecisionTraits) -> dict[str, list[Operator]]:
    operators = [operator for operator in network.operators.values() if _was_heavy(operator, traits)]
    convolutions = [operator for operator in operators if operator.is_convolution]
    blocks = [Role(_blocks(network.model.graph, convolutions))] if convolutions else []
    products = roles.product_roles([each for each in operators if not each.is_convolution], attrgetter("data"), _size)
    roles.part_if_few(blocks + products)
    roles.share_out(products, roles.product_regions(products), _size)
    roles.share_out(blocks, min(roles.MAX_REGIONS - sum(role.shares for role in products), roles.MAX_OF_A_KIND), _size)
    labels = naming.labels(blocks + products, naming.node_path)
    return {
        f"{label}{role.suffix(span)}": role.within(span)
        for role, label in zip(blocks + products, labels, strict=True)
        for span in role.spans()
    }


def formats(traits: PrecisionTraits) -> tuple[str, ...]:
    return ("fp16", "int8") if Scheme.CAST in traits.schemes else ("int8",)


def _was_heavy(operator: Operator, traits: PrecisionTraits) -> bool:
    node = operator.node
    if Scheme.DYNAMIC not in traits.schemes:
        was_taken = not operator.is_nested
    else:
        was_taken = not operator.is_convolution or (node.op_type == "Conv" and not operator.is_nested)
    fixed = [operand(node, 1), *filter(None, node.inputs[2:] if operator.is_convolution else ())]
    is_float = operator.weight.dtype == ir.DataType.FLOAT
    return was_taken and is_float and (operator.is_convolution or operator.is_matrix) and all(map(_was_constant, fixed))


def _was_constant(value: ir.Value) -> bool:
    while (node := value.producer()) and node.op_type in ("Identity", "Transpose", "ConstantOfShape"):
        if node.op_type == "ConstantOfShape" and "value" not in node.attributes:
            return False
        value = operand(node, 0)
    return node is None or (node.op_type == "Constant" and "value" in node.attributes)


def _blocks(graph: ir.Graph, convolutions: list[Operator]) -> list[roles.Unit]:
    gaps = roles.gaps(graph, convolutions)
    widest, units = roles.block_gap(gaps), [[convolutions[0]]]
    for gap, operator in zip(gaps, convolutions[1:], strict=True):
        if gap <= widest:
            units.append([])
        units[-1].append(operator)
    return units
