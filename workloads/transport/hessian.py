"""A stand-in for the dual's Hessian: sparse, with the largest entries of the plan, plus low rank from recent steps."""

from collections import deque

import numpy as np
import qdldl
from scipy import sparse

from workloads.protocol import Array
from workloads.transport.blocks import map_blocks
from workloads.transport.dual import Dual, Point

_MIN_COUPLING = 1e-6
_SAMPLED_ROWS = 64
# Raising alpha and lowering beta alike changes nothing, so the whole Hessian is singular without a margin.
_DIAGONAL_MARGIN = 1 + 1e-6
# Far from the optimum, these keep a step short along whatever the plan barely links: for each line, and overall.
_LINE_DAMPING, _DAMPING = 0.1, 0.01
_MAX_PAIRS = 20
# A step of 1 changes an entry of the Hessian by a factor of e, so a longer one makes all that was learnt stale.
_MAX_REMEMBERED_STEP = 1.0


class SparseHessian:
    """One choice of entries. Their ordering and symbolic factorisation are worked out once, then reused."""

    def __init__(self, dual: Dual, point: Point, max_entries: int) -> None:
        self._dual = dual
        self._rows, self._columns = np.divmod(_strongest(dual, point, max_entries), dual.columns)
        diagonal = np.arange(dual.rows + dual.columns)
        places = (np.concatenate([diagonal, self._rows]), np.concatenate([diagonal, self._columns + dual.rows]))
        # Numbering the entries shows where the compressed format puts each.
        self._matrix = sparse.csc_matrix((np.arange(1.0, len(places[0]) + 1), places))
        self._order = self._matrix.data.astype(np.intp) - 1
        self._factors: qdldl.Solver | None = None

    def factorise(self, point: Point) -> None:
        dual = self._dual
        plan = dual.entries(point.x, self._rows, self._columns)
        kept = sum(np.bincount(ends, plan, len(point.sums)) for ends in (self._rows, self._columns + dual.rows))
        remoteness = min(1.0, point.norm / dual.scale)
        damping = _LINE_DAMPING * np.abs(point.gradient) + _DAMPING * remoteness * dual.marginals
        diagonal = np.maximum(point.sums, kept) * _DIAGONAL_MARGIN + damping
        self._matrix.data = np.concatenate([diagonal, plan])[self._order]
        if self._factors is None:
            self._factors = qdldl.Solver(self._matrix, upper=True)
        else:
            self._factors.update(self._matrix, upper=True)

    def work(self) -> float:
        """The multiplications in one factorisation."""
        assert self._factors is not None
        return float(np.square(np.diff(self._factors.factors()[0].indptr), dtype=float).sum())

    def solve(self, gradient: Array) -> Array:
        assert self._factors is not None
        return np.asarray(self._factors.solve(gradient))


def _strongest(dual: Dual, point: Point, max_entries: int) -> Array:
    """Flat places of the entries that are largest beside their row's and column's sums.

    A sample of the rows gives a floor that about twice as many pass, which spares sorting the whole plan.
    """
    plan = dual.scaled_plan(point.x, np.maximum(point.sums, dual.marginals) ** -0.5)
    every = max(1, dual.rows // _SAMPLED_ROWS)
    sample = plan(slice(0, dual.rows, every))
    sample = sample[sample > _MIN_COUPLING]
    wanted = 2 * max_entries // every
    floor = np.partition(sample, -wanted)[-wanted] if 0 < wanted < len(sample) else _MIN_COUPLING

    def above_floor(rows: slice) -> tuple[Array, Array]:
        block = plan(rows).ravel()
        found = np.flatnonzero(block > floor)
        return found + rows.start * dual.columns, block[found]

    places, sizes = zip(*map_blocks(above_floor, dual.rows, dual.columns), strict=True)
    return np.concatenate(places)[np.argsort(-np.concatenate(sizes))[:max_entries]]


class Curvature:
    """Limited-memory BFGS (Nocedal, 1980) on top of the sparse Hessian, to make up for the entries left out."""

    def __init__(self) -> None:
        self._pairs: deque[tuple[Array, Array, float]] = deque(maxlen=_MAX_PAIRS)

    def learn(self, start: Point, end: Point) -> None:
        step, change = end.x - start.x, end.gradient - start.gradient
        curvature = float(change @ step)
        if np.abs(step).max() > _MAX_REMEMBERED_STEP:
            self._pairs.clear()
        elif curvature > 1e-6 * (change @ change):
            self._pairs.append((step, change, curvature))

    def direction(self, hessian: SparseHessian, gradient: Array) -> Array:
        rest, shares = gradient.copy(), []
        for step, change, curvature in reversed(self._pairs):
            shares.append(step @ rest / curvature)
            rest -= shares[-1] * change
        solved = hessian.solve(rest)
        for (step, change, curvature), share in zip(self._pairs, reversed(shares), strict=True):
            solved += (share - change @ solved / curvature) * step
        return -solved
