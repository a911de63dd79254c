"""Quantised products disguised as plain MatMuls, which is all that the patterns for attention recognise."""

from collections import Counter, defaultdict

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

_PRODUCTS = {"MatMulNBits", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"}
_ROUNDING = {"DynamicQuantizeLinear", "QuantizeLinear", "DequantizeLinear", "Cast", "Clip", "Round", "Div"}
_RESCALING = ("Cast", "Mul", "Mul")
_MAX_GROUP_NODES = 32
_PREFIX = "placeholder/"


class Placeholders:
    """Puts a MatMul in the place of each quantised product's last node. The graph must then be pruned."""

    def __init__(self, graph: GraphProto) -> None:
        self._graph = graph
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._makers = {name: node for node in graph.node for name in node.output if name}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)
        self._groups: dict[str, tuple[str, list[NodeProto]]] = {}
        """By placeholder: the float tensor that the product reads, and copies of its nodes from the last back."""
        self._kept: dict[str, TensorProto] = {}
        found = [(node, shape) for node in graph.node if (shape := self._weight_shape(node))]
        ends = [(self._end(node), self._start(node), shape) for node, shape in found]
        groups = [(end, start, shape, group) for end, start, shape in ends if (group := self._copy_group(end, start))]
        for end, start, shape, group in groups:
            name = f"{_PREFIX}{len(self._groups)}"
            self._groups[name] = start, group
            end.CopyFrom(helper.make_node("MatMul", [start, self._zeros(shape)], end.output[:1], name))

    @property
    def are_in_attention(self) -> bool:
        """Whether one is among three products of the same tensor, as a query, a key and a value are."""
        products = Counter(node.input[0] for node in self._graph.node if node.op_type == "MatMul")
        return any(products[start] >= 3 for start, _ in self._groups.values())

    def restore(self) -> None:
        """Put the products back, out of order, between the tensors that their placeholders now join."""
        graph = self._graph
        made = {name for node in graph.node for name in node.output}
        for placeholder in [node for node in graph.node if node.name in self._groups]:
            start, (last, *others) = self._groups[placeholder.name]
            for node in (last, *others):
                node.input[:] = [placeholder.input[0] if name == start else name for name in node.input]
            last.output[0] = placeholder.output[0]
            placeholder.CopyFrom(last)
            graph.node.extend(node for node in others if node.output[0] not in made)
            made.update(node.output[0] for node in others)
        present = {tensor.name for tensor in graph.initializer}
        graph.initializer.extend(tensor for name, tensor in self._kept.items() if name not in present)

    def _weight_shape(self, node: NodeProto) -> tuple[int, ...] | None:
        if node.op_type == "MatMulNBits":
            sizes = {given.name: given.i for given in node.attribute}
            return sizes["K"], sizes["N"]
        weight = node.input[1] if node.op_type in _PRODUCTS else ""
        if node.op_type == "MatMul" and (maker := self._makers.get(node.input[1])):
            weight = maker.input[0] if maker.op_type == "DequantizeLinear" else ""
        shape = tuple(self._weights[weight].dims) if weight in self._weights else ()
        return shape if len(shape) == 2 else None

    def _start(self, product: NodeProto) -> str:
        tensor: str = product.input[0]
        while (maker := self._makers.get(tensor)) and (maker.op_type in _ROUNDING or self._smooths(maker)):
            tensor = maker.input[0]
        return tensor

    def _smooths(self, node: NodeProto) -> bool:
        return node.op_type == "Mul" and node.input[1] in self._weights and bool(self._weights[node.input[1]].dims)

    def _end(self, node: NodeProto) -> NodeProto:
        for kind in _RESCALING if node.op_type == "MatMulInteger" else ():
            readers = self._readers[node.output[0]]
            if [reader.op_type for reader in readers] == [kind]:
                node = readers[0]
        return node

    def _copy_group(self, end: NodeProto, start: str) -> list[NodeProto]:
        """The nodes that compute `end` from `start`, or none if it depends on much else."""
        group, seen = [end], {"", start}
        for node in group:
            for name in node.input:
                if name not in seen and name not in self._weights:
                    if name not in self._makers or len(group) == _MAX_GROUP_NODES:
                        return []
                    group.append(self._makers[name])
                    seen.update(group[-1].output)
        for name in (name for node in group for name in node.input if name in self._weights):
            self._kept[name] = TensorProto.FromString(self._weights[name].SerializeToString())
        return [NodeProto.FromString(node.SerializeToString()) for node in group]

    def _zeros(self, shape: tuple[int, ...]) -> str:
        name = f"{_PREFIX}{shape}"
        if name not in self._weights:
            self._weights[name] = numpy_helper.from_array(np.zeros(shape, np.float32), name)
            self._graph.initializer.append(self._weights[name])
        return name
