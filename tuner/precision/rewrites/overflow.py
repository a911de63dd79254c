"""Which nodes a short float can hold, from the masks and constants in the graph and from measured ranges."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from tuner.graph.editor import operand
from tuner.precision.network import Network
from tuner.precision.rewrites.tensor_kinds import MAX_MASKS, NORMS, TensorKinds

ATTENTION_MASK = 3
"""Its place among the inputs of ONNX's Attention."""
_HEADROOM = 8
"""Real inputs may give values so many times larger than the samples did. It costs three of fp16's 30 octaves."""


class OverflowGuard:
    """Judges one network for one element type."""

    def __init__(self, network: Network, element: ir.DataType) -> None:
        self._network = network
        facts = ml_dtypes.finfo(element.numpy())  # type: ignore[no-untyped-call]
        self.largest = float(facts.max)
        self.mask_floor = -self.largest / (MAX_MASKS + 1)
        """What stands for any lower finite value on the way to a softmax."""
        self._smallest = float(facts.smallest_normal)
        self._limit = self.largest / _HEADROOM
        self._kinds = TensorKinds(network, self._limit)

    def is_mask(self, node: ir.Node, index: int) -> bool:
        """Whether the operand only goes into a softmax, for which any very low value is as good as another."""
        if node.op_type == "Attention":
            return index == ATTENTION_MASK
        return node.op_type == "Softmax" or node.outputs[0] in self._kinds.before_softmax

    def holds(self, node: ir.Node, inputs: Sequence[int]) -> bool:
        """Whether the node can compute in the type. `inputs` are those that would be converted."""
        network = self._network
        feeds_softmax = node.outputs[0] in self._kinds.before_softmax
        if node in self._kinds.masking_nodes and not feeds_softmax:
            return False
        if node in network.products:
            # Its constants are for `holds_weights` to judge.
            inputs = [index for index, value in enumerate(node.inputs) if value and value not in network.constants]
        elif self._needs_the_whole_range(node) or not self._holds_inner_values(node):
            return False
        if node.op_type == "Clip":
            inputs = inputs[:1]
        if not all(self._holds_operand(node, index) for index in inputs):
            return False
        return feeds_softmax or all(network.measured(value).peak <= self._limit for value in node.outputs)

    def holds_weights(self, node: ir.Node) -> bool:
        """Apart from `holds`, since it reads them."""
        peaks = [self._fixed_peak(value) for value in node.inputs if value and value in self._network.constants]
        weights_vanish = 0 < peaks[0] < self._smallest
        return max(peaks) <= self.largest and not weights_vanish

    def _needs_the_whole_range(self, node: ir.Node) -> bool:
        kinds = self._kinds
        if _squares(node, self._network) or not kinds.statistics.isdisjoint(node.inputs):
            return True
        if node.op_type == "Div" and node.inputs[1] in kinds.before_pole:
            return True
        return node.outputs[0] in kinds.before_pole

    def _holds_inner_values(self, node: ir.Node) -> bool:
        """Those that an operator computes on the way to its result, which cannot be measured."""
        network = self._network
        if node.op_type == "Attention":
            largest_score = network.measured(operand(node, 0)).peak * network.measured(operand(node, 1)).peak
            return not largest_score > self._limit
        if node.op_type in NORMS:
            # It squares its input less the mean, and not every runtime widens that first.
            peak = network.measured(operand(node, 0)).peak
            return network.is_measured and 0 < 2 * peak < math.sqrt(self.largest)
        return True

    def _holds_operand(self, node: ir.Node, index: int) -> bool:
        value = operand(node, index)
        if self.is_mask(node, index):
            return self._highest(value) <= self._limit
        if value in self._network.constants:
            peak = self._fixed_peak(value)
            return peak == 0 or self._smallest <= peak <= self._limit
        measured = self._network.measured(value)
        was_always_zero = measured.unexercised and measured.size
        if was_always_zero or value in self._kinds.huge:
            return False
        return measured.peak <= self._limit

    def _fixed_peak(self, value: ir.Value) -> float:
        constant = self._network.constants.get(value)
        if not constant:
            return math.inf
        return float(np.abs(constant.read()).max(initial=0))

    def _highest(self, value: ir.Value) -> float:
        if value not in self._network.constants:
            return self._network.measured(value).high
        constant = self._network.constants.get(value)
        if not constant:
            return math.inf
        return float(constant.read().max(initial=0))


def _squares(node: ir.Node, network: Network) -> bool:
    """Whether it multiplies data by data for a sum, as every spelling of a norm does."""
    if node.op_type not in ("Mul", "MatMul", "Einsum") or not network.data.issuperset(node.inputs):
        return False
    if len(set(node.inputs)) == 1:
        return True
    return any(reader.op_type.startswith(("Reduce", "Sqrt")) for reader in node.outputs[0].consumers())
