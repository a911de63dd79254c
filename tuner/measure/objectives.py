"""What a sweep improves. Each objective is one entry: how to take one sample of an engine on the user's traffic."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from tuner.backends.protocol import Engine
from tuner.core.tensors import Tensors

Traffic = Sequence[tuple[Tensors, float]]
"""Inputs, each with its share of the requests."""

USUAL_STREAMS = 4
_TAIL_RUNS, _TAIL_SHARE = 69, 0.01
_RUNS_PER_STREAM = 4


@dataclass(frozen=True)
class Objective:
    """A quantity of which less is better."""

    sample: Callable[[Engine, Traffic, int, int], list[float]]
    """Takes the runs wanted and the streams, and gives milliseconds whose median is the sample."""
    runs: Callable[[int, int], int]
    """The fewest runs in a sample, given the number of shapes and the streams."""
    speed_label: str = "speed"
    time_label: str = ""
    """What its milliseconds are, where that is not the usual time of one request."""
    pair_share: float = 1.0
    """Of --iterations. Less where one sample is many runs."""
    of_size: bool = False
    """Engines are still timed, but ranked by their bytes."""


def _mean_latency(engine: Engine, traffic: Traffic, runs: int, streams: int) -> list[float]:
    weighted = [[share * time for time in engine.time(inputs, runs)] for inputs, share in traffic]
    return [sum(times) for times in zip(*weighted, strict=True)]


def _tail_latency(engine: Engine, traffic: Traffic, runs: int, streams: int) -> list[float]:
    """The slowest of 69 runs lies above the 99th percentile as often as below it, since 0.99 ** 69 is a half.

    This is Wilks's distribution-free tolerance limit, at 50% confidence.
    """
    edges = [round(_TAIL_RUNS * edge) for edge in accumulate((share for _, share in traffic), initial=0.0)]
    counts = [max(1, end - start) for start, end in pairwise(edges)]
    timed = ((max(engine.time(inputs, count)), share) for (inputs, share), count in zip(traffic, counts, strict=True))
    times, shares = zip(*sorted(timed, reverse=True), strict=True)
    # Every shape is run, but the slowest lie beyond the percentile while they are too rare together.
    return [times[bisect_left(list(accumulate(shares)), _TAIL_SHARE - 1e-9)]]


def _time_per_request(engine: Engine, traffic: Traffic, runs: int, streams: int) -> list[float]:
    runs = max(runs, _RUNS_PER_STREAM)  # streams start and end unevenly, which a longer batch hides
    return [sum(share * engine.time_streams(inputs, runs, streams) for inputs, share in traffic)]


OBJECTIVES = {
    "latency": Objective(_mean_latency, lambda shapes, streams: shapes),
    "p99": Objective(_tail_latency, lambda shapes, streams: _TAIL_RUNS, "speed at p99", "at p99", pair_share=0.25),
    "throughput": Objective(
        _time_per_request, lambda shapes, streams: shapes * streams * _RUNS_PER_STREAM, "throughput", "a request"
    ),
    "size": Objective(_mean_latency, lambda shapes, streams: shapes, of_size=True),
}
