"""Whether an output could be scores for classes: along which axis, and before or after which activation."""

from collections.abc import Sequence

import numpy as np

from tuner.core.tensors import Tensors
from tuner.data.accuracy.layout import Head, Scores
from tuner.data.elements import Array, family

_SUM_TOLERANCE = 0.01
"""Room for half precision."""
_MIN_VALUES = 16
"""Fewer values may lie between 0 and 1, or come in order, by chance."""
_MAX_IMAGE_CHANNELS = 4


def find_scores(references: Sequence[Array], head: Head, inputs: Tensors) -> Scores | None:
    first = references[0]
    if not first.ndim or are_sorted(references, head):
        return None
    axis = _class_axis(first, head, inputs)
    low, high = _range(references)
    if head.activation not in ("linear", "sigmoid", "normalisation") and low >= 0:
        for candidate in (axis, *range(first.ndim - 1, 0, -1)):
            if candidate is not None and _sum_to_one(references, candidate, head):
                return Scores("probabilities", candidate)
    if head.activation == "log-softmax":
        exponentials = [np.exp(reference.astype(np.float32)) for reference in references]
        for candidate in (axis, *range(first.ndim - 1, 0, -1)):
            if candidate is not None and _sum_to_one(exponentials, candidate, head):
                return Scores("logits", candidate)
    if head.activation in ("sigmoid", "softmax"):
        # A part of a softmax, such as the positive class alone, is also probabilities that need not sum to 1.
        return Scores("sigmoids", axis) if low >= 0 and high <= 1 else None
    is_bounded = low >= 0 and 0 < high <= 1 and sum(each.size for each in references) >= _MIN_VALUES
    if is_bounded and head.activation not in ("linear", "normalisation"):
        return Scores("sigmoids", axis)
    if axis is None or first.shape[axis] < 2:
        return None
    return Scores("logits", axis)


def are_sorted(references: Sequence[Array], head: Head) -> bool:
    """Whether each row's largest score is its first, or its last, by construction."""
    if head.activation == "top-k":
        return True
    if head.picker is None and head.activation != "opaque":
        return False
    falls = rises = 0
    for reference in references:
        if not reference.ndim:
            return False
        steps = np.diff(reference.astype(np.float64))
        falls += int(np.count_nonzero(steps < 0))
        rises += int(np.count_nonzero(steps > 0))
    if falls and rises:
        return False
    return falls + rises >= (1 if head.picker else _MIN_VALUES)


def _range(references: Sequence[Array]) -> tuple[float, float]:
    filled = [reference for reference in references if reference.size]
    low = min((float(reference.min()) for reference in filled), default=0.0)
    high = max((float(reference.max()) for reference in filled), default=0.0)
    return low, high


def _sum_to_one(references: Sequence[Array], axis: int, head: Head) -> bool:
    """A softmax that has been scaled, to percentages say, sums to another constant."""
    if references[0].shape[axis] < 2:
        return False
    sums = np.concatenate([reference.sum(axis, np.float64).reshape(-1) for reference in references])
    if not sums.size:
        return False
    total = 1.0
    if head.activation == "softmax" and len(sums) > 1 and sums[0] > 1:
        total = sums[0]
    return bool((np.abs(sums / total - 1) < _SUM_TOLERANCE).all())


def _class_axis(output: Array, head: Head, inputs: Tensors) -> int | None:
    """None where the output has one value for each item or position."""
    last = output.ndim - 1
    if head.channels is not None:
        if head.channel_axis is not None and output.shape[head.channel_axis] == head.channels:
            axis = head.channel_axis % output.ndim
            if head.channels > 1 or output.ndim > 3:
                return axis
        axes = [axis for axis in range(output.ndim) if output.shape[axis] == head.channels]
        if axes and head.channels > 1:
            return axes[-1]
    if any(_is_map(output, image) for image in inputs.values()):
        return 1 if output.ndim > 3 else None
    if output.ndim == 1 and any(each.ndim > 1 and len(each) == len(output) for each in inputs.values()):
        return None
    return last


def _is_map(output: Array, image: Array) -> bool:
    """Whether the input is an image with its channels first, and the output has its proportions."""
    if image.ndim < 4 or output.ndim not in (image.ndim, image.ndim - 1) or family(image.dtype) == "text":
        return False
    if image.shape[1] >= image.shape[-1] or (output.ndim < image.ndim and image.shape[1] > _MAX_IMAGE_CHANNELS):
        return False
    return bool(output.shape[-2] * image.shape[-1] == output.shape[-1] * image.shape[-2])
