"""Walking an ONNX model, and writing one whose weights lie in other files."""

import hashlib
import os
from collections.abc import Callable, Container, Iterable, Iterator, MutableSequence
from functools import partial
from itertools import chain, count
from pathlib import Path, PurePath
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from tuner.core.files import sha256
from tuner.graph.streaming import Extent, copy_extent, write_one_file

ONE_FILE_LIMIT = (2 << 30) - (16 << 20)
"""Protobuf's 2 GiB, less room for metadata."""
SEPARATE_INITIALIZERS = 4
"""The first IR version in which a weight need not also be an input."""
_ALIGNMENT = 64
_HASHED_CHUNK = 1 << 18
_SMALL_BYTES = 1024
"""Smaller tensors stay in the graph, where shape inference can read them."""
HIDDEN_TYPE = "tuner.map_type"
"""The metadata key of a value that `hide_maps` declared as a tensor."""


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def model_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Every node, those of the model's own functions included."""
    return all_nodes(chain(model.graph.node, *(function.node for function in model.functions)))


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    nodes = list(model_nodes(model))
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    attributes += (default for function in model.functions for default in function.attribute_proto)
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    sparse += (attribute.sparse_tensor for attribute in attributes if attribute.HasField("sparse_tensor"))
    sparse += (tensor for attribute in attributes for tensor in attribute.sparse_tensors)
    yield from (tensor for graph in graphs for tensor in graph.initializer)
    yield from (attribute.t for attribute in attributes if attribute.HasField("t"))
    yield from (tensor for attribute in attributes for tensor in attribute.tensors)
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def name_nodes(model: ModelProto) -> None:
    """Give each node that has no name, or an earlier node's, one of its own."""
    nodes = [node for graph in all_graphs(model.graph) for node in graph.node]
    given, seen, numbers = {node.name for node in nodes}, {""}, count()
    for node in nodes:
        if node.name in seen:
            node.name = next(name for number in numbers if (name := f"{node.op_type}_{number}") not in given)
        seen.add(node.name)


def hide_maps(graph: GraphProto) -> None:
    """Declare each value that holds a map as a tensor, since `onnx_ir` refuses maps. `restore_maps` undoes it."""
    for value in _declared(graph):
        held = value.type
        while (kind := held.WhichOneof("value")) in ("sequence_type", "optional_type"):
            held = getattr(held, kind).elem_type
        if kind == "map_type":
            value.metadata_props.add(key=HIDDEN_TYPE, value=value.type.SerializeToString().hex())
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def restore_maps(graph: GraphProto) -> None:
    for value in _declared(graph):
        for entry in value.metadata_props:
            if entry.key == HIDDEN_TYPE:
                value.type.ParseFromString(bytes.fromhex(entry.value))
        keep_only(value.metadata_props, lambda entry: entry.key != HIDDEN_TYPE)


def _declared(graph: GraphProto) -> Iterator[ValueInfoProto]:
    return (value for each in all_graphs(graph) for value in (*each.input, *each.output, *each.value_info))


def drop_weights_from_inputs(model: ModelProto, true_inputs: Container[str]) -> None:
    model.ir_version = max(model.ir_version, SEPARATE_INITIALIZERS)
    keep_only(model.graph.input, lambda value: value.name in true_inputs)
    for graph in list(all_graphs(model.graph))[1:]:
        weights = {tensor.name for tensor in graph.initializer}
        keep_only(graph.input, lambda value, weights=weights: value.name not in weights)


def keep_only(field: MutableSequence[Any], wanted: Callable[..., bool]) -> None:
    """Filter a repeated field in place, without copying what stays."""
    for index in reversed(range(len(field))):
        if not wanted(field[index]):
            del field[index]


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def external_bytes(tensor: TensorProto, folder: Path) -> bytes:
    path, offset, length = extent_of(tensor, folder)
    with path.open("rb") as file:
        file.seek(offset)
        data = file.read(length)
    if len(data) < length:
        raise OSError(f"{path.name} ends before the tensor {tensor.name} does")
    return data


def embed(tensor: TensorProto, folder: Path) -> None:
    tensor.raw_data = external_bytes(tensor, folder)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def resolve_links(model: ModelProto, folder: Path) -> Path | None:
    """Point external tensors at their real files, from the one folder that holds them all. None if it has none."""
    external = [tensor for tensor in all_tensors(model) if is_external(tensor)]
    named = [extent_of(tensor, folder)[0] for tensor in external]
    real = {path: Path(os.path.realpath(path, strict=True)) for path in set(named)}
    if not real:
        return None
    root = Path(os.path.commonpath([path.parent for path in real.values()]))
    for tensor, path in zip(external, named, strict=True):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = str(real[path].relative_to(root))
    return root


def append_tensor(tensor: TensorProto, data: bytes | Extent, path: Path) -> None:
    """Add `data` to the file, and make it the tensor's contents."""
    path.touch()
    with path.open("r+b") as file:
        file.write(bytes(-file.seek(0, os.SEEK_END) % _ALIGNMENT))
        offset = file.tell()
        if isinstance(data, Extent):
            copy_extent(data, file)
        else:
            file.write(data)
        place = {"location": path.name, "offset": offset, "length": file.tell() - offset}
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))


def external_hash(tensor: TensorProto, folder: Path) -> bytes:
    """The SHA-256 of its bytes, which are read a piece at a time."""
    path, offset, length = extent_of(tensor, folder)
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(offset)
        while length and (chunk := file.read(min(length, _HASHED_CHUNK))):
            digest.update(chunk)
            length -= len(chunk)
    return digest.digest()


def write_model(model: ModelProto, weights_folder: Path, path: Path) -> None:
    """Write one file where that fits, else the weights beside it under their hash. This uses up `model`."""
    restore_maps(model.graph)
    if not _fits_one_file(model, weights_folder):
        _move_weights_beside(model, weights_folder, path)
        path.write_bytes(model.SerializeToString(deterministic=True))
        return
    # The main graph's own weights come first, and are left to be streamed.
    for tensor in list(all_tensors(model))[len(model.graph.initializer) :]:
        if is_external(tensor):
            embed(tensor, weights_folder)
    write_one_file(model, partial(extent_of, folder=weights_folder), path)


def _fits_one_file(model: ModelProto, weights_folder: Path) -> bool:
    tensors = list(all_tensors(model))
    outside = sum(extent_of(tensor, weights_folder).length for tensor in tensors if is_external(tensor))
    # Protobuf cannot even tell the size of a message that is past its limit.
    if outside + sum(tensor.ByteSize() for tensor in tensors) >= ONE_FILE_LIMIT:
        return False
    return outside + int(model.ByteSize()) < ONE_FILE_LIMIT


def _move_weights_beside(model: ModelProto, weights_folder: Path, path: Path) -> None:
    unnamed = path.with_name(f"{path.name}.partial")
    moved = []
    for tensor in all_tensors(model):
        if is_external(tensor) and extent_of(tensor, weights_folder).length < _SMALL_BYTES:
            embed(tensor, weights_folder)
        elif is_external(tensor):
            append_tensor(tensor, extent_of(tensor, weights_folder), unnamed)
            moved.append(tensor)
        elif len(tensor.raw_data) >= _SMALL_BYTES:
            append_tensor(tensor, tensor.raw_data, unnamed)
            moved.append(tensor)
    if moved:
        weights = unnamed.rename(path.with_name(f"{sha256(unnamed)[:32]}.weights"))
        for tensor in moved:
            tensor.external_data[0].value = weights.name


def extent_of(tensor: TensorProto, folder: Path) -> Extent:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = PurePath(entries.get("location", ""))
    if location.is_absolute() or ".." in location.parts:
        raise OSError(f"the tensor {tensor.name} is stored outside the model's folder")
    path, offset = folder / location, int(entries.get("offset") or 0)
    if entries.get("length"):
        return Extent(path, offset, int(entries["length"]))
    return Extent(path, offset, path.stat().st_size - offset)
