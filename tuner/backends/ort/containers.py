"""Sequences, maps and optional values to and from the plain tensors that `read_interface` declares for them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TypeProto, helper

from tuner.core.tensors import Tensors
from tuner.graph.model import Container, containers, read_in_place

Array = NDArray[Any]


class Converter:
    """For one model's inputs and outputs. Plain tensors pass through."""

    def __init__(self, model: Path) -> None:
        graph = read_in_place(model).graph
        self._inputs, self._outputs = containers(graph, graph.input), containers(graph, graph.output)

    def pack(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _packed(self._inputs[name], x) if name in self._inputs else x for name, x in inputs.items()}

    def unpack(self, outputs: Mapping[str, Any]) -> Tensors:
        tensors: Tensors = {}
        for name, value in outputs.items():
            tensors |= _unpacked(self._outputs[name], value) if name in self._outputs else {name: value}
        return tensors


def _packed(container: Container, array: Array) -> Any:
    def item(values: Array) -> Any:
        if not container.key_type:
            return _without_padding(values, container.tensor) if container.is_sequence else values
        return dict(zip(container.keys(len(values)), values.tolist(), strict=True))

    return [item(array[at, ...]) for at in range(len(array))] if container.is_sequence else item(array)


def _without_padding(values: Array, declared: TypeProto.Tensor) -> Array:
    """Items of unequal shapes come padded with NaN, at the end of axes that the model leaves open."""
    if values.dtype.kind != "f" or not values.ndim or not np.isnan(values).any():
        return values
    fixed = {axis for axis, dim in enumerate(declared.shape.dim) if dim.dim_value > 0}
    ends = (at.max(initial=-1) + 1 for at in np.nonzero(~np.isnan(values)))
    return values[tuple(slice(None if axis in fixed else end) for axis, end in enumerate(ends))].copy()


def _unpacked(container: Container, value: Any) -> Tensors:
    dtype = helper.tensor_dtype_to_np_dtype(container.tensor.elem_type)
    items = [] if value is None else value if container.is_sequence else [value]
    layouts = [sorted(item) if container.key_type else item.shape for item in items]
    if container.key_type:
        items = [np.array([item[key] for key in keys], dtype) for item, keys in zip(items, layouts, strict=True)]
    is_even = all(layout == layouts[0] for layout in layouts)
    if not items:
        values = np.empty(0, dtype)
    elif is_even:
        values = np.stack(items) if container.is_sequence else items[0]
    else:
        values = np.concatenate([item.ravel() for item in items])
    if not container.layout_name:
        return {container.name: values}
    # As one text, any difference is a whole miss under every loss.
    layout = None if value is None else layouts[0] if items and is_even else layouts
    return {container.name: values, container.layout_name: np.array(json.dumps(layout), dtype=object)}
