"""The parts of an output that are judged apart, and the usual size of each."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tuner.data.accuracy.layout import Level, Split
from tuner.data.elements import Array

_LOUDER = 10
"""Values that are this many times as large as all others weigh a hundred times as much in cos and relL2."""
_DOMINANT_OFFSET = 4
"""In standard deviations. Such an offset makes cos 17 times smaller. Images and ReLUs have about 2."""
_MIN_VALUES = 8
"""Fewer values may be small, or close together, by chance."""
_NARROW_AXIS = 16
"""Along a longer axis, a few quiet places are rarely used features and not things of their own."""
_MAX_SPLIT_AXIS = 4096
_MAX_LEVEL_VALUES = 1 << 16


def level_of(references: Sequence[Array]) -> Level:
    values = np.concatenate([_some_finite_values(reference) for reference in references])
    if not values.size:
        return Level()
    mean, deviation = float(values.mean()), float(values.std())
    if values.size >= _MIN_VALUES and 0 < _DOMINANT_OFFSET * deviation < abs(mean):
        return Level(mean, deviation * deviation)
    is_probability = bool(values.min() >= 0 and values.max() <= 1)
    return Level(0.0, mean * mean + deviation * deviation, is_probability)


def _some_finite_values(array: Array) -> Array:
    # An odd step does not keep to one column of a table whose width is a power of two.
    step = array.size // _MAX_LEVEL_VALUES | 1
    values = array.reshape(-1)[::step].astype(np.float64)
    finite: Array = values[np.isfinite(values)]
    return finite


def find_splits(references: Sequence[Array], joins: Sequence[Split]) -> tuple[Split, ...]:
    """The parts that the graph joined, and along the other axes those whose values are of another size."""
    first = references[0]
    joined = {split.axis: split for split in joins}
    splits = []
    for axis, size in enumerate(first.shape):
        if not all(each.ndim == first.ndim and each.shape[axis] == size for each in references):
            continue
        split = joined.get(axis)
        if split is None or len(split.part_of) != size:
            split = _split_by_offsets(references, axis) or _split_by_size(references, axis)
        if split is not None:
            splits.append(_with_levels(split, references))
    return tuple(splits)


def _split_by_offsets(references: Sequence[Array], axis: int) -> Split | None:
    """A row of a few quantities, such as a temperature and a pressure, of which each may have its own offset."""
    first = references[0]
    size = first.shape[axis]
    if first.ndim < 2 or axis != first.ndim - 1 or not 1 < size < _NARROW_AXIS:
        return None
    for column in range(size):
        if level_of([reference[..., column] for reference in references]).offset:
            return Split(axis, tuple(range(size)))
    return None


def _split_by_size(references: Sequence[Array], axis: int) -> Split | None:
    size = references[0].shape[axis]
    is_batch = axis == 0 and references[0].ndim > 1
    if is_batch or not 1 < size <= _MAX_SPLIT_AXIS:
        return None
    if sum(each.size for each in references) < _MIN_VALUES * size:
        return None
    energies = np.zeros(size)
    for reference in references:
        rows = np.moveaxis(reference, axis, 0).reshape(size, reference.size // size)
        rows = np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0)
        energies += np.einsum("ij,ij->i", rows, rows)
    loudest_first = np.argsort(-energies)
    ranked = energies[loudest_first]
    is_gap = (ranked[:-1] > _LOUDER**2 * ranked[1:]) & (ranked[1:] > 0)
    if size >= _NARROW_AXIS:
        is_gap[size // 2 :] = False
    if not is_gap.any():
        return None
    part_of = np.zeros(size, int)
    part_of[loudest_first[1:]] = np.cumsum(is_gap)
    return Split(axis, tuple(part_of.tolist()))


def _with_levels(split: Split, references: Sequence[Array]) -> Split:
    levels = []
    for part in range(max(split.part_of) + 1):
        levels.append(level_of([take_part(reference, split, part) for reference in references]))
    return replace(split, levels=tuple(levels))


def take_part(array: Array, split: Split, part: int) -> Array:
    return np.compress(np.equal(split.part_of, part), array, split.axis)
