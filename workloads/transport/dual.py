"""The entropic dual, in units of eta, evaluated by a float32 engine to well beyond float32's own precision.

A point is `x = (alpha, beta)`, its plan is `exp(alpha[i] + beta[j] - cost[i, j])`, and the function to minimise is
`sum(plan) - alpha.a - beta.b`. The duals grow to 1/eta, where float32 would lose the digits that matter. So a recent
point, the anchor, is folded into the cost in float64, and the engine sees only the step away from it.
"""

from typing import NamedTuple

import numpy as np

from workloads.protocol import Array, Engine, Tensors
from workloads.transport.instance import Instance

# Below this, a float32 sum has lost digits to underflow.
_SMALLEST_SUM = 1e-30
# NumPy's exp is many times slower where it underflows, and nothing so small can change a sum.
_LEAST_EXPONENT = -600.0
_FARTHEST_STEP = 20.0


class Point(NamedTuple):
    x: Array
    sums: Array
    gradient: Array

    @property
    def norm(self) -> float:
        return float(np.linalg.norm(self.gradient))


def exact_sums(inputs: Tensors) -> Tensors:
    """What the engine computes, in float64."""
    plan = _exp(inputs["beta"].astype(np.float64) - inputs["cost"] + inputs["alpha"][:, None])
    return {"row_sums": plan.sum(1), "column_sums": plan.sum(0)}


def _exp(exponents: Array) -> Array:
    with np.errstate(over="ignore"):
        np.exp(np.maximum(exponents, _LEAST_EXPONENT, out=exponents), out=exponents)
    return exponents


class Dual:
    def __init__(self, instance: Instance, engine: Engine) -> None:
        self.cost = instance.cost / instance.eta
        self.rows, self.columns = self.cost.shape
        self.marginals = np.concatenate([instance.a, instance.b])
        self.engine_calls = 0
        self.float64_calls = 0
        self.in_float64 = False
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
        return self.at(x)

    def has_drifted(self, x: Array) -> bool:
        return bool(np.abs(x - self._anchor).max() > _FARTHEST_STEP)

    def at(self, x: Array) -> Point:
        if self.in_float64:
            return self.exactly_at(x)
        self.engine_calls += 1
        step = (x - self._anchor).astype(np.float32)
        return self._point(x, self._engine(self._inputs(self.folded, step)))

    def exactly_at(self, x: Array) -> Point:
        self.float64_calls += 1
        return self._point(x, exact_sums(self._inputs(self.cost, x)))

    def plan(self, x: Array) -> Array:
        return _exp(x[self.rows :] - self.cost + x[: self.rows, None])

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
        if not (np.isfinite(sums).all() and sums.min() > _SMALLEST_SUM):
            return self.at(self._exact_step(x, side))
        x[part] += np.log(self.marginals[part] / sums)
        return self.at(x)

    def _exact_step(self, x: Array, side: int) -> Array:
        exponents = x[self.rows :] - self.cost if side == 0 else x[: self.rows] - self.cost.T
        peaks = exponents.max(1)
        exponents -= peaks[:, None]
        x[self._sides[side]] = np.log(self.marginals[self._sides[side]]) - peaks - np.log(_exp(exponents).sum(1))
        return x

    def _inputs(self, cost: Array, x: Array) -> Tensors:
        return {"cost": cost, "alpha": x[: self.rows], "beta": x[self.rows :]}

    def _point(self, x: Array, outputs: Tensors) -> Point:
        sums = np.concatenate([outputs["row_sums"], outputs["column_sums"]], dtype=np.float64)
        return Point(x, sums, sums - self.marginals)
