"""Which nodes of a model each node of its optimised graph stands for. The runtime keeps no record of that.

Rewrites keep the name of a fused group's last tensor, or else the name of its first node or tensor. Those names anchor
each layer to a node, and the nodes between anchors go to the neighbour that absorbed them.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import chain

from onnx import GraphProto, NodeProto

from tuner.graph.onnx_files import subgraphs

_REFORMATS = {"ReorderInput", "ReorderOutput", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Identity"}
_REFORMATS |= {"Cast", "QuantizeLinear", "DequantizeLinear"}
_RENAMED = re.compile(r"(_token_\d+|/duplicated)+$")
_ADDED = re.compile(r"/tuner\d*/.*")
"""A precision rewrite names what it adds after the node that it converts."""
_BLOCKED = re.compile(r"(.*?)(_bn|_mul)?_nchwc")
_MAX_SEARCHED = 64


class Wiring:
    """A graph's nodes by number, each after those of its subgraphs, and how they connect."""

    def __init__(self, graph: GraphProto) -> None:
        self.nodes: list[NodeProto] = []
        self.sources: list[list[tuple[str, int]]] = []
        """For each node, the tensors that it reads from other nodes, with their makers."""
        self.readers: dict[int, list[int]] = defaultdict(list)
        self.makers: dict[tuple[str, str], int] = {}
        """By scope and tensor, since the branches of an If may use the same names."""
        self.scopes: list[str] = []
        self.constant: set[int] = set()
        self.inputs: dict[str, list[int]] = {value.name: [] for value in graph.input}
        """The readers of each of the graph's inputs."""
        self._add(graph, "", {}, {tensor.name for tensor in graph.initializer})

    def maker(self, scope: str, tensor: str) -> int | None:
        # Where a condition is constant, the runtime moves the branch's nodes out of their scope.
        return self.makers.get((scope, tensor), self.makers.get(("*", tensor)))

    def _add(self, graph: GraphProto, scope: str, made: dict[str, int], fixed: set[str]) -> None:
        for node in graph.node:
            inner_graphs = list(subgraphs(node))
            for inner in inner_graphs:
                self._add(inner, f"{scope}/{inner.name}", dict(made), fixed | {each.name for each in inner.initializer})
            number, inputs, outputs = len(self.nodes), [name for name in node.input if name], node.output
            self.nodes.append(node)
            self.scopes.append(scope)
            self.sources.append([(name, made[name]) for name in inputs if name in made and name not in fixed])
            for _, maker in self.sources[number]:
                self.readers[maker].append(number)
            for name in self.inputs.keys() & inputs:
                self.inputs[name].append(number)
            if not inner_graphs and fixed.issuperset(inputs):
                self.constant.add(number)
                fixed.update(outputs)
            for name in filter(None, outputs):
                made[name] = self.makers[scope, name] = self.makers["*", name] = number


def attribute(engine: Wiring, model: Wiring) -> list[tuple[str, ...]]:
    """For each of the engine's nodes, the names of the model's. The model may be from before precision was applied."""
    matching = _Matching(engine, model)
    matching.anchor_by_name()
    matching.anchor_by_neighbours()
    matching.anchor_by_inputs()
    matching.absorb()
    matching.share_with_helpers()
    return [tuple(model.nodes[node].name for node in sorted(nodes)) for nodes in matching.claims]


def _does(layer: NodeProto, node: NodeProto) -> bool:
    """Whether the layer is a form of the node's operator, as QLinearConv is of Conv."""
    kind, operator = (re.sub("MatMul|Gemm", "Product", each.op_type) for each in (layer, node))
    return operator in kind


def _is_helper(layer: NodeProto) -> bool:
    return layer.op_type in _REFORMATS or bool(_ADDED.search(layer.name))


class _Matching:
    """`layer` numbers a node of the engine, and `node` one of the model."""

    def __init__(self, engine: Wiring, model: Wiring) -> None:
        self._engine, self._model = engine, model
        self.claims: list[set[int]] = [set() for _ in engine.nodes]
        self._owners: dict[int, int] = {}

    def anchor_by_name(self) -> None:
        named = {node.name: number for number, node in enumerate(self._model.nodes)}
        for layer, kernel in enumerate(self._engine.nodes):
            scope, name = self._engine.scopes[layer], _ADDED.sub("", _RENAMED.sub("", kernel.name))
            made = [node for tensor in kernel.output if (node := self._model.maker(scope, tensor)) is not None]
            namesake = named.get(kernel.name, named.get(name))
            if (blocked := _BLOCKED.fullmatch(name)) and (node := self._model.maker(scope, blocked[1])) is not None:
                self._claim(layer, node)
            elif not made and namesake is not None and _does(kernel, self._model.nodes[namesake]):
                self._claim(layer, namesake)
            for node in made:
                self._claim(self._worker(layer, node), node)

    def anchor_by_neighbours(self) -> None:
        """A layer whose operator is still unknown is the nearest free node of its kind."""
        for layer, kernel in enumerate(self._engine.nodes):
            is_named = self._model.maker(self._engine.scopes[layer], kernel.output[0] if kernel.output else "")
            if _is_helper(kernel) or is_named is not None:
                continue
            if not any(_does(kernel, self._model.nodes[node]) for node in self.claims[layer]):
                near = chain(self._free_before(layer), self._free_after(layer))
                found = (node for node in near if _does(kernel, self._model.nodes[node]))
                if (node := next(found, None)) is not None:
                    self._claim(layer, node)

    def anchor_by_inputs(self) -> None:
        """A fusion of a new kind, as of embeddings and their norm, takes the free nodes that its inputs alone feed."""
        model = self._model
        for layer, kernel in enumerate(self._engine.nodes):
            if (own := self.claims[layer]) or not kernel.domain or _is_helper(kernel):
                continue
            waiting = deque(self._readers_of_inputs(layer))
            while waiting:
                if (node := waiting.popleft()) not in self._owners:
                    self._claim(layer, node)
                    waiting += (each for each in model.readers[node] if own >= {at for _, at in model.sources[each]})

    def absorb(self) -> None:
        model = self._model
        free = [node for node in range(len(model.nodes)) if node not in self._owners and node not in model.constant]
        # A node whose input no longer exists was fused into the layer before it. Of two, that is the one to run last.
        for node in free:
            if model.sources[node] and all(maker in self._owners for _, maker in model.sources[node]):
                tensor, maker = max(model.sources[node], key=lambda source: self._owners[source[1]])
                if self._engine.maker("*", tensor) is None and len(model.readers[maker]) == 1:
                    self._claim(self._owners[maker], node)
        for node in reversed(free):
            later = [self._owners[reader] for reader in model.readers[node] if reader in self._owners]
            if node not in self._owners and later:
                self._claim(min(later), node)

    def share_with_helpers(self) -> None:
        """One node can become several layers, such as a product and the scaling of its input."""
        served = list(self.claims)
        for layer in reversed(range(len(served))):
            if not served[layer]:
                served[layer] = set().union(*(served[reader] for reader in self._engine.readers[layer]))
                if self._engine.nodes[layer].op_type not in _REFORMATS:
                    self.claims[layer] = served[layer]

    def _claim(self, layer: int, node: int) -> None:
        self.claims[layer].add(node)
        self._owners.setdefault(node, layer)

    def _worker(self, layer: int, node: int) -> int:
        """The layer that computes a node's result, which added reformats may carry on under its name."""
        engine = self._engine
        while engine.nodes[layer].op_type in _REFORMATS and not _does(engine.nodes[layer], self._model.nodes[node]):
            if not engine.sources[layer]:
                break
            layer = engine.sources[layer][0][1]
        return layer

    def _free_before(self, layer: int) -> Iterator[int]:
        """Those whose results no longer exist, so that they may have been fused into it."""
        waiting = deque(sorted(self.claims[layer]))
        while waiting:
            for tensor, node in self._model.sources[waiting.popleft()]:
                is_fused = self._engine.maker("*", tensor) is None and len(self._model.readers[node]) == 1
                if is_fused and node not in self._owners:
                    yield node
                    waiting.append(node)

    def _free_after(self, layer: int) -> Iterator[int]:
        readers = self._model.readers
        waiting = deque(reader for node in sorted(self.claims[layer]) for reader in readers[node])
        waiting += self._readers_of_inputs(layer)
        for _ in range(_MAX_SEARCHED):
            if waiting and (node := waiting.popleft()) not in self._owners:
                yield node
                waiting += readers[node]

    def _readers_of_inputs(self, layer: int) -> Iterable[int]:
        """The model's nodes that read what this layer reads, looking through layers that stand for none."""
        waiting = deque([layer])
        for _ in range(_MAX_SEARCHED):
            if waiting:
                layer = waiting.popleft()
                for name in self._engine.nodes[layer].input:
                    yield from self._model.inputs.get(name, ())
                for _, maker in self._engine.sources[layer]:
                    yield from (reader for node in sorted(self.claims[maker]) for reader in self._model.readers[node])
                    waiting += [] if self.claims[maker] else [maker]
