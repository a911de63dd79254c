"""Scales for the page's charts. Each places a value from 0 to 100, and names a few round values."""

import math
from collections.abc import Iterable

Ticks = list[tuple[float, str]]
_MAX_TICKS = 5
_DECADES_BELOW_EPSILON = 4


class LinearAxis:
    """Even steps of 1, 2 or 5 times a power of ten."""

    def __init__(self, low: float, high: float, unit: str = "", least_step: float = 0.0) -> None:
        rough = max((high - low) / _MAX_TICKS, least_step, abs(high) * 1e-3)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(size * power for size in (1, 2, 5, 10) if size * power >= rough)
        first = math.floor(low / step + 1e-9)
        last = max(math.ceil(high / step - 1e-9), first + 1)
        self._low, self._high = first * step, last * step
        self.ticks: Ticks = [(self.place(at * step), f"{at * step:,.6g}{unit}") for at in range(first, last + 1)]

    def place(self, value: float) -> float:
        return 100 * (value - self._low) / (self._high - self._low)


class LossAxis:
    """Logarithmic, with a place apart on the left for next to nothing, and one on the right for infinity and NaN."""

    _ZERO, _UNBOUNDED, _APART = 4.0, 96.0, 20.0

    def __init__(self, losses: Iterable[float], epsilon: float) -> None:
        losses = [*losses, epsilon]
        # Rounding errors of 1e-13 would take most of the width from the losses that decide anything.
        scale = min(epsilon, max((loss for loss in losses if loss < math.inf), default=0.0))
        least = math.floor(math.log10(scale)) - _DECADES_BELOW_EPSILON if scale > 0 else -400
        self._negligible = 10.0**least
        powers = [math.log10(loss) for loss in losses if self._negligible < loss < math.inf]
        small = [loss for loss in losses if loss <= self._negligible]
        has_zero, zero = bool(small), f"≤{_decade(least)}" if any(loss > 0 for loss in small) else "0"
        has_unbounded = not all(loss < math.inf for loss in losses)
        self._start = self._APART if has_zero else 0.0
        self._end = 100 - self._APART if has_unbounded else 100.0
        low = math.floor(min(powers, default=0))
        high = math.ceil(max(powers, default=0) + 0.05)
        self._low, self._high = low, high
        step = math.ceil((high - low) / _MAX_TICKS)
        decades = range(low, high + 1, step) if powers else ()
        self.ticks: Ticks = [(self._place_power(power), _decade(power)) for power in decades if power != least]
        self.ticks += [(self._ZERO, zero)] * has_zero + [(self._UNBOUNDED, "∞, NaN")] * has_unbounded

    def place(self, value: float) -> float:
        if value <= self._negligible:
            return self._ZERO
        return self._place_power(math.log10(value)) if value < math.inf else self._UNBOUNDED

    def _place_power(self, power: float) -> float:
        return self._start + (self._end - self._start) * (power - self._low) / (self._high - self._low)


def _decade(power: int) -> str:
    return f"{10.0**power:g}" if -3 <= power <= 3 else f"1e{power}"
