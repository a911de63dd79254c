"""The kinds of tensor that a short float may fail on, whatever the samples show. They follow from the graph alone."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from tuner.graph.constants import read
from tuner.graph.editor import attribute, operand, standard_type, subgraphs
from tuner.precision.network import Network
from tuner.precision.operators import PRODUCTS

NORMS = ("LayerNormalization", "RMSNormalization")
MAX_MASKS = 3
"""So many may be added up, each at a quarter of the range, and still leave room for the scores."""
_MAX_SCANNED = 1 << 22
"""Elements. That is a mask for 2,048 tokens, and a larger constant is taken for a table of weights."""
_PASSES_A_MASK = ("Cast", "Expand", "Flatten", "Identity", "Max", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_ADDS_A_MASK = ("Add", "Where")
_COMPARISONS = ("ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual")
_BOUNDED = (*_COMPARISONS, *NORMS, "Attention", "Clip", "Cos", "Erf", "Shape", "Sigmoid", "Sin", "Softmax", "Tanh")
_FIRST_ADDEND = {"Add": 0, "Gemm": 2, "Max": 0, "Min": 0, "Sub": 0, "Sum": 0, "Where": 1}
"""The operators that can apply a mask, each with the first operand that may be one."""
_EXPONENTS = {"Exp": 0, "LogSoftmax": 0, "Softmax": 0}
_POLES = {"Div": 1, "Log": 0, "Reciprocal": 0}
"""The operand at whose zero each is infinite."""


class TensorKinds:
    """Of one network, where `limit` is the largest magnitude that is safe."""

    def __init__(self, network: Network, limit: float) -> None:
        self._network = network
        self._limit = limit
        self.before_softmax = _before_softmax(network)
        """Tensors that go only into a softmax, for which any very low value is as good as another."""
        self.before_pole = _leading_to(network, _POLES)
        """Tensors on the way to a divisor or a logarithm. A small one would round to zero."""
        self.huge: set[ir.Value] = set()
        """Tensors that may hold a constant beyond the limit, whether or not a sample made them."""
        self.statistics: set[ir.Value] = set()
        """Sums, powers and roots of the data, which reach both ends of the range."""
        self.masking_nodes: set[ir.Node] = set()
        """Nodes that add something else to the scores of an exponential. Any input may make that a mask."""
        self._from_products: set[ir.Value] = set()
        """Scores do, and masks do not."""
        self._before_exponential = _leading_to(network, _EXPONENTS)
        self._weights = {operand(node, 1) for node in network.products}
        self._trace(network.model.graph)

    def _trace(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value not in self._weights and self._is_huge(value.const_value):
                self.huge.add(value)
        for node in graph:
            if self._gives_statistics(node):
                self.statistics.update(node.outputs)
            if self._comes_from_a_product(node):
                self._from_products.update(node.outputs)
            if self._masks_scores(node):
                self.masking_nodes.add(node)
            for inner in subgraphs(node):
                self._hand_on(node.inputs, inner.inputs)
                self._trace(inner)
                # From the last, since a loop's body has one more output at the front.
                self._hand_on(inner.outputs[::-1], node.outputs[::-1])
            if self._gives_huge(node):
                self.huge.update(node.outputs)

    def _hand_on(self, sources: Sequence[ir.Value | None], targets: Sequence[ir.Value]) -> None:
        for source, target in zip(sources, targets, strict=False):
            if source in self.huge:
                self.huge.add(target)
            if source in self._from_products:
                self._from_products.add(target)

    def _gives_statistics(self, node: ir.Node) -> bool:
        kind = standard_type(node)
        data = self._network.data.intersection(node.inputs)
        if not data or kind in PRODUCTS or kind in _BOUNDED:
            return False
        return _is_statistic(kind) or data <= self.statistics

    def _comes_from_a_product(self, node: ir.Node) -> bool:
        kind = standard_type(node)
        if kind in PRODUCTS:
            return True
        return kind != "Shape" and not self._from_products.isdisjoint(node.inputs)

    def _masks_scores(self, node: ir.Node) -> bool:
        kind = standard_type(node)
        if kind not in _FIRST_ADDEND:
            return False
        result = node.outputs[0]
        if result not in self._before_exponential or result not in self._from_products:
            return False
        for addend in node.inputs[_FIRST_ADDEND[kind] :]:
            if addend and addend not in self._from_products and addend not in self._network.constants:
                return True
        return False

    def _gives_huge(self, node: ir.Node) -> bool:
        kind = standard_type(node)
        if kind in ("Constant", "ConstantOfShape") and node.outputs[0] not in self._weights:
            if kind == "Constant" and node.outputs[0] in self._network.constants:
                return self._is_huge(ir.convenience.get_const_tensor(node.outputs[0]))
            return self._is_huge(attribute(node, "value"))
        if kind == "Clip":
            # Exporters write a bound that is not wanted as the largest float.
            return node.inputs[0] in self.huge
        if node in self.masking_nodes:
            return True
        is_normalised = kind == "Div" and node.inputs[1] in self.statistics
        if kind in _BOUNDED or is_normalised or node in self._network.products or any(subgraphs(node)):
            return False
        return not self.huge.isdisjoint(node.inputs)

    def _is_huge(self, tensor: ir.TensorProtocol | None) -> bool:
        if tensor is None or not tensor.dtype.is_floating_point() or tensor.size > _MAX_SCANNED:
            return False
        return float(np.abs(read(tensor, self._network.folder)).max(initial=0)) > self._limit


def _is_statistic(kind: str) -> bool:
    return kind.startswith("Reduce") or kind in ("Exp", "Pow", "Reciprocal", "Sqrt")


def _before_softmax(network: Network) -> set[ir.Value]:
    # For each node whose result only goes into a softmax, the most masks that are added from there on.
    masks_to_come: dict[ir.Node, int] = {}
    found = set()
    for node in reversed(list(network.model.graph.all_nodes())):
        kind = standard_type(node)
        if kind == "Softmax":
            masks_to_come[node] = 0
        if kind not in (*_PASSES_A_MASK, *_ADDS_A_MASK) or node.outputs[0].is_graph_output():
            continue
        readers = {reader for reader in node.outputs[0].consumers() if reader.op_type != "Shape"}
        if not readers or not readers <= masks_to_come.keys():
            continue
        count = max(masks_to_come[reader] for reader in readers)
        if kind in _ADDS_A_MASK:
            count += 1
        if count <= MAX_MASKS:
            masks_to_come[node] = count
            found.add(node.outputs[0])
    return found


def _leading_to(network: Network, readers: Mapping[str, int]) -> set[ir.Value]:
    """The tensors from which light arithmetic alone leads to that operand of one of these operators."""
    found = set[ir.Value]()
    for node in reversed(list(network.model.graph.all_nodes())):
        kind = standard_type(node)
        if kind in readers and node.inputs[readers[kind]] in network.data:
            found.add(operand(node, readers[kind]))
        if _is_light_arithmetic(kind) and not found.isdisjoint(node.outputs):
            found.update(network.data.intersection(node.inputs))
    return found


def _is_light_arithmetic(kind: str) -> bool:
    if kind == "Clip":
        return True
    return not (kind in PRODUCTS or kind in _BOUNDED or _is_statistic(kind))
