"""What a sweep improves. Each objective is one entry: how to take one reading of an engine on the user's traffic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tuner.backends.protocol import Engine
from tuner.core.tensors import Tensors

Traffic = Sequence[tuple[Tensors, float]]
"""Inputs, each with its share of the requests."""

USUAL_STREAMS = 4
_TAIL_SHARE = 0.01
"""Of the requests, beyond the 99th percentile."""
_TAIL_RUNS = 69
"""The slowest of 69 runs lies above the 99th percentile as often as below it, since 0.99 ** 69 is a half.

This is Wilks's distribution-free tolerance limit, at 50% confidence.
"""
_RUNS_PER_STREAM = 4
"""Streams start and end unevenly, which several runs on each hide."""


@dataclass(frozen=True)
class Objective:
    """A quantity of which less is better."""

    read: Callable[[Engine, Traffic, int, int], list[float]]
    """Takes the runs wanted and the streams, and gives milliseconds whose median is the reading."""
    runs: Callable[[int, int], int]
    """The fewest runs in a reading, given the number of shapes and the streams."""
    speed_label: str = "speed"
    time_label: str = ""
    """What its milliseconds are, where that is not the usual time of one request."""
    pair_share: float = 1.0
    """Of --iterations. Less where one reading is many runs."""
    of_size: bool = False
    """Engines are still timed, but ranked by their bytes."""

    def readings_in_one(self, shapes: int, streams: int) -> int:
        """How many readings of one shape have as many runs as one reading of these."""
        return self.runs(shapes, streams) // self.runs(1, streams)


def _mean_latency(engine: Engine, traffic: Traffic, runs: int, streams: int) -> list[float]:
    means = [0.0] * runs
    for inputs, share in traffic:
        for run, milliseconds in enumerate(engine.time(inputs, runs)):
            means[run] += share * milliseconds
    return means


def _tail_latency(engine: Engine, traffic: Traffic, runs: int, streams: int) -> list[float]:
    slowest = []
    share_so_far = 0.0
    for inputs, share in traffic:
        # Rounding the running total keeps the runs of all shapes at `_TAIL_RUNS` together.
        count = round(_TAIL_RUNS * (share_so_far + share)) - round(_TAIL_RUNS * share_so_far)
        share_so_far += share
        slowest.append((max(engine.time(inputs, max(1, count))), share))

    # Every shape is run, but the slowest lie beyond the percentile while they are too rare together.
    slowest.sort(reverse=True)
    share_beyond = 0.0
    for milliseconds, share in slowest:
        share_beyond += share
        if share_beyond >= _TAIL_SHARE - 1e-9:
            return [milliseconds]
    raise ValueError("The shares of the traffic must add up to 1.")


def _time_per_request(engine: Engine, traffic: Traffic, runs: int, streams: int) -> list[float]:
    runs = max(runs, _RUNS_PER_STREAM)
    mean = 0.0
    for inputs, share in traffic:
        mean += share * engine.time_streams(inputs, runs, streams)
    return [mean]


def _one_run_each(shapes: int, streams: int) -> int:
    return shapes


def _tail_runs(shapes: int, streams: int) -> int:
    return _TAIL_RUNS


def _runs_on_all_streams(shapes: int, streams: int) -> int:
    return shapes * streams * _RUNS_PER_STREAM


OBJECTIVES = {
    "latency": Objective(_mean_latency, _one_run_each),
    "p99": Objective(_tail_latency, _tail_runs, "speed at p99", "at p99", pair_share=0.25),
    "throughput": Objective(_time_per_request, _runs_on_all_streams, "throughput", "a request"),
    "size": Objective(_mean_latency, _one_run_each, of_size=True),
}
