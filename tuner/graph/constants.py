"""The tensors whose values are fixed, however the exporter spelled them. Values are read only when asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import numpy_helper

from tuner.graph.editing import attribute, standard_type
from tuner.graph.onnx_files import embed

Array = NDArray[Any]


@dataclass(frozen=True)
class Constant:
    """A fixed tensor."""

    shape: tuple[int, ...]
    dtype: ir.DataType
    read: Callable[[], Array]


def constant(value: ir.Value | None, folder: Path) -> Constant | None:
    """`folder` holds the external weights."""
    if value is None:
        return None
    if (node := value.producer()) is None:
        return None if value.const_value is None else _stored(value.const_value, folder)
    kind, tensor = standard_type(node), attribute(node, "value")
    if kind == "Constant" and tensor is not None:
        return _stored(tensor, folder)
    if kind not in ("Identity", "Transpose", "ConstantOfShape") or not (source := constant(node.inputs[0], folder)):
        return None
    if kind == "Transpose":
        order = attribute(node, "perm") or range(len(source.shape))[::-1]
        if sorted(order) == list(range(len(source.shape))):
            shape = tuple(source.shape[axis] for axis in order)
            return Constant(shape, source.dtype, lambda: source.read().transpose(order))
    if kind == "ConstantOfShape" and tensor is not None:
        shape = tuple(source.read().ravel().tolist())
        return Constant(shape, tensor.dtype, lambda: np.full(shape, _read(tensor, folder).ravel()[0]))
    return source if kind == "Identity" else None


def _stored(tensor: ir.TensorProtocol, folder: Path) -> Constant:
    return Constant(tensor.shape.numpy(), tensor.dtype, lambda: _read(tensor, folder))


def _read(tensor: ir.TensorProtocol, folder: Path) -> Array:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    # onnx_ir's own reader refuses links, of which a download cache is made.
    proto = ir.serde.serialize_tensor(tensor)
    embed(proto, folder)
    return numpy_helper.to_array(proto)
