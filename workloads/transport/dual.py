"""The entropic dual, in units of eta, evaluated by a float32 engine to well beyond float32's own precision.

A point is `x = (alpha, beta)`, its plan is `exp(alpha[i] + beta[j] - cost[i, j])`, and the function to minimise is
`sum(plan) - alpha.a - beta.b`. The duals grow to 1/eta, where float32 would lose the digits that matter. So a recent
point, the anchor, is folded into the cost in float64, and the engine sees only the step away from it.

That leaves float32's rounding of the sums themselves, about 2e-8 in the gradient's norm. So near the optimum the
anchor's sums are taken once in float64, and the engine gives only their change: it is handed the step magnified, and
its answer is scaled back, which shrinks its rounding error by as much. Should even that stall, which it can where long
steps barely change the plan, the steps too long to magnify are evaluated in float64.
"""

from typing import NamedTuple

import numpy as np

from workloads.protocol import Array, Runner, Tensors
from workloads.transport.instance import Instance

# Below this, a float32 sum has lost digits to underflow.
_MIN_SUM = 1e-30
# NumPy's exp is many times slower where it underflows, and nothing so small can change a sum.
_MIN_EXPONENT = -600.0
_MAX_STEP = 20.0
_NEAR_OPTIMUM = 1e-5  # The gradient's norm, as a share of the marginals'.
# Short enough for the sums to change linearly, and long enough for float32 to resolve the change.
_MAGNIFIED_STEP = 1e-3
_ROUNDING_FLOOR = 1e-6
_STALLED_FOLDS = 3
_USEFUL_GAIN = 10


class Point(NamedTuple):
    """Dual variables, with their plan's row and column sums."""

    x: Array
    sums: Array
    gradient: Array

    @property
    def norm(self) -> float:
        return float(np.linalg.norm(self.gradient))


def exact_sums(inputs: Tensors) -> Tensors:
    """What the engine computes, in float64."""
    plan = floored_exp(inputs["beta"].astype(np.float64) - inputs["cost"] + inputs["alpha"][:, None])
    return {"row_sums": plan.sum(1), "column_sums": plan.sum(0)}


def floored_exp(exponents: Array) -> Array:
    """In place."""
    with np.errstate(over="ignore"):
        np.exp(np.maximum(exponents, _MIN_EXPONENT, out=exponents), out=exponents)
    return exponents


class Dual:
    """The function to minimise, for one instance."""

    def __init__(self, instance: Instance, engine: Runner) -> None:
        self.cost = instance.cost / instance.eta
        self.rows, self.columns = self.cost.shape
        self.marginals = np.concatenate([instance.a, instance.b])
        self._scale = float(np.linalg.norm(self.marginals))
        self._min_norm, self._stalls = np.inf, 0
        self._anchor_sums: tuple[Array, Array] | None = None
        self._engine = engine
        self._sides = (slice(0, self.rows), slice(self.rows, None))
        self._anchor = np.zeros(self.rows + self.columns)
        self.folded = np.empty(self.cost.shape, np.float32)

    def start(self) -> Point:
        """One Sinkhorn step for alpha, from beta = 0."""
        return self.fold(self._exact_step(np.zeros(self.rows + self.columns), 0))

    def fold(self, x: Array) -> Point:
        """Make `x` the anchor; `folded` is then minus the logarithm of its plan."""
        self._anchor = x
        np.subtract(self.cost - x[self.rows :], x[: self.rows, None], out=self.folded, casting="same_kind")
        self._anchor_sums = None
        rounded = self.at(x)
        if not rounded.norm < _NEAR_OPTIMUM * self._scale:
            return rounded
        exact = self.exactly_at(x)
        self._anchor_sums = (exact.sums, rounded.sums)
        if self._min_norm <= exact.norm < _ROUNDING_FLOOR * self._scale:
            self._stalls += 1
        self._min_norm = min(self._min_norm, exact.norm)
        return exact

    def has_drifted(self, x: Array) -> bool:
        return bool(np.abs(x - self._anchor).max() > _MAX_STEP)

    def at(self, x: Array) -> Point:
        step = x - self._anchor
        if self._anchor_sums is None:
            return self._point(x, self._sums(self._engine, self.folded, step.astype(np.float32)))
        exact, rounded = self._anchor_sums
        gain = max(1.0, _MAGNIFIED_STEP / (float(np.abs(step).max()) or 1.0))
        if gain < _USEFUL_GAIN and self._stalls >= _STALLED_FOLDS:
            return self.exactly_at(x)
        moved = self._sums(self._engine, self.folded, (gain * step).astype(np.float32))
        return self._point(x, exact + (moved - rounded) / gain)

    def exactly_at(self, x: Array) -> Point:
        return self._point(x, self._sums(exact_sums, self.cost, x))

    def plan(self, x: Array) -> Array:
        return floored_exp(x[self.rows :] - self.cost + x[: self.rows, None])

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
        if not (np.isfinite(sums).all() and sums.min() > _MIN_SUM):
            return self.at(self._exact_step(x, side))
        x[part] += np.log(self.marginals[part] / sums)
        return self.at(x)

    def _exact_step(self, x: Array, side: int) -> Array:
        exponents = x[self.rows :] - self.cost if side == 0 else x[: self.rows] - self.cost.T
        peaks = exponents.max(1)
        exponents -= peaks[:, None]
        x[self._sides[side]] = np.log(self.marginals[self._sides[side]]) - peaks - np.log(floored_exp(exponents).sum(1))
        return x

    def _sums(self, engine: Runner, cost: Array, x: Array) -> Array:
        outputs = engine({"cost": cost, "alpha": x[: self.rows], "beta": x[self.rows :]})
        return np.concatenate([outputs["row_sums"], outputs["column_sums"]], dtype=np.float64)

    def _point(self, x: Array, sums: Array) -> Point:
        return Point(x, sums, sums - self.marginals)
