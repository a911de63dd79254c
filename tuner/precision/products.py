"""Rewriting the rarer spellings of a product with fixed weights as rows times weights, the one that formats take."""

import math
from collections.abc import Callable
from functools import partial
from string import ascii_uppercase

import numpy as np
import onnx_ir as ir

from tuner.graph.editor import attribute, operand, standard_type
from tuner.precision.hidden_weights import expose_weights
from tuner.precision.network import Network
from tuner.precision.operators import Operator

_ELLIPSIS = "..."


def normalise(network: Network) -> bool:
    """Whether anything changed, in which case the network must be read again."""
    changes = [expose_weights(network)]
    for node in list(network.model.graph.all_nodes()):
        is_product = standard_type(node) in ("Einsum", "Gemm", "MatMul") and node not in network.operators
        fixed = [value in network.constants for value in node.inputs[: 2 + (node.op_type == "Einsum")]]
        if is_product and sorted(fixed) == [False, True] and (equation := _equation(network, node, fixed.index(True))):
            changes.append(_as_matmul(network, node, fixed.index(True), *equation))
    if any(changes):
        network.finish()
    return any(changes)


def _equation(network: Network, node: ir.Node, weight_index: int) -> tuple[list[str], str] | None:
    """A letter for each axis of both operands and of the result."""
    weight_rank = network.type_of(operand(node, weight_index))[1]
    if node.op_type == "Gemm":
        terms = ["km" if attribute(node, "transA") else "mk", "nk" if attribute(node, "transB") else "kn"]
        return (terms, "mn") if weight_index == 0 or attribute(node, "transA") else None
    if weight_rank is None or (node.op_type == "MatMul" and weight_index == 1 and weight_rank > 1):
        return None
    ranks = [network.type_of(operand(node, index))[1] for index in (0, 1)]
    if node.op_type == "Einsum":
        left, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
        terms = left.split(",")
        if not arrow:
            once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
            result = _ELLIPSIS * (_ELLIPSIS in left) + "".join(once)
    else:
        terms = ["k" if ranks[0] == 1 else "...mk", "k" if ranks[1] == 1 else "...kn"]
        result = _ELLIPSIS + "m" * (ranks[0] != 1) + "n" * (ranks[1] != 1)
    if any(_ELLIPSIS in term and rank is None for term, rank in zip(terms, ranks, strict=True)):
        return None
    spare = "".join(letter for letter in ascii_uppercase if letter not in "".join(terms))
    hidden = [(rank or 0) - len(term) + 3 if _ELLIPSIS in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    terms = [term.replace(_ELLIPSIS, spare[:count][::-1]) for term, count in zip(terms, hidden, strict=True)]
    return terms, result.replace(_ELLIPSIS, spare[: max(hidden)][::-1])


def _as_matmul(network: Network, node: ir.Node, weight_index: int, terms: list[str], result: str) -> bool:
    own, other = terms[weight_index], terms[1 - weight_index]
    weight, data = operand(node, weight_index), operand(node, 1 - weight_index)
    stack = [letter for letter in own if letter in other and letter in result]
    inner = [letter for letter in own if letter in other and letter not in result]
    outer, rows = [letter for letter in own if letter not in other], [letter for letter in other if letter not in own]
    constant = network.constants.get(weight)
    is_plain = all(len(set(term)) == len(term) for term in terms) and sorted(stack + rows + outer) == sorted(result)
    if not (constant and is_plain and inner and len(constant.shape) == len(own) and (rows or not stack)):
        return False
    sizes, add, name = dict(zip(own, constant.shape, strict=True)), partial(network.add, node), node.name

    def ordered(value: ir.Value, now: str, wanted: list[str]) -> ir.Value:
        return value if list(now) == wanted else add("Transpose", value, perm=list(map(now.index, wanted)))

    def product() -> ir.Value:
        # In a shape, 0 copies the size of that axis.
        kept, matrix = [0] * len(stack + rows), [math.prod(map(sizes.__getitem__, part)) for part in (inner, outer)]
        left, right = ordered(data, other, stack + rows + inner), ordered(weight, own, stack + inner + outer)
        if len(inner) > 1:
            left = network.reshape(node, left, [*kept, matrix[0]])
        if stack or (len(inner), len(outer)) != (1, 1):
            padding = [1] * (len(rows) - 1 if stack else 0)
            right = network.reshape(node, right, [*map(sizes.__getitem__, stack), *padding, *matrix])
        value = add("MatMul", left, right)
        (value.producer() or node).name = name
        if len(outer) != 1:
            value = network.reshape(node, value, [*kept, *map(sizes.__getitem__, outer)])
        value = ordered(value, "".join(stack + rows + outer), list(result))
        return gemm_ending(network, node, value, constant.dtype, attribute(node, "alpha", 1.0))

    network.replace(node.outputs[0], product)
    return True


def gemm_ending(network: Network, node: ir.Node, product: ir.Value, dtype: ir.DataType, alpha: float = 1) -> ir.Value:
    """Add what a Gemm adds. Any other node's product stays as it is."""

    def scaled(value: ir.Value, factor: float) -> ir.Value:
        return (
            value if factor == 1 else network.add(node, "Mul", value, network.constant(np.array(factor, dtype.numpy())))
        )

    addend, beta = (*node.inputs, None)[2], attribute(node, "beta", 1.0)
    product = scaled(product, alpha)
    return network.add(node, "Add", product, scaled(addend, beta)) if addend and beta else product


def in_float32(network: Network, operator: Operator, multiply: Callable[[ir.Value], ir.Value]) -> None:
    """Replace a product by `multiply`, which takes and gives float32, whatever the type of the model."""
    node, dtype = operator.node, operator.weight.dtype

    def cast(value: ir.Value, to: ir.DataType) -> ir.Value:
        return value if dtype == ir.DataType.FLOAT else network.add(node, "Cast", value, to=to)

    product = cast(multiply(cast(operator.data, ir.DataType.FLOAT)), dtype)
    network.replace(node.outputs[0], lambda: gemm_ending(network, node, product, dtype))
