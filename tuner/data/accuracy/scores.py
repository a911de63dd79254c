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
"""Three colours and transparency or depth."""


def find_scores(references: Sequence[Array], head: Head, inputs: Tensors) -> Scores | None:
    first = references[0]
    if not first.ndim or are_sorted(references, head):
        return None
    axis = _class_axis(first, head, inputs)
    low, high = _range(references)
    may_be_bounded = head.activation not in ("linear", "normalisation") and low >= 0
    if may_be_bounded and head.activation != "sigmoid":
        summed = _axis_that_sums_to_one(references, axis, head)
        if summed is not None:
            return Scores("probabilities", summed)
    if head.activation == "log-softmax":
        exponentials = [np.exp(reference.astype(np.float32)) for reference in references]
        summed = _axis_that_sums_to_one(exponentials, axis, head)
        if summed is not None:
            return Scores("logits", summed)
    # A part of a softmax, such as the positive class alone, is also probabilities that need not sum to 1.
    if head.activation in ("sigmoid", "softmax"):
        if low < 0 or high > 1:
            return None
        return Scores("sigmoids", axis)
    values = sum(reference.size for reference in references)
    if may_be_bounded and 0 < high <= 1 and values >= _MIN_VALUES:
        return Scores("sigmoids", axis)
    if axis is None or first.shape[axis] < 2:
        return None
    return Scores("logits", axis)


def _axis_that_sums_to_one(references: Sequence[Array], likeliest: int | None, head: Head) -> int | None:
    last_first = range(references[0].ndim - 1, 0, -1)
    for axis in (likeliest, *last_first):
        if axis is not None and _sum_to_one(references, axis, head):
            return axis
    return None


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
    axis = _channel_axis(output, head)
    if axis is not None:
        return axis
    if any(_is_map(output, image) for image in inputs.values()):
        return 1 if output.ndim > 3 else None
    batch_sizes = {len(array) for array in inputs.values() if array.ndim > 1}
    if output.ndim == 1 and len(output) in batch_sizes:
        return None
    return output.ndim - 1


def _channel_axis(output: Array, head: Head) -> int | None:
    """Where the channels of the last convolution or product lie: as the graph shows, else by their number."""
    if head.channels is None:
        return None
    if head.channel_axis is not None and output.shape[head.channel_axis] == head.channels:
        is_map = output.ndim > 3
        if head.channels > 1 or is_map:
            return head.channel_axis % output.ndim
    if head.channels == 1:
        return None
    axes = [axis for axis, size in enumerate(output.shape) if size == head.channels]
    return max(axes, default=None)


def _is_map(output: Array, image: Array) -> bool:
    """Whether the input is an image with its channels first, and the output has its proportions."""
    if image.ndim < 4 or family(image.dtype) == "text":
        return False
    channels = image.shape[1]
    if channels >= image.shape[-1]:
        return False
    has_channels = output.ndim == image.ndim
    has_only_pixels = output.ndim == image.ndim - 1 and channels <= _MAX_IMAGE_CHANNELS
    if not (has_channels or has_only_pixels):
        return False
    return bool(output.shape[-2] * image.shape[-1] == output.shape[-1] * image.shape[-2])
