"""How much measuring a time limit can pay for, from what the trials so far have cost.

Builds cannot be hurried, so it is the measuring that gives way: fewer pairs, shapes and samples. An interval or a
bound is worked out from what was measured, so less effort widens it and does not make a false claim likelier.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tuner.measure.layers import PROFILED_RUNS
from tuner.measure.timing.confirm import BLOCKS, SUSTAINED_PAIRS, TURN_DURATIONS, pairs_per_block
from tuner.measure.timing.pairing import READING_MS, TimingEffort

FEWEST_BLOCKS = 3
"""Student's quantile is 4.3 for three blocks, which a large gain can bear. For two it is 12.7."""
BUILDS_FOR_AN_ANSWER = 3
"""The default, a recipe, and one more in case that misses ε."""
WANTED_TRIALS = 12
"""The recipes and a few steps from the best. Timing gives way until so many fit, and no further."""
CLEAR_GAIN = 1.2
"""By simulation, a seventh of the usual pairs confirms a gain of 30% every time, and one of 10% two times in three."""
_LONG_CHECK_SECONDS = 1.0
"""About what a block takes anyway."""
_SAMPLES_FOR_A_SECOND_LOOK = 16
"""Enough to show an engine that goes wrong in a new process, or on one run in five."""
_PROCESS_START_SECONDS = 0.1
_SAFETY_FACTOR = 1.2
"""An estimate that is too low costs the verdict, and one that is too high costs only a trial or two."""
_WORTH_SAVING = 1.1
"""Less effort must make the whole at least this much quicker. Where a build takes minutes, it does not."""


@dataclass(frozen=True)
class Costs:
    """Seconds by the clock."""

    build: float
    """All of a trial but for its check and its timing."""
    load: float
    """Of one engine."""
    sample: float
    """To check one."""
    reading: float
    """Of the default, for one shape."""
    samples: int
    """How many there are."""


@dataclass(frozen=True)
class Effort:
    """How closely engines are timed."""

    timing: TimingEffort
    shapes: int
    """How many samples stand for the traffic."""
    samples: int = sys.maxsize
    """The most on which a search's trial is checked."""
    blocks: int = BLOCKS


_STEPS = (
    Effort(TimingEffort(warm_up_ms=100, pairs=10, seconds=0.5), shapes=6),
    Effort(TimingEffort(warm_up_ms=100, pairs=10, seconds=0.5), shapes=3, samples=240),
    Effort(TimingEffort(warm_up_ms=50, pairs=5, seconds=0.25), shapes=3, samples=90),
    Effort(TimingEffort(warm_up_ms=50, pairs=5, seconds=0.25), shapes=2, samples=30),
)
"""Each takes about half of the one before.

Two shapes still tell a prefill from a decode step. Of 90 samples, 60 are held out, which bound a loss with no
assumption about its distribution, and the 20 of 30 are four times the least that a bound takes.
"""


def efforts(asked: Effort, usual: TimingEffort, *, fewest_samples: int) -> list[Effort]:
    """From the one that was asked for down to the least. What the user has raised above the usual is never lowered."""

    def lowered(value: float, usual_value: float, step: float) -> float:
        if value > usual_value:
            return value
        return min(value, step)

    found = [asked]
    for step in _STEPS:
        timing = TimingEffort(
            warm_up_ms=lowered(asked.timing.warm_up_ms, usual.warm_up_ms, step.timing.warm_up_ms),
            pairs=int(lowered(asked.timing.pairs, usual.pairs, step.timing.pairs)),
            seconds=lowered(asked.timing.seconds, usual.seconds, step.timing.seconds),
        )
        samples = max(step.samples, fewest_samples)
        found.append(Effort(timing, min(asked.shapes, step.shapes), samples))
    return found


def for_a_clear_gain(options: Sequence[Effort]) -> Effort:
    """One step down, which has half the usual pairs and warm-up."""
    return options[1]


def least(options: Sequence[Effort]) -> Effort:
    return replace(options[-1], blocks=FEWEST_BLOCKS)


def most_that_fits(options: Sequence[Effort], seconds_for: Callable[[Effort], float], seconds: float) -> Effort:
    """Where none fits, the most that is nearly as quick as the least."""
    allowed = max(seconds, _WORTH_SAVING * seconds_for(options[-1]))
    return next(effort for effort in options if seconds_for(effort) <= allowed)


def trial_seconds(costs: Costs, effort: Effort) -> float:
    pairs = effort.timing.pairs * _pair_seconds(costs, effort.shapes)
    check = costs.sample * min(costs.samples, effort.samples)
    return costs.build + check + _warming_seconds(costs, effort) + max(effort.timing.seconds, pairs)


def block_seconds(costs: Costs, effort: Effort) -> float:
    pairs = pairs_per_block(effort.timing, 1000 * costs.reading * effort.shapes)
    timing = _warming_seconds(costs, effort) + pairs * _pair_seconds(costs, effort.shapes)
    return _PROCESS_START_SECONDS + 2 * costs.load + timing


def samples_for_a_second_look(samples: int, check_seconds: float) -> int:
    """For an engine that has just passed on all of them."""
    if check_seconds > _LONG_CHECK_SECONDS and samples > 2 * _SAMPLES_FOR_A_SECOND_LOOK:
        return _SAMPLES_FOR_A_SECOND_LOOK
    return samples


def confirming_seconds(
    costs: Costs, effort: Effort, finalists: int, *, is_sustained: bool, are_checked: bool = True
) -> float:
    """For one round, which is all that a verdict needs. `is_sustained` adds a GPU's turns without a pause.

    `are_checked` says that the finalists' trials were of this run. After their first block they share a process.
    """
    block = block_seconds(costs, effort)
    shared = finalists * block - max(0, finalists - 1) * (_PROCESS_START_SECONDS + costs.load)
    samples = costs.samples
    if are_checked and effort.samples >= samples:
        samples = samples_for_a_second_look(samples, costs.sample * samples)
    seconds = max(effort.timing.seconds, finalists * (block + costs.sample * samples))
    seconds += (effort.blocks - 1) * max(effort.timing.seconds, shared)
    if is_sustained:
        seconds += block + 2 * SUSTAINED_PAIRS * TURN_DURATIONS * effort.timing.seconds
    return _SAFETY_FACTOR * seconds


def answering_seconds(costs: Costs, options: Sequence[Effort], *, is_sustained: bool) -> float:
    """The least for a confirmed answer, once the subject is prepared. The default is checked on every sample."""
    default = trial_seconds(costs, replace(options[-1], samples=costs.samples))
    others = (BUILDS_FOR_AN_ANSWER - 1) * trial_seconds(costs, options[-1])
    return default + others + confirming_seconds(costs, least(options), 1, is_sustained=is_sustained)


def other_shapes_seconds(costs: Costs, effort: Effort, shapes: int) -> float:
    """For timing the winner at each of so many shapes on its own."""
    if not shapes:
        return 0.0
    loading = _PROCESS_START_SECONDS + 2 * costs.load
    pairs = pairs_per_block(effort.timing, 1000 * costs.reading * effort.shapes)
    warming = _warming_seconds(costs, replace(effort, shapes=1))
    each = (pairs + 2) * _pair_seconds(costs, 1)  # with a first run, and one to size the readings
    return _SAFETY_FACTOR * (loading + warming + shapes * each)


def layers_seconds(costs: Costs) -> float:
    """Two engines are each opened twice, once to save the graph as it runs, and profiled."""
    return _SAFETY_FACTOR * (_PROCESS_START_SECONDS + 2 * (2 * costs.load + (PROFILED_RUNS + 1) * costs.reading))


def _pair_seconds(costs: Costs, shapes: int) -> float:
    """The candidate is taken to be as slow as the default."""
    return 2 * max(costs.reading * shapes, READING_MS / 1000)


def _warming_seconds(costs: Costs, effort: Effort) -> float:
    """Each engine has a first run, and then at least one to warm up."""
    reading = costs.reading * effort.shapes
    return 2 * (reading + max(reading, effort.timing.warm_up_ms / 1000))
