"""Products with fixed weights. Formats take them as rows times weights, so each rarer spelling is rewritten as that."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from string import ascii_uppercase

import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Constant
from tuner.graph.editor import attribute, operand, standard_type
from tuner.graph.functions import REVEALED
from tuner.precision.hidden_weights import reveal_weights
from tuner.precision.network import Network
from tuner.precision.operators import Operator

_ELLIPSIS = "..."

_Equation = tuple[list[str], str]
"""As Einsum writes it: a letter for each axis of both operands, and of the result."""


@dataclass(frozen=True)
class _Axes:
    """The letters of a product's axes, sorted by the part that they play."""

    data: str
    weight: str
    result: str

    @property
    def stack(self) -> str:
        """Each index along these has a matrix of its own."""
        return "".join(letter for letter in self.weight if letter in self.data and letter in self.result)

    @property
    def summed(self) -> str:
        return "".join(letter for letter in self.weight if letter in self.data and letter not in self.result)

    @property
    def rows(self) -> str:
        return "".join(letter for letter in self.data if letter not in self.weight)

    @property
    def columns(self) -> str:
        return "".join(letter for letter in self.weight if letter not in self.data)

    def is_matrix_product(self) -> bool:
        takes_a_diagonal = len(set(self.data)) < len(self.data) or len(set(self.weight)) < len(self.weight)
        if takes_a_diagonal or not self.summed:
            return False
        if self.stack and not self.rows:
            return False
        return sorted(self.stack + self.rows + self.columns) == sorted(self.result)


def normalise(network: Network) -> bool:
    """Whether anything changed, in which case the network must be read again."""
    is_changed = reveal_weights(network)
    for node in list(network.model.graph.all_nodes()):
        if standard_type(node) in ("Einsum", "Gemm", "MatMul") and node not in network.operators:
            is_changed |= _rewrite_as_matmul(network, node)
    if is_changed:
        network.finish()
    return is_changed


def in_float32(network: Network, operator: Operator, multiply: Callable[[ir.Value], ir.Value]) -> None:
    """Replace a product by `multiply`, which takes and gives float32, whatever the type of the model."""
    node = operator.node
    dtype = operator.weight.dtype
    if dtype == ir.DataType.FLOAT:
        product = multiply(operator.data)
    else:
        wide_data = network.add(node, "Cast", operator.data, to=ir.DataType.FLOAT)
        product = network.add(node, "Cast", multiply(wide_data), to=dtype)
    network.replace(node.outputs[0], partial(_plus_addend, network, node, product, dtype))


def _rewrite_as_matmul(network: Network, node: ir.Node) -> bool:
    """Whether it could."""
    factors = node.inputs[:2] if node.op_type == "Gemm" else node.inputs
    fixed = [index for index, value in enumerate(factors) if value in network.constants]
    if len(factors) != 2 or len(fixed) != 1:
        return False
    weight_index = fixed[0]
    equation = _equation(network, node, weight_index)
    weight = network.constants.get(factors[weight_index])
    if not equation or not weight:
        return False
    terms, result = equation
    axes = _Axes(terms[1 - weight_index], terms[weight_index], result)
    if not axes.is_matrix_product() or len(weight.shape) != len(axes.weight):
        return False
    network.replace(node.outputs[0], partial(_matmul, network, node, weight_index, weight, axes))
    return True


def _equation(network: Network, node: ir.Node, weight_index: int) -> _Equation | None:
    """None where the product is already rows times weights, or where a rank that is needed is not known."""
    if node.op_type == "Gemm":
        return _gemm_equation(node, weight_index)
    weight_rank = network.rank(operand(node, weight_index))
    if weight_rank is None:
        return None
    if node.op_type == "MatMul" and weight_index == 1 and weight_rank > 1:
        return None
    ranks = [network.rank(operand(node, 0)), network.rank(operand(node, 1))]
    if node.op_type == "Einsum":
        return _without_ellipses(_einsum_equation(node), ranks)
    return _without_ellipses(_matmul_equation(ranks), ranks)


def _gemm_equation(node: ir.Node, weight_index: int) -> _Equation | None:
    if weight_index == 1 and not attribute(node, "transA"):
        return None
    left = "km" if attribute(node, "transA") else "mk"
    right = "nk" if attribute(node, "transB") else "kn"
    return [left, right], "mn"


def _einsum_equation(node: ir.Node) -> _Equation:
    operands, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    if not arrow:
        # The result then has the letters that occur once, in alphabetical order.
        result = "".join(sorted(letter for letter in operands if letter.isalpha() and operands.count(letter) == 1))
        if _ELLIPSIS in operands:
            result = _ELLIPSIS + result
    return operands.split(","), result


def _matmul_equation(ranks: list[int | None]) -> _Equation:
    terms = ["k", "k"]
    result = _ELLIPSIS
    if ranks[0] != 1:
        terms[0] = "...mk"
        result += "m"
    if ranks[1] != 1:
        terms[1] = "...kn"
        result += "n"
    return terms, result


def _without_ellipses(equation: _Equation, ranks: list[int | None]) -> _Equation | None:
    terms, result = equation
    spare = "".join(letter for letter in ascii_uppercase if letter not in "".join(terms))
    spelled = []
    most_hidden = 0
    for term, rank in zip(terms, ranks, strict=True):
        if _ELLIPSIS in term:
            if rank is None:
                return None
            hidden = rank - len(term.replace(_ELLIPSIS, ""))
            most_hidden = max(most_hidden, hidden)
            # Reversed, since broadcasting lines axes up from the last.
            term = term.replace(_ELLIPSIS, spare[:hidden][::-1])
        spelled.append(term)
    return spelled, result.replace(_ELLIPSIS, spare[:most_hidden][::-1])


def _matmul(network: Network, node: ir.Node, weight_index: int, weight: Constant, axes: _Axes) -> ir.Value:
    sizes = dict(zip(axes.weight, weight.shape, strict=True))
    stack_sizes = [sizes[letter] for letter in axes.stack]
    column_sizes = [sizes[letter] for letter in axes.columns]
    summed_size = math.prod(sizes[letter] for letter in axes.summed)
    # In a shape, 0 copies the size of that axis.
    kept_sizes = [0] * len(axes.stack + axes.rows)

    left = _ordered(network, node, operand(node, 1 - weight_index), axes.data, axes.stack + axes.rows + axes.summed)
    right = _ordered(network, node, operand(node, weight_index), axes.weight, axes.stack + axes.summed + axes.columns)
    if len(axes.summed) > 1:
        left = network.reshape(node, left, [*kept_sizes, summed_size])
    if axes.stack:
        padding = [1] * (len(axes.rows) - 1)
        right = network.reshape(node, right, [*stack_sizes, *padding, summed_size, math.prod(column_sizes)])
    elif len(axes.summed) != 1 or len(axes.columns) != 1:
        right = network.reshape(node, right, [summed_size, math.prod(column_sizes)])

    product = network.add(node, "MatMul", left, right)
    matmul = product.producer()
    assert matmul
    matmul.name = node.name
    if REVEALED in node.metadata_props:
        matmul.metadata_props[REVEALED] = node.metadata_props[REVEALED]
    if len(axes.columns) != 1:
        product = network.reshape(node, product, [*kept_sizes, *column_sizes])
    product = _ordered(network, node, product, axes.stack + axes.rows + axes.columns, axes.result)
    product = _scaled(network, node, product, attribute(node, "alpha", 1.0), weight.dtype)
    return _plus_addend(network, node, product, weight.dtype)


def _ordered(network: Network, node: ir.Node, value: ir.Value, axes: str, wanted: str) -> ir.Value:
    if axes == wanted:
        return value
    return network.add(node, "Transpose", value, perm=[axes.index(letter) for letter in wanted])


def _plus_addend(network: Network, node: ir.Node, product: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Add what a Gemm adds. Any other node's product stays as it is."""
    beta = attribute(node, "beta", 1.0)
    if len(node.inputs) < 3 or not node.inputs[2] or not beta:
        return product
    return network.add(node, "Add", product, _scaled(network, node, operand(node, 2), beta, dtype))


def _scaled(network: Network, node: ir.Node, value: ir.Value, factor: float, dtype: ir.DataType) -> ir.Value:
    if factor == 1:
        return value
    return network.add(node, "Mul", value, network.constant(np.array(factor, dtype.numpy())))
