"""At which of the samples' shapes the winner is timed on its own, and when it counts as slower there."""

from collections.abc import Sequence

from tuner.measure.timing.confirm import FASTER
from tuner.measure.timing.estimate import Estimate

MAX_OTHER_SHAPES = 8
"""Each costs a block's time, and a line of the summary."""
_SLOWER_ERRORS = 2
"""Standard errors, which is about 95% confidence."""


def samples_to_time(shapes: Sequence[str], mix: Sequence[int]) -> list[int]:
    """A sample for each shape: those of the mix, then an even spread of the rest. `shapes` has each sample's."""
    seen = {shapes[at] for at in mix}
    rest = []
    for at, shape in enumerate(shapes):
        if shape not in seen:
            seen.add(shape)
            rest.append(at)
    chosen = []
    if len(mix) > 1:  # a mix of one has been timed on its own already
        chosen = list(mix)
    room = max(0, MAX_OTHER_SHAPES - len(chosen))
    if len(rest) <= room:
        return chosen + rest
    for step in range(room):
        chosen.append(rest[step * (len(rest) - 1) // max(1, room - 1)])
    return chosen


def is_slower(timing: Estimate) -> bool:
    return timing.log_ratio > max(_SLOWER_ERRORS * timing.error, FASTER - 1)
