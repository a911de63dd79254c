"""A sparse stand-in for the dual's Hessian: its exact diagonal, and the largest entries of the plan."""

import numpy as np
import qdldl
from scipy import sparse

from workloads.protocol import Array
from workloads.transport.dual import Dual, Point, floored_exp

_MAX_SHIFT = 1e-3
# Raising alpha and lowering beta alike changes nothing, so the whole Hessian is singular without a margin.
_DIAGONAL_MARGIN = 1 + 1e-6


class SparseHessian:
    """One choice of entries. Their ordering and symbolic factorisation are worked out once, then reused."""

    def __init__(self, dual: Dual, entries: int, shift_scale: float) -> None:
        """`dual` must be folded at the point whose plan decides the entries."""
        self._dual, self._shift_scale = dual, shift_scale
        flat = dual.folded.ravel()
        kept = np.argpartition(flat, entries)[:entries] if entries < flat.size else np.arange(flat.size)
        self._rows, columns = np.divmod(kept, dual.columns)
        self._costs, self._columns = dual.cost[self._rows, columns], columns + dual.rows
        diagonal = np.arange(dual.rows + dual.columns)
        places = (np.concatenate([diagonal, self._rows]), np.concatenate([diagonal, self._columns]))
        # Numbering the entries shows where the compressed format puts each.
        self._matrix = sparse.csc_matrix((np.arange(1.0, len(places[0]) + 1), places))
        self._order = self._matrix.data.astype(np.intp) - 1
        self._factors: qdldl.Solver | None = None

    def factorise(self, point: Point) -> None:
        plan = floored_exp(point.x[self._rows] + point.x[self._columns] - self._costs)
        kept = sum(np.bincount(ends, plan, len(point.sums)) for ends in (self._rows, self._columns))
        diagonal = np.maximum(point.sums, kept) * _DIAGONAL_MARGIN + min(point.norm, _MAX_SHIFT) * self._shift_scale
        self._matrix.data = np.concatenate([diagonal, plan])[self._order]
        if self._factors is None:
            self._factors = qdldl.Solver(self._matrix, upper=True)
        else:
            self._factors.update(self._matrix, upper=True)

    def direction(self, point: Point, previous: Point | None) -> Array:
        """A Newton step, with one BFGS update from the last step to make up for the entries left out."""
        assert self._factors is not None
        newton: Array = self._factors.solve(point.gradient)
        if previous is None:
            return -newton
        step, change = point.x - previous.x, point.gradient - previous.gradient
        curvature = change @ step
        if curvature <= 1e-6 * (change @ change):
            return -newton
        solved = self._factors.solve(change)
        along = step @ point.gradient / curvature
        length = (1 + change @ solved / curvature) * along - change @ newton / curvature
        return np.asarray(-(newton + length * step - along * solved))
