"""A decoder's key-value caches, which are large, and mostly a copy of its inputs."""

import math
from collections.abc import Iterable

import numpy as np

from tuner.core.tensors import Shape
from tuner.data.accuracy.losses import Sums, measure
from tuner.data.accuracy.table import ELEMENTWISE, RELATIVE, SLICE_LOSS
from tuner.data.elements import Array

_QUIETEST_SLICE = 0.01
"""Of the mean slice's energy. The error of a quieter one is measured against this much."""
_TINY = 1e-30


def growth_axis(output: Shape, past: Shape) -> int | None:
    """The one axis along which the output is longer than the input, where they differ in no other way."""
    if len(output) != len(past) or len(output) < 3:
        return None
    axes = [axis for axis in range(len(output)) if output[axis] != past[axis]]
    if len(axes) == 1 and output[axes[0]] > past[axes[0]]:
        return axes[0]
    return None


def cache_losses(
    actual: Array, reference: Array, input_shapes: Iterable[Shape], atol: float, rtol: float
) -> dict[str, float] | None:
    """As `measure`, with `SLICE_LOSS`. What the engine copied without a change is only seen to be equal."""
    old, new = _old_and_new(reference.shape, input_shapes)
    losses = _measure_with_slices(actual[new], reference[new], atol, rtol)
    if losses is None:
        return None
    if np.array_equal(actual[old], reference[old]):
        for mean_loss in ("l0", "l1", "l2"):
            losses[mean_loss] *= reference[new].size / max(1, reference.size)
        return losses
    whole = _measure_with_slices(actual, reference, atol, rtol)
    if whole is None:
        return None
    for algorithm in RELATIVE:
        whole[algorithm] = max(whole[algorithm], losses[algorithm])
    return whole


def _measure_with_slices(actual: Array, reference: Array, atol: float, rtol: float) -> dict[str, float] | None:
    if reference.size and actual.dtype == reference.dtype and actual.dtype in (np.float32, np.float16):
        losses = _in_single_precision(np.atleast_2d(actual), np.atleast_2d(reference), atol, rtol)
        if losses is not None:
            return losses
    losses = measure(np.ascontiguousarray(actual), np.ascontiguousarray(reference), atol, rtol)
    if losses is None:
        return None
    losses[SLICE_LOSS] = _worst_slice(*_finite_rows(actual, reference)) if losses["lInf"] else 0.0
    return losses


def _in_single_precision(actual: Array, reference: Array, atol: float, rtol: float) -> dict[str, float] | None:
    """The same losses to six digits, from sums along each row. None for values that float32 cannot square."""
    actual, reference = actual.astype(np.float32, copy=False), reference.astype(np.float32, copy=False)
    distance = actual - reference
    np.abs(distance, out=distance)
    largest = float(distance.max())
    if largest == 0:
        return dict.fromkeys((*ELEMENTWISE, SLICE_LOSS), 0.0)
    errors, energies = _row_squares(distance), _row_squares(reference)
    sums = Sums(atol, rtol, scale=1.0, largest=largest)
    sums.error_squared = float(errors.sum())
    sums.reference_squared = float(energies.sum())
    sums.actual_squared = float(_row_squares(actual).sum())
    if not all(_TINY < total < math.inf for total in (sums.error_squared, sums.reference_squared, sums.actual_squared)):
        return None
    sums.product = (sums.actual_squared + sums.reference_squared - sums.error_squared) / 2
    sums.total = float(np.einsum("...i->...", distance).sum(dtype=np.float64))
    allowed = np.abs(reference)
    allowed *= rtol
    allowed += atol
    sums.outside = int(np.count_nonzero(distance > allowed))
    return sums.losses(reference.size) | {SLICE_LOSS: _worst_slice(errors, energies)}


def _old_and_new(shape: Shape, input_shapes: Iterable[Shape]) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Where the longest input that could be the cache's past lies in it, and where the rest does."""
    past_axis = past_length = 0
    for past in input_shapes:
        axis = growth_axis(shape, past)
        if axis is not None and past[axis] > past_length:
            past_axis, past_length = axis, past[axis]
    before = (slice(None),) * past_axis
    return (*before, slice(past_length)), (*before, slice(past_length, None))


def _row_squares(values: Array) -> Array:
    squares: Array = np.einsum("...i,...i->...", values, values).astype(np.float64)
    return squares


def _finite_rows(actual: Array, reference: Array) -> tuple[Array, Array]:
    """Each row's squared error and energy, where the reference is finite."""
    actual = np.atleast_2d(actual.astype(np.float32, copy=False))
    reference = np.atleast_2d(reference.astype(np.float32, copy=False))
    is_finite = np.isfinite(reference)
    if not is_finite.all():
        actual, reference = np.where(is_finite, actual, 0), np.where(is_finite, reference, 0)
    return _row_squares(actual - reference), _row_squares(reference)


def _worst_slice(errors: Array, energies: Array) -> float:
    """The largest relL2 of any one position, head or batch entry, since one ruined position ruins what follows."""
    total_energy = float(energies.sum())
    worst = 0.0
    # An axis of one slice is the whole, which is no worse than the worst slice of a longer axis.
    axes = [axis for axis, size in enumerate(errors.shape) if size > 1] or [0]
    for axis in axes:
        others = tuple(other for other in range(errors.ndim) if other != axis)
        least = max(_QUIETEST_SLICE * total_energy / errors.shape[axis], _TINY)
        share = float((errors.sum(others) / np.maximum(energies.sum(others), least)).max())
        worst = math.inf if math.isnan(share) else max(worst, share)
    return math.sqrt(worst)
