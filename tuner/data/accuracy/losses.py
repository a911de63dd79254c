"""The elementwise losses between two tensors of one shape, in double precision and in little memory."""

import math
from dataclasses import dataclass

import numpy as np

from tuner.data.accuracy.table import ELEMENTWISE
from tuner.data.elements import Array, family

DEFAULT_TOLERANCE = 1e-5
_CHUNK = 1 << 15
_SAFE_TO_SQUARE = 1e100


def measure(
    actual: Array, reference: Array, atol: float = DEFAULT_TOLERANCE, rtol: float = DEFAULT_TOLERANCE
) -> dict[str, float] | None:
    """Every loss, or None where `actual` has a NaN or an infinity that the reference lacks at that place."""
    with np.errstate(all="ignore"):
        if actual.dtype == reference.dtype and np.array_equal(actual, reference):
            return dict.fromkeys(ELEMENTWISE, 0.0)
        actual, reference = _as_real(actual, reference)
        sums = Sums(atol, rtol, _scale(reference))
        for start in range(0, actual.size, _CHUNK):
            if not sums.add(actual[start : start + _CHUNK], reference[start : start + _CHUNK]):
                return None
    return sums.losses(actual.size)


def _as_real(actual: Array, reference: Array) -> tuple[Array, Array]:
    """Flat real numbers. A complex number counts as two, and a string as 1 where it matches and 0 where not."""
    families = {family(actual.dtype), family(reference.dtype)}
    actual, reference = actual.reshape(-1), reference.reshape(-1)
    if "text" in families:
        return actual.astype(object) == reference.astype(object), np.ones(reference.size, bool)
    if "complex" in families:
        return actual.astype(np.complex128).view(np.float64), reference.astype(np.complex128).view(np.float64)
    return actual, reference


def _scale(reference: Array) -> float:
    """A power of two that keeps the squares of extreme doubles from overflowing or vanishing."""
    if reference.dtype != np.float64:
        return 1.0
    largest = float(np.max(np.abs(reference), initial=0, where=np.isfinite(reference)))
    if largest == 0 or 1 / _SAFE_TO_SQUARE < largest < _SAFE_TO_SQUARE:
        return 1.0
    return math.ldexp(1, min(-math.frexp(largest)[1], 1000))


def _dot(left: Array, right: Array) -> float:
    # Not BLAS, whose threads would still be spinning when the engine is timed.
    return float(np.einsum("i,i->", left, right))


def _integer_distance(actual: Array, reference: Array) -> Array:
    """Exact beyond 2**53, where the doubles of two different integers can be equal."""
    gap = actual.astype(np.uint64) - reference.astype(np.uint64)
    distance: Array = np.where(actual >= reference, gap, -gap).astype(np.float64)
    return distance


@dataclass
class Sums:
    """The running totals from which every loss follows."""

    atol: float
    rtol: float
    scale: float
    outside: int = 0
    unmatched: int = 0
    """Finite elements whose reference is not."""
    total: float = 0.0
    largest: float = 0.0
    error_squared: float = 0.0
    actual_squared: float = 0.0
    reference_squared: float = 0.0
    product: float = 0.0

    def add(self, actual: Array, reference: Array) -> bool:
        a, r = actual.astype(np.float64), reference.astype(np.float64)
        are_integers = actual.dtype.kind in "iu" and reference.dtype.kind in "iu"
        distance = _integer_distance(actual, reference) if are_integers else np.abs(a - r)
        if not math.isfinite(distance.max()):
            same = (a == r) | (np.isnan(a) & np.isnan(r))
            if not (np.isfinite(a) | same).all():
                return False
            special = ~np.isfinite(r)
            self.unmatched += int(np.count_nonzero(special & ~same))
            a[special] = r[special] = distance[special] = 0
        self.outside += int(np.count_nonzero(distance > self.atol + self.rtol * np.abs(r)))
        self.total += float(distance.sum())
        self.largest = max(self.largest, float(distance.max()))
        if self.scale != 1:
            a, r, distance = a * self.scale, r * self.scale, distance * self.scale
        self.error_squared += _dot(distance, distance)
        self.actual_squared += _dot(a, a)
        self.reference_squared += _dot(r, r)
        self.product += _dot(a, r)
        return True

    def losses(self, count: int) -> dict[str, float]:
        if self.unmatched:
            return dict.fromkeys(ELEMENTWISE, math.inf) | {"l0": (self.outside + self.unmatched) / count}
        if not self.largest:
            return dict.fromkeys(ELEMENTWISE, 0.0)
        return {
            "l0": self.outside / count,
            "l1": self.total / count,
            "l2": self.error_squared / count / self.scale / self.scale,
            "lInf": self.largest,
            "cos": self._cosine_distance(),
            "relL2": math.sqrt(self.error_squared / self.reference_squared) if self.reference_squared else math.inf,
        }

    def _cosine_distance(self) -> float:
        actual, reference = math.sqrt(self.actual_squared), math.sqrt(self.reference_squared)
        if not 0 < actual * reference < math.inf:
            return 1.0
        if self.error_squared < self.reference_squared / 4:
            # The same quantity by the law of cosines, which keeps its digits where the tensors are close.
            return max(0.0, (self.error_squared - (actual - reference) ** 2) / (2 * actual * reference))
        return min(2.0, max(0.0, 1 - self.product / (actual * reference)))
