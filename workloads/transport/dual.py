"""The entropic dual, in units of eta, evaluated by a float32 engine to well beyond float32's own precision.

A point is `x = (alpha, beta)`, its plan is `exp(alpha[i] + beta[j] - cost[i, j])`, and the function to minimise is
`sum(plan) - alpha.a - beta.b`. The duals grow to 1/eta, where float32 would lose the digits that matter. So a recent
point, the anchor, is folded into the cost in float64, and the engine sees only the step away from it. The anchor's plan
is the stabilised kernel of Schmitzer (2019), and is renewed once the duals have moved far.

That leaves float32's rounding of the sums themselves, about 1e-7 of the marginals' norm. So near the optimum the
anchor's sums are taken once in float64, and the engine gives only their change: it is handed the step magnified, and
its answer is scaled back, which shrinks its rounding error by as much. Should even that stall, which it can where long
steps barely change the plan, the steps too long to magnify are evaluated in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from workloads.protocol import Array, Runner
from workloads.transport.blocks import map_blocks
from workloads.transport.instance import Instance

# NumPy's exp is slower near underflow, and nothing so small can change a sum.
_MIN_EXPONENT = -500.0
# Within a step, an entry raised to this floor stays negligible, and its products stay clear of slow subnormal numbers.
_MIN_KERNEL_EXPONENT, _MAX_STEP = -68.0, 16.0
_MAX_ENGINE_STEP = 24.0
# A smaller sum may consist of floored entries, so a smaller mass is raised until the solve is over.
_MIN_SUM, _MIN_MASS = 1e-21, 1e-19
# Short enough for the sums to change linearly, and long enough for float32 to resolve the change.
_MAGNIFIED_STEP = 1e-3
_ROUNDING_FLOOR = 1e-6  # The gradient's norm, as a share of the marginals'.
_BRISK_FALL = 100
_STALLED_FOLDS = 3
_USEFUL_GAIN = 10


class Point(NamedTuple):
    """Dual variables, with their plan's row and column sums."""

    x: Array
    sums: Array
    gradient: Array
    norm: float


def floored_exp(exponents: Array, floor: float = _MIN_EXPONENT) -> Array:
    """In place."""
    with np.errstate(over="ignore"):
        np.exp(np.maximum(exponents, floor, out=exponents), out=exponents)
    return exponents


def kernel_of(cost: Array) -> Array:
    return floored_exp(-cost, _MIN_KERNEL_EXPONENT)


class Dual:
    """The function to minimise. The engine's `matrix` is the anchor's plan (`kernel`), or minus its log (`cost`)."""

    def __init__(self, instance: Instance, engine: Runner, matrix_name: str) -> None:
        low, high = instance.cost_bounds
        # What all costs share changes no plan, and would take digits from the duals.
        self.cost, self.eta = instance.cost - low if abs(low) > high - low else instance.cost, instance.eta
        self.rows, self.columns = self.cost.shape
        self._given = np.concatenate([instance.a, instance.b])
        self.marginals = np.maximum(self._given, _MIN_MASS)
        self.scale = float(np.linalg.norm(self.marginals))
        self.matrix = np.empty(self.cost.shape, np.float32)
        self._engine, self._matrix_name = engine, matrix_name
        self._sides = (slice(0, self.rows), slice(self.rows, None))
        self._anchor = np.zeros(self.rows + self.columns)
        self._anchor_sums: tuple[Array, Array] | None = None
        self._min_norm, self._stalls = np.inf, 0

    def start(self, eta: float, beta: Array) -> Point:
        """Begin again at this eta, with one Sinkhorn step for alpha."""
        self.eta, self._min_norm, self._stalls = eta, np.inf, 0
        x = np.concatenate([np.log(self.marginals[: self.rows]), beta])
        return self.sinkhorn_step(self.fold(x, levelled=True), 0)

    def fold(self, x: Array, exactly: bool = False, levelled: bool = False) -> Point:
        """Make `x` the anchor. `exactly` takes its sums in float64; `levelled` moves each row's peak to its mass."""

        def fill(rows: slice) -> None:
            exponents = self._exponents(x, rows)
            if levelled:
                excess = exponents.max(1) - x[rows]
                exponents -= excess[:, None]
                x[rows] -= excess
            self.matrix[rows] = exponents
            if self._matrix_name == "kernel":
                floored_exp(self.matrix[rows], _MIN_KERNEL_EXPONENT)
            else:
                self.matrix[rows] *= -1

        list(map_blocks(fill, self.rows, self.columns))
        self._anchor, self._anchor_sums = x, None
        rounded = self.at(x)
        if not exactly:
            return rounded
        exact = self.exactly_at(x)
        self._anchor_sums = (exact.sums, rounded.sums)
        self._stalls += self._min_norm <= exact.norm
        self._min_norm = min(self._min_norm, exact.norm)
        return exact

    def refreshed(self, point: Point, earlier_norm: float = math.inf) -> Point:
        """The same point, made the anchor if it has moved far, or if rounding may have slowed the norm's fall."""
        distance = np.abs(self._step(point.x)).max()
        noise = _ROUNDING_FLOOR * self.scale * (1 + distance)
        if self._anchor_sums is not None and point.norm < earlier_norm / 2:
            noise *= min(1.0, distance / _MAGNIFIED_STEP)
        if earlier_norm / _BRISK_FALL < point.norm < noise:
            return self.fold(point.x, exactly=True)
        return self.fold(point.x) if distance > _MAX_STEP else point

    def at(self, x: Array) -> Point:
        step = self._step(x)
        if self._anchor_sums is None:
            return self._point(x, self._sums(step))
        exact, rounded = self._anchor_sums
        gain = max(1.0, _MAGNIFIED_STEP / (float(np.abs(step).max()) or 1.0))
        if gain < _USEFUL_GAIN and self._stalls >= _STALLED_FOLDS:
            return self.exactly_at(x)
        return self._point(x, exact + (self._sums(gain * step) - rounded) / gain)

    def anywhere(self, x: Array) -> Point:
        """Beyond the engine's reach, its floored entries would raise a wall where the function is still falling."""
        return self.exactly_at(x) if np.abs(self._step(x)).max() > _MAX_ENGINE_STEP else self.at(x)

    def exactly_at(self, x: Array, plan: Array | None = None) -> Point:
        """In float64, keeping the plan if there is a place for it."""
        sums = np.zeros(len(x))

        def add_up(rows: slice) -> Array:
            block = floored_exp(self._exponents(x, rows, None if plan is None else plan[rows]))
            sums[rows] = block.sum(1)
            return np.asarray(block.sum(0))

        sums[self.rows :] = sum(map_blocks(add_up, self.rows, self.columns))
        return self._point(x, sums)

    def with_given_masses(self, x: Array) -> Array:
        return np.asarray(x + np.log(self._given / self.marginals))

    def entries(self, x: Array, rows: Array, columns: Array) -> Array:
        return floored_exp(x[rows] + x[self.rows + columns] - self.cost[rows, columns] / self.eta)

    def scaled_plan(self, x: Array, factors: Array) -> Callable[[slice], Array]:
        """Gives rows of the plan in float32, times a factor for each row and column."""
        across, down = np.split((np.exp(self._step(x)) * factors).astype(np.float32), [self.rows])

        def part(rows: slice) -> Array:
            block: Array = (self.matrix[rows] if self._matrix_name == "kernel" else kernel_of(self.matrix[rows])) * down
            block *= across[rows, None]
            return block

        return part

    def rise(self, start: Point, end: Point) -> float:
        """How much higher the function is at `end`."""
        step = end.x - start.x
        if np.abs(step).max() < 0.1:
            # So near, the difference of the sums is mostly rounding error, and the function all but quadratic.
            return float((start.gradient + end.gradient) @ step / 2)
        return float(end.sums[: self.rows].sum() - start.sums[: self.rows].sum() - step @ self.marginals)

    def sinkhorn_step(self, point: Point, side: int) -> Point:
        """Match the rows' marginals (side 0) or the columns' (side 1)."""
        part = self._sides[side]
        sums, x = point.sums[part], point.x.copy()
        trusted = np.isfinite(sums) & (sums > _MIN_SUM)
        log_sums = np.log(sums, where=trusted, out=np.zeros(len(sums)))
        for line in np.flatnonzero(~trusted):
            exponents = x[self._sides[1 - side]] - (self.cost[:, line] if side else self.cost[line]) / self.eta
            peak = exponents.max()
            log_sums[line] = x[part][line] + peak + np.log(floored_exp(exponents - peak).sum())
        x[part] += np.log(self.marginals[part]) - log_sums
        return self.fold(x) if np.abs(self._step(x)).max() > _MAX_STEP else self.at(x)

    def _step(self, x: Array) -> Array:
        """From the anchor, less the shift from beta to alpha that changes no plan."""
        step = x - self._anchor
        alpha, beta = (step[side] for side in self._sides)
        shift = (max(alpha.max(), -beta.min()) + min(alpha.min(), -beta.max())) / 2
        return np.concatenate([alpha - shift, beta + shift])

    def _exponents(self, x: Array, rows: slice, out: Array | None = None) -> Array:
        exponents: Array = np.multiply(self.cost[rows], -1 / self.eta, out=out)
        exponents += x[self.rows :]
        exponents += x[rows, None]
        return exponents

    def _sums(self, step: Array) -> Array:
        step = step.astype(np.float32)
        outputs = self._engine({self._matrix_name: self.matrix, "alpha": step[: self.rows], "beta": step[self.rows :]})
        across, down = (outputs[name].astype(np.float64) for name in ("row_sums", "column_sums"))
        # Totals that differ by rounding would give a slope along the one direction without curvature.
        total = float(down.sum())
        if 0 < total < math.inf and math.isclose(across.sum(), total, rel_tol=1e-4):
            down *= across.sum() / total
        return np.concatenate([across, down])

    def _point(self, x: Array, sums: Array) -> Point:
        gradient = sums - self.marginals
        return Point(x, sums, gradient, float(np.linalg.norm(gradient)))
