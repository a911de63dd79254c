"""Reading and editing an `onnx_ir` graph."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

_AXES_AS_INPUT = 18


def standard_type(node: ir.Node) -> str:
    """The node's operator, or '' where it is not one of ONNX's own."""
    return "" if node.domain else node.op_type


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the node must have."""
    value = node.inputs[index]
    assert value is not None
    return value


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    return (given.value for given in node.attributes.values() if given.type == ir.AttributeType.GRAPH)


def reads(node: ir.Node) -> list[ir.Value]:
    """Every tensor that the node may read, from inside its subgraphs too."""
    inner = [value for graph in subgraphs(node) for row in (*map(reads, graph), graph.outputs) for value in row]
    return [*filter(None, node.inputs), *inner]


def sole_reader(value: ir.Value) -> ir.Node | None:
    """Of a tensor that is read once, in its own graph, and is not an output."""
    readers = [use.node for use in value.uses()]
    return readers[0] if len(readers) == 1 and readers[0].graph is value.graph and not value.is_graph_output() else None


def prune(graph: ir.Graph) -> None:
    """Remove the nodes and weights that no output needs."""
    for node in reversed(graph):
        is_needed = any(value.uses() or value.is_graph_output() for value in node.outputs)
        for inner in subgraphs(node):
            if not is_needed:
                inner.outputs.clear()
            prune(inner)
        if not is_needed:
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_output()):
            del graph.initializers[name]


def truncate(graph: ir.Graph, nodes: int) -> None:
    """Keep so many nodes, with whatever they leave unread as the outputs."""
    kept = list(graph)[:nodes]
    used = {value for node in kept for value in reads(node)}
    graph.outputs.clear()
    graph.outputs.extend(value for node in kept for value in node.outputs if value.name and value not in used)
    prune(graph)


class Editor:
    """Adds constants and nodes to a model, each once, under names that it does not use yet."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        names = [name for graph in model.graphs() for name in graph.initializers]
        names += (str(value.name) for graph in model.graphs() for value in graph.inputs)
        for node in model.graph.all_nodes():
            names += (str(node.name), *(str(value.name) for value in node.outputs))
        # A model that was rewritten before has used up the first.
        prefixes = (f"tuner{number or ''}/" for number in count())
        self._prefix = next(prefix for prefix in prefixes if not any(prefix in name for name in names))
        self._numbers = count()
        self._made: dict[object, ir.Value] = {}

    def new_name(self, kind: str) -> str:
        return f"{self._prefix}{kind}_{next(self._numbers)}"

    def constant(self, values: ArrayLike, dtype: Any = None) -> ir.Value:
        array = np.asarray(values, dtype, order="C")
        digest = hashlib.sha256(str(array.shape).encode() + array.tobytes()).hexdigest()
        name, known = f"{self._prefix}{array.dtype}_{digest[:16]}", self.model.graph.initializers
        if name not in known:
            known[name] = ir.Value(name=name, const_value=ir.Tensor(array))
        return known[name]

    def add(self, place: ir.Node, kind: str, *inputs: ir.Value | None, outputs: int = 1, **attributes: Any) -> ir.Value:
        """The first result of a new node in the graph of `place`, or of an equal one that was added there before."""
        key = (place.graph, kind, inputs, repr(attributes))
        if key not in self._made:
            domain, _, kind = kind.rpartition(".")
            name = self.new_name(kind)
            results = [ir.Value(name=f"{name}:{index}") for index in range(outputs)]
            # A profile can then tell whose work the node does.
            name = f"{place.name}/{name}"
            if domain:
                self.model.opset_imports.setdefault(domain, 1)
            place.prepend(ir.node(kind, inputs, attributes, domain=domain, outputs=results, name=name))
            self._made[key] = results[0]
        return self._made[key]

    def reduce(self, place: ir.Node, kind: str, value: ir.Value, axes: Sequence[int] = (), keep: int = 0) -> ir.Value:
        """ReduceMin, ReduceMax or ReduceMean, as the model's opset spells it."""
        if axes and self.model.opset_imports[""] < _AXES_AS_INPUT:
            return self.add(place, kind, value, axes=axes, keepdims=keep)
        return self.add(place, kind, value, *([self.constant(axes)] if axes else []), keepdims=keep)

    def reshape(self, place: ir.Node, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self.add(place, "Reshape", value, self.constant(shape, np.int64))

    def replace(self, old: ir.Value, make: Callable[[], ir.Value]) -> None:
        """What `make` adds, which may read `old`, takes over its readers, its name and its type."""
        uses = tuple(old.uses())
        new = make()
        for use in uses:
            use.node.replace_input_with(use.idx, new)
        outputs: Sequence[ir.Value] = old.graph.outputs if old.graph is not None and old.is_graph_output() else ()
        for index in [index for index, value in enumerate(outputs) if value is old]:
            outputs[index] = new  # type: ignore[index]
        new.name, old.name = old.name, new.name
        new.type, new.shape, new.doc_string, old.type, old.shape = old.type, old.shape, old.doc_string, None, None

    def finish(self) -> None:
        """Put the nodes in order again, and drop what is no longer read."""
        prune(self.model.graph)
        self.model.graph.sort()
