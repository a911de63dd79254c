"""Scales, and the rounding of weights and tensors to them."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Array
from tuner.graph.editor import Editor

MAX_7_BITS = 64
"""x86 CPUs without VNNI add pairs of products in 16 bits, which overflow unless weights keep to 7 bits."""


def largest(element: ir.DataType) -> float:
    facts = ml_dtypes.finfo if element.is_floating_point() else ml_dtypes.iinfo
    return float(facts(element.numpy()).max)


def as_scale(steps: Array | float, dtype: ir.DataType = ir.DataType.FLOAT) -> Array:
    """Positive and finite in its own type, and never rounded down so far that values would be clipped."""
    facts = ml_dtypes.finfo(dtype.numpy())  # type: ignore[no-untyped-call]
    wanted = np.where(np.asarray(steps) >= np.finfo(np.float32).tiny, steps, 1).clip(max=float(facts.max))
    # Steps between the smallest values of a type are coarse.
    smallest = float(facts.smallest_subnormal)
    coarse = smallest * np.ceil(wanted.astype(np.float64) / smallest)
    return np.asarray(np.where(wanted < float(facts.smallest_normal), coarse, wanted), dtype.numpy())


def quantise(weight: Array, scale: Array, element: ir.DataType, limit: float | None = None) -> Array:
    if limit is None:
        limit = largest(element)
    with np.errstate(invalid="ignore", over="ignore"):
        steps = np.asarray(weight, np.float32) / scale.astype(np.float32)
        if not element.is_floating_point():
            steps = np.rint(steps)
        return steps.clip(-limit, limit).astype(element.numpy())


def channel_peaks(weight: Array, axis: int) -> Array:
    other_axes = tuple(other for other in range(weight.ndim) if other != axis)
    return np.asarray(np.abs(weight).max(other_axes, initial=0), np.float64)


def per_channel(weight: Array, axis: int, element: ir.DataType, scale_type: ir.DataType) -> tuple[Array, Array]:
    """Symmetric values, and a scale for each index along the axis."""
    scale = as_scale(channel_peaks(weight, axis) / largest(element), scale_type)
    return quantise(weight, along(scale, axis, weight.ndim), element), scale


def pairwise_scale(matrix: Array) -> Array:
    """For each column. In a product, only neighbouring rows are added in 16 bits, so only their sum must keep to 8."""
    sums = channel_peaks(matrix[..., 1:, :] + matrix[..., :-1, :], matrix.ndim - 1)
    # Rounding both may add one step to the sum, and 128 steps times 255 still fit.
    return as_scale(np.maximum(sums, channel_peaks(matrix, matrix.ndim - 1)) / largest(ir.DataType.INT8))


def by_column(matrix: Array, has_wide_sums: bool) -> tuple[Array, Array]:
    """int8 values for a product with uint8 inputs, and a scale for each column."""
    if has_wide_sums:
        return per_channel(matrix, matrix.ndim - 1, ir.DataType.INT8, ir.DataType.FLOAT)
    scale = pairwise_scale(matrix)
    return quantise(matrix, scale, ir.DataType.INT8), scale


def along(vector: Array, axis: int, rank: int) -> Array:
    shape = [1] * rank
    shape[axis] = -1
    return vector.reshape(shape)


def dequantised(editor: Editor, place: ir.Node, values: Array, scale: Array, axis: int) -> ir.Value:
    zero = np.zeros(scale.shape, values.dtype)
    stored = editor.constant(values), editor.constant(scale), editor.constant(zero)
    return editor.add(place, "DequantizeLinear", *stored, axis=axis)


def rounded(editor: Editor, place: ir.Node, value: ir.Value, scale: Array, zero: Array) -> ir.Value:
    """Through Q/DQ."""
    grid = editor.constant(scale), editor.constant(zero)
    return editor.add(place, "DequantizeLinear", editor.add(place, "QuantizeLinear", value, *grid), *grid)
