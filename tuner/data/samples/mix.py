"""The few samples whose weighted times estimate the mean time of them all. It follows from shapes alone."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tuner.core.shapes import Shapes
from tuner.data.elements import Array

MAX_MIX = 6
"""Every reading runs each sample of the mix, so more would slow the search for little gain."""
_HALF = 0.5 - 1e-9
"""Weights that should sum to a half may fall just short of it."""


def traffic_mix(samples: Mapping[int, Shapes]) -> tuple[tuple[int, float], ...]:
    """Stratified sampling: each group of like sizes is stood for by the member nearest its mean.

    Time is close to linear in the inputs' sizes within a group. The group whose sizes vary most is split in two until
    there are enough, so a few long prefills are not lost among many decode steps. The most typical entry comes first.
    """
    by_shape: dict[tuple[object, ...], list[int]] = {}
    for index, shapes in samples.items():
        by_shape.setdefault(tuple(shapes.values()), []).append(index)
    firsts = [indices[0] for indices in by_shape.values()]
    weights = np.array([len(indices) for indices in by_shape.values()]) / len(samples)
    return _stand_ins(samples, firsts, weights, MAX_MIX)


def thinned_mix(
    mix: Sequence[tuple[int, float]], samples: Mapping[int, Shapes], most: int
) -> tuple[tuple[int, float], ...]:
    """The same traffic in at most so many samples, for when time is short."""
    if len(mix) <= most:
        return tuple(mix)
    return _stand_ins(samples, [index for index, _ in mix], np.array([weight for _, weight in mix]), most)


def _stand_ins(
    samples: Mapping[int, Shapes], firsts: list[int], weights: Array, most: int
) -> tuple[tuple[int, float], ...]:
    """`firsts` has a sample of each shape, and `weights` has each one's share of the traffic."""
    sizes = _relative_sizes([samples[index] for index in firsts], weights)
    if len(firsts) <= most:
        groups = list(np.arange(len(firsts))[:, None])
    else:
        groups = _strata(sizes, weights, most)
    entries = []
    for group in groups:
        nearest = int(group[np.argmin(_distances(sizes[group], weights[group]))])
        entries.append((sizes[nearest].sum(), nearest, float(weights[group].sum())))
    smallest_first = [(firsts[member], weight) for _, member, weight in sorted(entries)]
    shares_so_far = np.cumsum([weight for _, weight in smallest_first])
    typical = smallest_first.pop(int(np.searchsorted(shares_so_far, _HALF)))
    return (typical, *smallest_first)


def _relative_sizes(samples: list[Shapes], weights: Array) -> Array:
    """Each input's size over its mean. Inputs that grow together, such as a cache's layers, count once."""
    rows = []
    for shapes in samples:
        row = [abs(math.prod(shape)) for shape in shapes.values()]
        rows.append(row or [1])
    sizes = np.array(rows, np.float64)
    means = np.einsum("i,ij->j", weights, sizes)
    return np.unique(np.round(sizes / np.where(means > 0, means, 1), 9), axis=1)


def _distances(sizes: Array, weights: Array) -> Array:
    squares: Array = ((sizes - np.average(sizes, axis=0, weights=weights)) ** 2).sum(axis=1)
    return squares


def _strata(sizes: Array, weights: Array, most: int) -> list[Array]:
    groups = [np.arange(len(sizes))]
    while len(groups) < most:
        splits = [_best_split(sizes, weights, group) for group in groups]
        gains = [gain for gain, _ in splits]
        best = gains.index(max(gains))
        if gains[best] <= 0:
            break
        groups[best : best + 1] = splits[best][1]
    return groups


def _best_split(sizes: Array, weights: Array, group: Array) -> tuple[float, list[Array]]:
    """The cut along one input's size that removes most variance, and how much that is."""
    best: tuple[float, list[Array]] = 0.0, [group]
    if len(group) < 2:
        return best
    for column in range(sizes.shape[1]):
        order = group[np.argsort(sizes[group, column], kind="stable")]
        centred = sizes[order] - np.average(sizes[order], axis=0, weights=weights[order])
        below = np.cumsum(weights[order])
        sums = (np.cumsum(centred * weights[order, None], axis=0) ** 2).sum(axis=1)
        above = below[-1] - below[:-1]
        is_between_sizes = np.diff(sizes[order, column]) > 0
        gains = sums[:-1] * (1 / below[:-1] + 1 / above) * is_between_sizes
        if gains.max() > best[0]:
            best = float(gains.max()), np.split(order, [int(gains.argmax()) + 1])
    return best
