"""The tensors whose values are fixed, however the exporter spelled them. Values are read only when asked for."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from tuner.graph.onnx_files import embed, is_external, subgraphs
from tuner.precision.graphs import attribute, standard_type


@dataclass(frozen=True)
class Constant:
    shape: tuple[int, ...]
    data_type: int
    read: Callable[[], NDArray[Any]]


Constants = Mapping[str, Constant]


def scopes(graph: GraphProto, folder: Path, outer: Constants | None = None) -> Iterator[tuple[GraphProto, Constants]]:
    """Each graph, the main one first, with the constants that it can see. `folder` holds the external weights."""
    constants = dict(outer or {})
    for value in graph.input:
        constants.pop(value.name, None)
    constants.update((tensor.name, _stored(tensor, folder)) for tensor in graph.initializer)
    for node in graph.node:
        if node.output and (constant := _made_by(node, constants, folder)):
            constants[node.output[0]] = constant
    yield graph, constants
    for node in graph.node:
        for inner in subgraphs(node):
            yield from scopes(inner, folder, constants)


def _stored(tensor: TensorProto, folder: Path) -> Constant:
    return Constant(tuple(tensor.dims), tensor.data_type, partial(_read, tensor, folder))


def _read(tensor: TensorProto, folder: Path) -> NDArray[Any]:
    if is_external(tensor):
        tensor = TensorProto.FromString(tensor.SerializeToString())
        embed(tensor, folder)
    return numpy_helper.to_array(tensor)


def _made_by(node: NodeProto, constants: Constants, folder: Path) -> Constant | None:
    kind = standard_type(node)
    if kind == "Constant" and (tensor := attribute(node, "value")) is not None:
        return _stored(tensor, folder)
    if not (source := constants.get(node.input[0]) if node.input else None):
        return None
    if kind == "Identity":
        return source
    if kind == "Transpose":
        order = attribute(node, "perm") or range(len(source.shape))[::-1]
        if sorted(order) == list(range(len(source.shape))):
            shape = tuple(source.shape[axis] for axis in order)
            return Constant(shape, source.data_type, lambda: source.read().transpose(order))
    if kind == "ConstantOfShape" and (fill := attribute(node, "value")) is not None:
        shape = tuple(source.read().ravel().tolist())
        return Constant(shape, fill.data_type, lambda: np.full(shape, _read(fill, folder).ravel()[0]))
    return None
