"""A hash of how an engine runs, which is blind to inner names, the order of nodes and options that change nothing."""

import hashlib
from collections import ChainMap
from collections.abc import Iterable
from pathlib import Path

from onnx import AttributeProto, GraphProto, TensorProto

from tuner.backends.ort.options import Options, effective
from tuner.graph.onnx_files import all_tensors, external_hash, is_external, model_nodes
from tuner.graph.outline import read_outline


def identity(engine: Path, options: Options) -> str:
    model = read_outline(engine)
    for tensor in filter(is_external, list(all_tensors(model))):
        tensor.raw_data = external_hash(tensor, engine.parent)
    domains = {node.domain for node in model_nodes(model)}
    return _hash(
        _graph(model.graph, ChainMap(), 0),
        [value.SerializeToString() for value in (*model.graph.input, *model.graph.output)],
        sorted(function.SerializeToString() for function in model.functions),
        sorted((entry.domain, entry.version) for entry in model.opset_import if entry.domain in domains),
        sorted(effective(options).items()),
    )


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _graph(graph: GraphProto, outer: ChainMap[str, str], depth: int) -> str:
    """Each tensor is known by the hash of all that computes it. Every node counts, so repeated work shows."""
    known = outer.new_child({tensor.name: _tensor(tensor) for tensor in graph.initializer})
    known.update({sparse.values.name: _hash(sparse.SerializeToString()) for sparse in graph.sparse_initializer})
    known.update({value.name: _hash(depth, at, known.get(value.name)) for at, value in enumerate(graph.input)})
    nodes = []
    for node in graph.node:
        attributes = sorted((given.name, _attribute(given, known, depth)) for given in node.attribute)
        outputs = [bool(name) for name in node.output]
        nodes.append(_hash(node.domain, node.op_type, node.overload, attributes, _of(node.input, known), outputs))
        known.update({name: f"{nodes[-1]}:{at}" for at, name in enumerate(node.output) if name})
    return _hash(sorted(nodes), _of((value.name for value in graph.output), known))


def _of(names: Iterable[str], known: ChainMap[str, str]) -> list[str]:
    return [known.get(name, name) for name in names]


def _attribute(given: AttributeProto, known: ChainMap[str, str], depth: int) -> str:
    return _graph(given.g, known, depth + 1) if given.HasField("g") else _hash(given.SerializeToString())


def _tensor(tensor: TensorProto) -> str:
    if tensor.HasField("raw_data"):
        content = tensor.raw_data
    else:
        tensor.ClearField("name")
        content = tensor.SerializeToString()
    return _hash(tensor.data_type, list(tensor.dims), hashlib.sha256(content).digest())
