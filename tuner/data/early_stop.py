"""When a check may stop: once the route misses ε whatever the samples that are left would show.

Where some samples are held out for a bound, only the others decide. So which routes are tested never depends on the
samples that test them.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from tuner.data.accuracy.gate import Gate
from tuner.data.accuracy.layout import Layout
from tuner.data.accuracy.result import Accuracy, Spread
from tuner.data.accuracy.sample_losses import SampleLosses, combine
from tuner.data.samples.plan import SamplePlan

MIN_SAVED_SECONDS = 0.5
"""A check that would end sooner runs on, since whole losses spare a build when ε is changed."""
_MIN_SAMPLES = 8
"""The search is told the loss on those that were run, and fewer would say little."""
_GROWTH = 1.1
"""From one look at the losses so far to the next, as a look takes longer with every sample."""


class EarlyStop:
    """Made just before the first sample is run."""

    def __init__(self, gate: Gate, plan: SamplePlan) -> None:
        self._gate = gate
        self._planned = self._deciding = len(plan.to_check)
        if plan.held_out:
            self._deciding = sum(not plan.samples[index].held_out for index in plan.to_check)
        self._next_look = min(_MIN_SAMPLES, self._deciding)
        self._started = time.monotonic()

    def ruled_out(self, samples: Sequence[SampleLosses], layout: Layout) -> Accuracy | None:
        """The least losses that the route can have, where they miss ε and stopping is worth it."""
        done = len(samples)
        if not self._next_look <= done <= self._deciding or done == self._planned:
            return None
        self._next_look = min(math.ceil(done * _GROWTH), self._deciding)
        seconds_left = (time.monotonic() - self._started) / done * (self._planned - done)
        if seconds_left < MIN_SAVED_SECONDS:
            return None
        least = least_accuracy(samples, self._deciding, layout)
        if self._gate.passes(least):
            return None
        return least


def least_accuracy(samples: Sequence[SampleLosses], count: int, layout: Layout) -> Accuracy:
    """Over `count` samples, if all but these lost nothing."""
    seen = combine(samples, layout)
    if len(samples) == count:
        return seen
    spreads: dict[str, dict[str, Spread]] = {}
    for name, by_algorithm in seen.losses.items():
        for algorithm, worst in by_algorithm.items():
            if worst > 0:
                losses = [sample.losses[name][algorithm] for sample in samples]
                # Right answers that are gained later make up for those that were lost.
                spreads.setdefault(name, {})[algorithm] = _least_spread(
                    losses, count, may_be_negative=algorithm == "drop"
                )
    customs = [sample.custom for sample in samples if sample.custom is not None]
    custom_spread = None
    if seen.custom is not None and seen.custom > 0:
        custom_spread = _least_spread(customs, count, may_be_negative=True)
    return replace(seen, spreads=spreads, custom_spread=custom_spread, answers={})


def _least_spread(losses: list[float], count: int, may_be_negative: bool) -> Spread:
    """A figure of 0 rules nothing out, as no ε is below it."""
    ranked = sorted(losses + [0.0] * (count - len(losses)))
    p95 = ranked[math.ceil(0.95 * count) - 1]
    if may_be_negative:
        return 0.0, p95
    # Twelve digits, as in `combine`.
    return float(f"{sum(losses) / count:.12g}"), p95
