"""The `-ort:` knobs, and which of them are worth searching unasked."""

import os
from collections.abc import Sequence
from pathlib import Path

import onnxruntime as ort

from routes.knobs import Knob, Knobs
from tuner.backends.ort import cpu, fusions, optimizers
from tuner.backends.ort import options as names
from tuner.backends.protocol import KnobList

_SWITCH = ("on", "off")
# Spinning pays between runs, which timing in pairs cannot see, and giving up the arena only adds allocations.
_NOT_SEARCHED = {names.SPINNING, names.MEMORY_ARENA}
_NEED_CORES = {names.PARALLEL, names.BLOCK_BASE}
_SLOWDOWNS = {
    names.LEVEL: {"none": 0.2, "basic": 0.1, "extended": 0.02},
    names.PARALLEL: {"on": 0.1},
    names.BLOCK_BASE: {"4": 0.02},
    names.PREPACKING: {"off": 0.1},
    names.MEMORY_PATTERN: {"off": 0.02},
}
_OPTIMIZER_SLOWDOWN = 0.02
_FEW_THREADS = 4
"""From here on, fewer threads than cores may well be faster."""


def list_knobs(models: Sequence[Path], common: names.Options) -> KnobList:
    """`common` holds the options of every session."""
    survey = optimizers.survey(models, common)
    firing = sorted(survey.fired)
    knobs = [Knob(names.LEVEL, tuple(reversed(names.LEVELS)), "all", "How far the graph is optimised.")]
    knobs += [
        Knob(f"{names.OPTIMIZER}{name}", _SWITCH, "on", f"Run the graph optimiser {name}.")
        for name in firing
        if name != optimizers.GELU_OPTIMIZER
    ]
    if optimizers.GELU_OPTIMIZER in firing:
        knobs.append(Knob(names.GELU_APPROXIMATION, ("off", "on"), "off", "Compute GELU with tanh. Changes results."))
    if not models or any(map(fusions.would_change, models)):
        knobs.append(Knob(names.FUSIONS, ("off", "on"), "off", "Fuse attention, embeddings and norms first."))
    knobs += [
        Knob(names.THREADS, _thread_counts(), "auto", "Threads within an operator. auto is one per allowed core."),
        Knob(names.PARALLEL, ("off", "on"), "off", "Run independent branches of the graph at the same time."),
        Knob(names.BLOCK_BASE, ("off", "4"), "off", "Hand threads their work in shrinking blocks."),
        Knob(names.SPINNING, _SWITCH, "on", "Let idle threads spin, not sleep."),
        Knob(names.PREPACKING, _SWITCH, "on", "Rearrange weights for the kernels when the engine is opened."),
        Knob(names.MEMORY_PATTERN, _SWITCH, "on", "Allocate all of a run's tensors as one block."),
        Knob(names.MEMORY_ARENA, _SWITCH, "on", "Keep freed memory for the next run."),
    ]
    skipped = _not_searched(survey)
    searched = tuple(knob.name for knob in knobs if knob.name not in skipped)
    slowdowns = _slowdowns(firing)
    # The library's fusions for encoders pay on short inputs only, and take seconds in each build.
    if names.FUSIONS in searched and not any(map(fusions.has_own_fusions, models[:1])):
        slowdowns[names.FUSIONS] = {"on": _OPTIMIZER_SLOWDOWN}
    return KnobList(Knobs(knobs, f"onnxruntime {ort.__version__}"), searched, slowdowns=slowdowns)


def _not_searched(survey: optimizers.Survey) -> set[str]:
    skipped = set(_NOT_SEARCHED)
    # A plain session runs every optimiser, so it would not run what was checked. If one breaks the model, it raises.
    if not survey.breaks_a_model:
        skipped.add(names.LEVEL)
        skipped.update(f"{names.OPTIMIZER}{name}" for name in survey.fired)
    if cpu.core_count() == 1:
        skipped |= _NEED_CORES
    # A quota limits time, not threads, so more threads than it has cores can still answer sooner.
    if os.cpu_count() == 1:
        skipped.add(names.THREADS)
    return skipped


def _slowdowns(firing: Sequence[str]) -> dict[str, dict[str, float]]:
    cores = cpu.core_count()
    threads = {str(count): 0.3 for count in range(1, min(cores, _FEW_THREADS))}
    switches = {f"{names.OPTIMIZER}{name}": {"off": _OPTIMIZER_SLOWDOWN} for name in firing}
    # One thread for each core is what auto gives.
    return _SLOWDOWNS | switches | {names.THREADS: threads | {str(cores): _OPTIMIZER_SLOWDOWN}}


def _thread_counts() -> tuple[str, ...]:
    """Powers of two, and all and half of the cores. 1 and 2 are always there, so that examples run anywhere."""
    cores = cpu.core_count()
    counts = {1, 2, cores, max(cores // 2, 1), *(1 << power for power in range(cores.bit_length()))}
    return ("auto", *map(str, sorted(counts)))
