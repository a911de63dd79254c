"""Whether a search has left a safer route to fall back on, should its best one fail on the held-out samples.

The answer comes from the search's own samples, so a fallback is built before any test is known to need it.
"""

import math
from collections.abc import Iterable

SAFE_SHARE = 0.7
"""Of ε. On MiniLM a forecast is seldom off by more, so the bound of such a route nearly always holds."""
LAST_RESORT_SHARE = 0.3
"""Where a few inputs lose far more than the rest, as on ResNet-50, a bound can be three times its forecast."""
BUILDS_FOR_FALLBACK = 2
_GAIN_FOR_A_SHARE = 0.85
"""A fallback with some share of ε must keep this much of that share of the best route's gain, in logarithms."""


def lacks_fallback(results: Iterable[tuple[float, float]], safe_share: float = SAFE_SHARE) -> bool:
    """`results` has each route's speed-up, and the share of ε that its bound is forecast to take."""
    gains = [(math.log(speedup), share) for speedup, share in results if speedup > 1]
    if not gains:
        return False
    best = max((gain for gain, share in gains if share <= 1), default=math.inf)
    safest = max((gain for gain, share in gains if share <= safe_share), default=0.0)
    return safest < _GAIN_FOR_A_SHARE * safe_share * best
