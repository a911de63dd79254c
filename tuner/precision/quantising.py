"""Turning weights into integers."""

import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Array
from tuner.graph.editing import Editor

MAX_7_BITS = 64
"""x86 CPUs without VNNI add pairs of products in 16 bits, which overflow unless weights keep to 7 bits."""


def per_channel(weight: Array, axis: int, largest: int, least_scale: Array | float = 0) -> tuple[Array, Array]:
    """Symmetric int8 values, and a scale for each index along the axis."""
    peaks = np.abs(weight).max(tuple(other for other in range(weight.ndim) if other != axis))
    scale = np.maximum(peaks / np.float64(largest), least_scale).astype(np.float32)
    scale[scale < np.finfo(np.float32).tiny] = 1
    with np.errstate(invalid="ignore"):
        return np.rint(weight / along(scale, axis, weight.ndim)).clip(-largest, largest).astype(np.int8), scale


def along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape([-1 if other == axis else 1 for other in range(rank)])


def dequantised(editor: Editor, place: ir.Node, values: Array, scale: Array, axis: int) -> ir.Value:
    stored = map(editor.constant, (values, scale, np.zeros(scale.shape, values.dtype)))
    return editor.add(place, "DequantizeLinear", *stored, axis=axis)


def rounded(editor: Editor, place: ir.Node, value: ir.Value, scale: Array, zero: Array) -> ir.Value:
    """Through Q/DQ."""
    grid = editor.constant(scale), editor.constant(zero)
    return editor.add(place, "DequantizeLinear", editor.add(place, "QuantizeLinear", value, *grid), *grid)
