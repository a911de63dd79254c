"""The few calls whose weighted times add up to the mean request's, and those that calibrate each model.

A request may be hundreds of calls, and timing takes dozens of readings. So calls of like sizes are stood for by one.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from tuner.data.recording.reader import Call
from tuner.data.recording.samples import PlacedCall, RecordedSamples
from tuner.data.samples.mix import MAX_MIX, thinned_mix, traffic_mix

_MIN_STRATA = 2
_READING_MS = 5.0
"""A quicker call is repeated to fill this, if the request repeats it too. One run would show mostly a cold cache."""
_MAX_CALIBRATING_CALLS, _MIN_CALIBRATING_CALLS = 256, 8
_CALIBRATING_BYTES = 128 << 20
"""For each model. They are kept on the disk while it is calibrated."""


@dataclass(frozen=True)
class TypicalCall:
    """One call that stands for many."""

    model: int
    sample: int
    step: int
    count: float
    """How many such calls the mean request makes."""
    repeats: int
    is_later: bool
    """They come after a request's first answer."""
    recorded_ms: float
    """The mean of all its model's calls that are as early or as late."""


def typical_calls(samples: RecordedSamples) -> list[TypicalCall]:
    groups: dict[tuple[str, bool], list[PlacedCall]] = defaultdict(list)
    for placed in samples.calls():
        groups[placed.call.model, placed.is_later].append(placed)
    totals: Counter[tuple[str, bool]] = Counter()
    for request in samples.traffic.requests:
        totals.update((call.model, place > request.first_answer) for place, call in enumerate(request.calls))

    means_ms = {key: sum(placed.call.ms for placed in group) / len(group) for key, group in groups.items()}
    total_ms = sum(totals[key] * mean_ms for key, mean_ms in means_ms.items()) or 1.0
    found = []
    for key, group in groups.items():
        mean_ms = means_ms[key]
        strata = strata_for(totals[key] * mean_ms / total_ms, len(groups))
        names = sorted(set.intersection(*(set(placed.call.inputs) for placed in group)))
        shapes = {at: {name: placed.call.inputs[name].shape for name in names} for at, placed in enumerate(group)}
        for at, share in thinned_mix(traffic_mix(shapes), shapes, strata):
            placed = group[at]
            count = share * totals[key] / samples.traffic.rounds
            repeats = max(1, round(min(count, _READING_MS / max(mean_ms, 1e-3))))
            model = samples.number_of(placed.call)
            found.append(TypicalCall(model, placed.sample, placed.step, count, repeats, placed.is_later, mean_ms))
    return found


def strata_for(share: float, groups: int) -> int:
    """How many calls stand for a group with this share of the time. A prompt is slow to run, and counts for little."""
    return max(1, min(round(share * MAX_MIX), max(_MIN_STRATA, MAX_MIX // groups)))


def calibrating_calls(samples: RecordedSamples, model: int, allowed: Collection[int]) -> list[PlacedCall]:
    """From the `allowed` samples: early calls and late ones, spread evenly over the requests."""
    calls = [each for each in samples.calls() if each.sample in allowed and samples.number_of(each.call) == model]
    if not calls:
        return []
    mean_bytes = sum(_bytes_of(placed.call) for placed in calls) / len(calls)
    room = min(_MAX_CALIBRATING_CALLS, max(_MIN_CALIBRATING_CALLS, int(_CALIBRATING_BYTES / max(1, mean_bytes))))
    late = [placed for placed in calls if placed.is_later]
    early = _spread([placed for placed in calls if not placed.is_later], room - min(len(late), room // 2))
    return early + _spread(late, room - len(early))


def _spread(calls: list[PlacedCall], most: int) -> list[PlacedCall]:
    """The last is always among them, as a state may be largest there."""
    count = min(most, len(calls))
    return [calls[(place + 1) * len(calls) // count - 1] for place in range(count)]


def _bytes_of(call: Call) -> int:
    """As if every element were a float32."""
    return 4 * sum(math.prod(given.shape) for given in call.inputs.values())
