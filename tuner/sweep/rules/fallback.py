"""Whether a search has left a safer route to fall back on, should its best one fail on the held-out samples.

The answer comes from the search's own samples, so a fallback is built before any test is known to need it.
"""

import math
from collections.abc import Iterable

SAFE_SHARE = 0.7
"""Of ε. On MiniLM a forecast is seldom off by more, so the bound of such a route nearly always holds."""
BUILDS_FOR_FALLBACK = 2
_GAIN_TO_KEEP = 0.6
"""Of the best route's gain, in logarithms. A fallback that keeps less is hardly better than the default."""


def lacks_fallback(results: Iterable[tuple[float, float]]) -> bool:
    """`results` has each route's speed-up, and the share of ε that its bound is forecast to take."""
    gains = [(math.log(speedup), share) for speedup, share in results if speedup > 1]
    if not gains:
        return False
    best = max((gain for gain, share in gains if share <= 1), default=math.inf)
    safest = max((gain for gain, share in gains if share <= SAFE_SHARE), default=0.0)
    return safest < _GAIN_TO_KEEP * best
