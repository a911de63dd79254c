"""A decoder's key-value caches, which are large, and mostly a copy of its inputs."""

import math
from collections.abc import Iterable

import numpy as np

from tuner.core.tensors import Shape
from tuner.data.accuracy.losses import measure
from tuner.data.accuracy.table import RELATIVE, SLICE_LOSS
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
    ours, theirs = np.ascontiguousarray(actual[new]), np.ascontiguousarray(reference[new])
    losses = measure(ours, theirs, atol, rtol)
    if losses is None:
        return None
    if np.array_equal(actual[old], reference[old]):
        for mean_loss in ("l0", "l1", "l2"):
            losses[mean_loss] *= theirs.size / max(1, reference.size)
        losses[SLICE_LOSS] = _worst_slice(ours, theirs) if losses["lInf"] else 0.0
        return losses
    whole = measure(actual, reference, atol, rtol)
    if whole is None:
        return None
    for algorithm in RELATIVE:
        whole[algorithm] = max(whole[algorithm], losses[algorithm])
    whole[SLICE_LOSS] = _worst_slice(actual, reference)
    return whole


def _old_and_new(shape: Shape, input_shapes: Iterable[Shape]) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Where the longest input that could be the cache's past lies in it, and where the rest does."""
    past_axis = past_length = 0
    for past in input_shapes:
        axis = growth_axis(shape, past)
        if axis is not None and past[axis] > past_length:
            past_axis, past_length = axis, past[axis]
    before = (slice(None),) * past_axis
    return (*before, slice(past_length)), (*before, slice(past_length, None))


def _worst_slice(actual: Array, reference: Array) -> float:
    """The largest relL2 of any one position, head or batch entry, since one ruined position ruins what follows."""
    actual = np.atleast_2d(actual.astype(np.float32, copy=False))
    reference = np.atleast_2d(reference.astype(np.float32, copy=False))
    is_finite = np.isfinite(reference)
    if not is_finite.all():
        actual, reference = np.where(is_finite, actual, 0), np.where(is_finite, reference, 0)
    difference = actual - reference
    errors = np.einsum("...i,...i->...", difference, difference)
    energies = np.einsum("...i,...i->...", reference, reference)
    worst = 0.0
    for axis in range(errors.ndim):
        others = tuple(other for other in range(errors.ndim) if other != axis)
        error, energy = errors.sum(others, np.float64), energies.sum(others, np.float64)
        least = max(_QUIETEST_SLICE * float(energy.mean()), _TINY)
        shares = np.nan_to_num(error / np.maximum(energy, least), nan=math.inf)
        worst = max(worst, float(shares.max()))
    return math.sqrt(worst)
