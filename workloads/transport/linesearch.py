"""A search for the strong Wolfe conditions that steers by slopes, which float32 gives better than values."""

import math

import numpy as np

from workloads.protocol import Array
from workloads.transport.dual import Dual, Point

_DECREASE, _FLATTENING = 1e-4, 0.9
_TRIALS = 20
_MAX_FIRST_STEP = 8.0


def line_search(dual: Dual, start: Point, direction: Array) -> Point | None:
    """The point reached, or None if no step goes downhill."""
    first_slope = float(start.gradient @ direction)
    if not first_slope < 0:
        return None
    low, low_slope, high, high_slope = 0.0, first_slope, math.inf, math.inf
    best, length = None, _MAX_FIRST_STEP / max(float(np.ptp(direction[: dual.rows])), _MAX_FIRST_STEP)
    for _ in range(_TRIALS):
        point = dual.anywhere(start.x + length * direction)
        slope = float(point.gradient @ direction) if np.isfinite(point.sums).all() else math.inf
        lower = slope < math.inf and dual.rise(start, point) <= _DECREASE * length * first_slope
        if lower and abs(slope) <= -_FLATTENING * first_slope:
            return point
        if slope < 0:  # The function is convex, so this point is lower, whatever its rounded value says.
            low, low_slope, best = length, slope, point
        else:
            high, high_slope = length, slope
        if high == math.inf:
            length *= 2
        else:
            share = -low_slope / (high_slope - low_slope)
            length = low + (high - low) * min(max(share, 0.25), 0.75)
    return best
