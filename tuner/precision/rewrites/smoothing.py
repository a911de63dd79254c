"""Smoothing for symmetric int8 Q/DQ, where all channels of a product's input share one fixed grid.

A transformer's largest channels are ten times the others or more, which leaves those a few steps each. So they are
divided, and their weights multiplied to match, as in SmoothQuant (Xiao et al. 2023). The product stays the same.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Array
from tuner.graph.editor import attribute, operand, sole_reader, standard_type
from tuner.precision.attention import Attention, find_attentions
from tuner.precision.calibration import Calibration, Runs
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.plan import Evening
from tuner.precision.rewrites.tensor_kinds import NORMS

_NAME = "symmetric"
_QUANTILES = (0.1, 0.5, 0.9, 0.98)
"""Channels are brought down to one of these quantiles of their peaks. The expected error decides which."""
_STRENGTHS = (0.5, 0.75, 1.0)
"""The power to which a channel's excess is taken. One fixed strength can lose more than no smoothing does."""
_WORTHWHILE = 2.0
"""The factor by which the squared error must fall, since a smoothed channel has less room beyond its samples."""
_MAX_DIVISOR = 1 << 12
"""Its reciprocal is still a normal number in fp16."""
_MAX_COLUMNS = 4096
"""Of a vocabulary's many thousands, these show the error as well as all."""
_PASSES_A_FACTOR = ("Identity", "LeakyRelu", "Relu")

_Operand = tuple[ir.Node, int]


@dataclass
class Smoothing:
    """What is left to do for each product, once all that can be has been folded into the layers before them."""

    peaks: dict[ir.Node, float] = field(default_factory=dict)
    """Of its smoothed input."""
    row_factors: dict[ir.Node, Array] = field(default_factory=dict)
    """For its weight, by input channel."""
    column_divisors: dict[ir.Node, Array] = field(default_factory=dict)
    """For its weight, by output channel, where a later product's smoothing was folded into it."""
    unfolded: set[ir.Node] = field(default_factory=set)
    """Its input has yet to be divided by its `row_factors`."""

    def weight(self, operator: Operator) -> Array:
        """In the node's own layout."""
        weight = operator.weight.read()
        if not self.key(operator.node):
            return weight
        matrix: Array = np.asarray(weight, np.float32)
        if operator.output_axis == 0:
            matrix = matrix.T
        if operator.node in self.row_factors:
            matrix = matrix * self.row_factors[operator.node][:, None]
        if operator.node in self.column_divisors:
            matrix = matrix / self.column_divisors[operator.node]
        return matrix.T if operator.output_axis == 0 else matrix

    def key(self, node: ir.Node) -> list[str]:
        """Tells apart the ways in which routes can smooth one weight. The figures are the same in every route."""
        sides = {"rows": self.row_factors, "columns": self.column_divisors}
        return [side for side, by_node in sides.items() if node in by_node]


def watch(operators: Iterable[Operator], calibration: Calibration) -> None:
    for data, products in _by_input(operators).items():
        calibration.watch_runs(data, products[0].channels[0], _NAME, partial(_choose, products))


def smooth(network: Network, quantised: Collection[ir.Node], spared: Container[ir.Value]) -> Smoothing:
    """Edits the layers before these heavy nodes. The tensors in `spared` stay as they are."""
    smoothing = Smoothing()
    attentions = {attention.result: attention for attention in find_attentions(network.model.graph)}
    for data, products in _by_input(network.operators[node] for node in quantised).items():
        evening = network.measured(data).evenings.get(_NAME)
        if not evening or not evening.divisors or data in spared:
            continue
        divisors = np.array(evening.divisors, np.float32)
        nodes = [operator.node for operator in products]
        source = _before_attention(network, attentions[data], len(divisors)) if data in attentions else data
        operands = None
        if source and _only_feeds(data, nodes):
            operands = _scaling_operands(network, source, len(divisors), quantised)
        if operands is None and data in attentions:
            # The attention kernel can write int8 itself, but a multiplication in between would need one more kernel.
            continue
        smoothing.row_factors.update(dict.fromkeys(nodes, divisors))
        smoothing.peaks.update(dict.fromkeys(nodes, evening.peak))
        if operands is None:
            smoothing.unfolded.update(nodes)
            continue
        for node, index in operands:
            if index == 1 and node in quantised:
                smoothing.column_divisors[node] = divisors
            else:
                _divide(network, node, index, divisors)
    return smoothing


def _by_input(operators: Iterable[Operator]) -> dict[ir.Value, list[Operator]]:
    products = defaultdict(list)
    for operator in operators:
        if operator.is_matrix:
            products[operator.data].append(operator)
    return products


def _only_feeds(value: ir.Value, products: Container[ir.Node]) -> bool:
    """After a BERT's normalisation, for one, the residual sum needs the tensor as it was."""
    if value.is_graph_output():
        return False
    return all(use.node.op_type == "Shape" or (use.node in products and use.idx == 0) for use in value.uses())


def _before_attention(network: Network, attention: Attention, channels: int) -> ir.Value | None:
    """Each channel of attention's result is a weighted mean of that channel of its value."""
    shape = network.measured(operand(attention.mix, 1)).shape
    if len(shape) != 4 or shape[1] * shape[3] != channels:
        return None
    return attention.unsplit_value


def _scaling_operands(
    network: Network, value: ir.Value, channels: int, quantised: Container[ir.Node]
) -> list[_Operand] | None:
    """The constants to divide, so that this tensor is divided along its last axis and no other reader sees a change."""
    node = value.producer()
    if not node or node in network.angle_nodes or any(result.uses() for result in node.outputs if result is not value):
        return None
    kind = standard_type(node)
    given = [index for index, each in enumerate(node.inputs) if each]

    def behind(index: int) -> list[_Operand] | None:
        source = operand(node, index)
        constant = network.constants.get(source)
        if constant:
            return [(node, index)] if constant.shape[-1:] == (channels,) else None
        if sole_reader(source) is node:
            return _scaling_operands(network, source, channels, quantised)
        return None

    def behind_all(indices: Sequence[int]) -> list[_Operand] | None:
        operands = []
        for index in indices:
            found = behind(index)
            if found is None:
                return None
            operands += found
        return operands

    if node in quantised:
        operator = network.operators[node]
        biases = behind_all(given[2:])
        if operator.is_matrix and operator.channels[1] == channels and biases is not None:
            return [(node, 1), *biases]
    elif kind in NORMS and attribute(node, "axis", -1) == -1:
        return behind_all(given[1:])
    elif kind == "Add" or kind in _PASSES_A_FACTOR:
        return behind_all(given)
    elif kind == "Mul":
        return behind(1) or behind(0)
    return None


def _divide(network: Network, node: ir.Node, index: int, divisors: Array) -> None:
    constant = network.constants.get(node.inputs[index])
    assert constant
    node.replace_input_with(index, network.constant(constant.read() / divisors, constant.dtype.numpy()))


def _choose(products: Sequence[Operator], runs: Runs) -> Evening:
    stride = math.ceil(sum(operator.channels[1] for operator in products) / _MAX_COLUMNS)
    weights = np.abs(np.concatenate([operator.matrix()[:, ::stride] for operator in products], axis=1))
    peaks = np.maximum(runs.highs.max(0), -runs.lows.min(0)).astype(np.float32)
    row_powers = np.square(weights, dtype=np.float64).sum(1)
    data_powers = np.square(runs.examples, dtype=np.float64).mean(0)

    def error(divisors: Array) -> float:
        """The product's squared error, but for a constant, where each rounding adds noise that is even over a step."""
        squares = np.square(divisors, dtype=np.float64)
        of_data = float((peaks / divisors).max()) ** 2 * (row_powers * squares).sum()
        column_peaks = (weights * divisors[:, None]).max(0)
        of_weights = np.square(column_peaks, dtype=np.float64).sum() * (data_powers / squares).sum()
        return float(of_data + of_weights)

    options = []
    for level, strength in product(np.quantile(peaks, _QUANTILES), _STRENGTHS):
        if level > 0:
            options.append((np.maximum(peaks / level, 1) ** strength).clip(max=_MAX_DIVISOR).astype(np.float32))
    unsmoothed = np.ones_like(peaks)
    best = min(options, key=error, default=unsmoothed)
    if not error(best) < error(unsmoothed) / _WORTHWHILE:
        return Evening()
    return Evening(divisors=best.tolist(), peak=float((peaks / best).max()))
