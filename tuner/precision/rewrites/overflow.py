"""Which nodes a short float can hold, from the masks and constants in the graph and from measured ranges."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Array, read
from tuner.graph.editor import attribute, operand, standard_type, subgraphs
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
_ADDENDS = {"Gemm": 2, "Where": 1, **dict.fromkeys(("Add", "Max", "Min", "Sub", "Sum"), 0)}
"""The operators that can apply a mask, each with the first operand that may be one."""
_EXPONENTS = dict.fromkeys(("Exp", "LogSoftmax", "Softmax"), 0)
_POLES = {"Div": 1, "Log": 0, "Reciprocal": 0}
"""The operand at whose zero each is infinite."""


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
        self._learnt: set[ir.Value] = set()
        """Tensors that come from a product, as scores do and masks do not."""
        self._masking: set[ir.Node] = set()
        """Nodes that add something else to the scores of an exponential. Any input may make that a mask."""
        self._exponents = _leading_to(network, _EXPONENTS)
        self._poles = _leading_to(network, _POLES)
        """A small one would round to zero."""
        self._weights = {operand(node, 1) for node in network.operators}
        self._trace(network.model.graph)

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
        if node in self._masking and result not in self._masked:
            return False
        if not is_heavy and (result in self._poles or (node.op_type == "Div" and node.inputs[1] in self._poles)):
            return False
        if node.op_type == "Attention":
            # Its scores cannot be measured, and are about as large as this.
            query, key = (network.measured(operand(node, index)).peak for index in (0, 1))
            if query * key > self._limit:
                return False
        if node.op_type in NORMS:
            # It squares its input, and not every runtime widens it first.
            peak = network.measured(operand(node, 0)).peak
            if not (network.is_measured and 0 < 2 * peak < math.sqrt(self.largest)):
                return False
        if is_heavy:
            inputs = [index for index, value in enumerate(node.inputs) if value and value not in network.constants]
        for index in inputs[:1] if node.op_type == "Clip" else inputs:
            value = operand(node, index)
            if self.is_mask(node, index):
                fits = self._highest(value) <= self._limit
            elif value in network.constants:
                fits = (peak := self._peak(value)) == 0 or self._smallest <= peak <= self._limit
            else:
                found = network.measured(value)
                fits = value not in self._huge and found.peak <= self._limit and not (found.unexercised and found.size)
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

    def _trace(self, graph: ir.Graph) -> None:
        network = self._network
        stored = (value for value in graph.initializers.values() if value not in self._weights)
        self._huge.update(value for value in stored if self._is_huge(value.const_value))
        for node in graph:
            kind, data = standard_type(node), network.data.intersection(node.inputs)
            if data and kind not in (*PRODUCTS, *_BOUNDED):
                self._statistics.update(node.outputs if _is_statistic(kind) or data <= self._statistics else ())
            if kind in PRODUCTS or not (kind == "Shape" or self._learnt.isdisjoint(node.inputs)):
                self._learnt.update(node.outputs)
            if kind in _ADDENDS and node.outputs[0] in self._exponents and node.outputs[0] in self._learnt:
                addends = filter(None, node.inputs[_ADDENDS[kind] :])
                if any(value not in self._learnt and value not in network.constants for value in addends):
                    self._masking.add(node)
            for inner in subgraphs(node):
                self._hand_on(node.inputs, inner.inputs)
                self._trace(inner)
                self._hand_on(inner.outputs[::-1], node.outputs[::-1])
            if self._gives_huge(node):
                self._huge.update(node.outputs)

    def _hand_on(self, sources: Sequence[ir.Value | None], targets: Sequence[ir.Value]) -> None:
        for known in (self._huge, self._learnt):
            known.update(target for source, target in zip(sources, targets, strict=False) if source in known)

    def _gives_huge(self, node: ir.Node) -> bool:
        kind, network = standard_type(node), self._network
        if kind in ("Constant", "ConstantOfShape") and node.outputs[0] not in self._weights:
            is_stored = kind == "Constant" and node.outputs[0] in network.constants
            tensor = ir.convenience.get_const_tensor(node.outputs[0]) if is_stored else attribute(node, "value")
            return self._is_huge(tensor)
        if kind == "Clip":
            # Exporters write a bound that is not wanted as the largest float.
            return node.inputs[0] in self._huge
        is_normalised = kind == "Div" and node.inputs[1] in self._statistics
        is_bounded = kind in _BOUNDED or is_normalised or node in network.operators or any(subgraphs(node))
        return node in self._masking or not (is_bounded or self._huge.isdisjoint(node.inputs))

    def _is_huge(self, tensor: ir.TensorProtocol | None) -> bool:
        if tensor is None or not tensor.dtype.is_floating_point() or tensor.size > _MAX_SCANNED:
            return False
        return _peak(read(tensor, self._network.folder)) > self._limit


def _peak(array: Array) -> float:
    return float(np.abs(array).max(initial=0))


def _is_statistic(kind: str) -> bool:
    return kind.startswith("Reduce") or kind in ("Exp", "Pow", "Reciprocal", "Sqrt")


def _leading_to(network: Network, readers: dict[str, int]) -> set[ir.Value]:
    """The tensors from which light arithmetic alone leads to that operand of one of these operators."""
    found = set[ir.Value]()
    for node in reversed(list(network.model.graph.all_nodes())):
        kind = standard_type(node)
        is_light = kind == "Clip" or not (kind in (*PRODUCTS, *_BOUNDED) or _is_statistic(kind))
        if kind in readers and node.inputs[readers[kind]] in network.data:
            found.add(operand(node, readers[kind]))
        if is_light and not found.isdisjoint(node.outputs):
            found.update(network.data.intersection(node.inputs))
    return found


def _squares(node: ir.Node, network: Network) -> bool:
    """Whether it multiplies data by data for a sum, as every spelling of a norm does."""
    if node.op_type not in ("Mul", "MatMul", "Einsum") or not all(value in network.data for value in node.inputs):
        return False
    readers = node.outputs[0].consumers()
    return len(set(node.inputs)) == 1 or any(each.op_type.startswith(("Reduce", "Sqrt")) for each in readers)
