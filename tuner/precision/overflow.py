"""Which nodes a short float can hold, from the masks and constants in the graph and from measured ranges."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Array, read
from tuner.graph.editing import attribute, operand, standard_type
from tuner.precision.network import Network
from tuner.precision.operators import PRODUCTS

_HEADROOM = 8
"""Real inputs may give values so many times larger than the samples did."""
_MAX_MASKS = 3
"""So many may be added up, each at a quarter of the range, and still leave room for the scores."""
_MAX_SCANNED = 1 << 22
NORMS = ("LayerNormalization", "RMSNormalization")
_MASKING = ("Add", "Cast", "Expand", "Identity", "Max", "Reshape", "Squeeze", "Transpose", "Unsqueeze", "Where")
_COMPARISONS = ("ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual")
_BOUNDED = (*_COMPARISONS, *NORMS, "Attention", "Clip", "Cos", "Erf", "Shape", "Sigmoid", "Sin", "Softmax", "Tanh")
_ATTENTION_MASK = 3


class Ranges:
    """Judges one network for one element type."""

    def __init__(self, network: Network, element: ir.DataType) -> None:
        self._network = network
        facts = ml_dtypes.finfo(element.numpy())  # type: ignore[no-untyped-call]
        self.largest, self._smallest = float(facts.max), float(facts.smallest_normal)
        self._limit = self.largest / _HEADROOM
        self.mask = -self.largest / (_MAX_MASKS + 1)
        """What stands for any lower finite value on the way to a softmax."""
        self._masked = self._before_softmax()
        self._huge: set[ir.Value] = set()
        """Tensors that may hold a constant beyond the range, whether or not a sample made them."""
        self._statistics: set[ir.Value] = set()
        """Sums, powers and roots of the data, which reach both ends of the range."""
        self._trace()

    def is_mask(self, node: ir.Node, index: int) -> bool:
        """Whether the operand only goes into a softmax, for which any very low value is as good as another."""
        if node.op_type == "Attention":
            return index == _ATTENTION_MASK
        return node.op_type == "Softmax" or node.outputs[0] in self._masked

    def holds(self, node: ir.Node, inputs: Sequence[int]) -> bool:
        """Whether the node can compute in the type. `inputs` are those that would be converted."""
        network, result = self._network, node.outputs[0]
        is_heavy = node in network.operators
        if not is_heavy and (_squares(node, network) or not self._statistics.isdisjoint(node.inputs)):
            return False
        if node.op_type in NORMS:
            # It squares its input, and not every runtime widens it first.
            peak = network.measured(operand(node, 0)).peak
            if not (network.is_measured and 0 < 2 * peak < math.sqrt(self.largest)):
                return False
        for index in inputs[:1] if is_heavy or node.op_type == "Clip" else inputs:
            value = operand(node, index)
            if self.is_mask(node, index):
                fits = self._highest(value) <= self._limit
            elif value in network.constants:
                fits = (peak := self._peak(value)) == 0 or self._smallest <= peak <= self._limit
            else:
                fits = value not in self._huge and network.measured(value).peak <= self._limit
            if not fits:
                return False
        return result in self._masked or all(network.measured(value).peak <= self._limit for value in node.outputs)

    def holds_weights(self, node: ir.Node) -> bool:
        """Apart from `holds`, since it reads them."""
        fixed = [value for value in node.inputs if value and value in self._network.constants]
        peaks = list(map(self._peak, fixed))
        return max(peaks) <= self.largest and not 0 < peaks[0] < self._smallest

    def _peak(self, value: ir.Value) -> float:
        constant = self._network.constants.get(value)
        return _peak(constant.read()) if constant else math.inf

    def _highest(self, value: ir.Value) -> float:
        if value not in self._network.constants:
            return self._network.measured(value).high
        constant = self._network.constants.get(value)
        return float(constant.read().max(initial=0)) if constant else math.inf

    def _before_softmax(self) -> set[ir.Value]:
        additions: dict[ir.Node, int] = {}
        """For each node whose result only goes into a softmax, the most masks that are added from there on."""
        for node in reversed(list(self._network.model.graph.all_nodes())):
            kind = standard_type(node)
            if kind == "Softmax":
                additions[node] = 0
            elif kind in _MASKING and not node.outputs[0].is_graph_output():
                readers = [each for each in node.outputs[0].consumers() if each.op_type != "Shape"]
                later = max((additions.get(each, _MAX_MASKS + 1) for each in readers), default=_MAX_MASKS + 1)
                if later + (kind in ("Add", "Where")) <= _MAX_MASKS:
                    additions[node] = later + (kind in ("Add", "Where"))
        return {node.outputs[0] for node in additions if node.op_type != "Softmax"}

    def _trace(self) -> None:
        network, constants = self._network, self._network.constants
        weights = {operand(node, 1) for node in network.operators}
        stored = [value for graph in network.model.graphs() for value in graph.initializers.values()]
        self._huge.update(value for value in stored if value not in weights and self._is_huge(value.const_value))
        for node in network.model.graph.all_nodes():
            kind, data = standard_type(node), network.data.intersection(node.inputs)
            if data and kind not in (*PRODUCTS, *_BOUNDED):
                is_source = kind.startswith("Reduce") or kind in ("Exp", "Pow", "Reciprocal", "Sqrt")
                self._statistics.update(node.outputs if is_source or data <= self._statistics else ())
            if kind in ("Constant", "ConstantOfShape") and node.outputs[0] not in weights:
                is_stored = kind == "Constant" and node.outputs[0] in constants
                tensor = ir.convenience.get_const_tensor(node.outputs[0]) if is_stored else attribute(node, "value")
                self._huge.update(node.outputs if self._is_huge(tensor) else ())
            is_normalised = kind == "Div" and node.inputs[1] in self._statistics
            is_bounded = kind in _BOUNDED or is_normalised or node in network.operators
            if not is_bounded and not self._huge.isdisjoint(node.inputs):
                self._huge.update(node.outputs)

    def _is_huge(self, tensor: ir.TensorProtocol | None) -> bool:
        if tensor is None or not tensor.dtype.is_floating_point() or tensor.size > _MAX_SCANNED:
            return False
        return _peak(read(tensor, self._network.folder)) > self._limit


def _peak(array: Array) -> float:
    return float(np.abs(array).max(initial=0))


def _squares(node: ir.Node, network: Network) -> bool:
    """Whether it multiplies data by data for a sum, as every spelling of a norm does."""
    if node.op_type not in ("Mul", "MatMul", "Einsum") or not all(value in network.data for value in node.inputs):
        return False
    readers = node.outputs[0].consumers()
    return len(set(node.inputs)) == 1 or any(each.op_type.startswith(("Reduce", "Sqrt")) for each in readers)
