"""Opening and editing ONNX graphs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import count
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto

from tuner.core.errors import TunerError
from tuner.graph.onnx_files import all_graphs, keep_only, subgraphs

STANDARD_DOMAINS = ("", "ai.onnx")
Insertion = tuple[Sequence[NodeProto], Sequence[NodeProto]]
"""The nodes to put before a node, and those to put after it."""


def open_model(path: Path) -> ModelProto:
    """The model with its functions inlined and a name of its own on each node. External weights stay on disk."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
    # Protobuf, the file system and onnx's C++ each raise their own kind.
    except Exception as error:
        raise TunerError(f"Cannot read the model {path}: {error}. Export it again.") from None
    name_nodes(model)
    for graph in reversed(list(all_graphs(model.graph))):
        _sort(graph)
    return model


def name_nodes(model: ModelProto) -> None:
    nodes = [node for graph in all_graphs(model.graph) for node in graph.node]
    given, seen, numbers = {node.name for node in nodes}, {""}, count()
    for node in nodes:
        if node.name in seen:
            node.name = next(name for number in numbers if (name := f"{node.op_type}_{number}") not in given)
        seen.add(node.name)


def unused_prefix(model: ModelProto) -> str:
    """A start for new names. A model that was rewritten before has used up the first."""
    names: list[str] = []
    for graph in all_graphs(model.graph):
        names += (value.name for values in (graph.input, graph.initializer) for value in values)
        names += (name for node in graph.node for name in (node.name, *node.output))
    prefixes = (f"tuner{number or ''}/" for number in count())
    return next(prefix for prefix in prefixes if not any(name.startswith(prefix) for name in names))


def opset(model: ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=0)


def standard_type(node: NodeProto) -> str:
    """The node's operator, or '' where it is not one of ONNX's own."""
    return node.op_type if node.domain in STANDARD_DOMAINS else ""


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(given) for given in node.attribute if given.name == name), default)


def reads(node: NodeProto) -> list[str]:
    """Every tensor that the node may read, from inside its subgraphs too."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {value.name for values in (graph.input, graph.initializer) for value in values}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)] + [value.name for value in graph.output]
        names += (name for name in used if name not in own)
    return [name for name in names if name]


def sole_readers(graph: GraphProto) -> dict[str, NodeProto]:
    """The reader of each tensor that has just one, and is not an output."""
    readers = defaultdict(list)
    for node in graph.node:
        for name in reads(node):
            readers[name].append(node)
    outputs = {value.name for value in graph.output}
    return {name: nodes[0] for name, nodes in readers.items() if len(nodes) == 1 and name not in outputs}


def surround(graph: GraphProto, edit: Callable[[NodeProto], Insertion]) -> None:
    """Call `edit` on each node in order, and insert the nodes that it gives."""
    insertions = [edit(node) for node in graph.node]
    for index, (before, after) in reversed(list(enumerate(insertions))):
        for node in reversed(after):
            graph.node.insert(index + 1, node)
        for node in reversed(before):
            graph.node.insert(index, node)


def prune(graph: GraphProto) -> None:
    """Remove the nodes and weights that no output needs."""
    needed = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if needed.isdisjoint(node.output):
            del graph.node[index]
            continue
        for inner in subgraphs(node):
            prune(inner)
        needed.update(reads(node))
    keep_only(graph.initializer, lambda tensor: tensor.name in needed)
    keep_only(graph.value_info, lambda value: value.name in needed)


def _sort(graph: GraphProto) -> None:
    """Put each node after those it reads from. ONNX demands that order, but runtimes and some exporters do not."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needs = [[makers[name] for name in reads(node) if name in makers] for node in graph.node]
    if all(need < index for index, row in enumerate(needs) for need in row):
        return
    try:
        order = list(TopologicalSorter(dict(enumerate(needs))).static_order())
    except CycleError:
        raise TunerError(f"The graph {graph.name} has a cycle. Export the model again.") from None
    nodes = [graph.node[index] for index in order]
    graph.ClearField("node")
    graph.node.extend(nodes)
