"""How many answers an engine's errors may be expected to change, from how far they shift each answer's lead.

A count of changed answers is mostly chance where few change, so it cannot tell a search which route is the safer. An
answer changes where the error takes away its lead over the runner-up, and that error shows on every sample.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Lead(NamedTuple):
    """Of the reference's answer over its runner-up, in logits."""

    size: float
    shift: float
    """How far the engine moves such a lead, either way."""


_LEAST_CLOSE = 5
"""The density of so many leads is known to about a half."""
_CLOSE_ONE_IN = 6
"""A language model's leads are spread about evenly up to this quantile, and thin out beyond it."""
_CHANCE_ERRORS = 2


def expected_rate(leads: Sequence[Lead], seen_rate: float, answers: float) -> float | None:
    """Of changed answers. None where the leads are too few to tell. `seen_rate` was counted among `answers`."""
    ranked = sorted(lead for lead in leads if 0 < lead.size < math.inf)
    if len(ranked) < _LEAST_CLOSE or not answers:
        return None
    close = ranked[: max(_LEAST_CLOSE, len(ranked) // _CLOSE_ONE_IN)]
    density = len(close) / len(leads) / close[-1].size
    # Half of the shifts widen a lead.
    expected = density * statistics.fmean(lead.shift for lead in close) / 2
    # An answer may also lose to a class that was far behind, which only the count shows.
    beyond_chance = seen_rate - _CHANCE_ERRORS * math.sqrt(seen_rate / answers)
    return min(1.0, max(expected, beyond_chance))
