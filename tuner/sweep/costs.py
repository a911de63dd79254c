"""What the parts of a trial cost, by a sweep's own trials or by one run of the model."""

import statistics

from tuner.measure.probe import Probe
from tuner.store.history import History
from tuner.store.rows import Trial
from tuner.sweep.rules.time_plan import Costs

_RECENT_TRIALS = 9
"""Their median ignores up to four trials that were disturbed."""
_OPENINGS_IN_A_TRIAL = 6
"""Rewriting, optimising and profiling a model take about as long as opening it four times. Two engines are loaded."""
_START_SECONDS = 0.2


def recent_costs(history: History, samples: int) -> Costs | None:
    """By the latest trials, as the load on the machine may change. None where no route has run."""
    each = [_costs_of(history, trial, samples) for trial in _recent_trials(history)]
    if not each:
        return None
    return Costs(
        build=statistics.median(costs.build for costs in each),
        load=max(statistics.median(costs.load for costs in each), _plain_load_seconds(history)),
        sample=statistics.median(costs.sample for costs in each),
        reading=statistics.median(costs.reading for costs in each),
        samples=samples,
    )


def probed_costs(probe: Probe, runs_in_a_reading: int) -> Costs | None:
    if probe.load_seconds is None or probe.run_seconds is None:
        return None
    return Costs(
        build=_START_SECONDS + _OPENINGS_IN_A_TRIAL * probe.load_seconds,
        load=probe.load_seconds,
        sample=probe.run_seconds,
        reading=probe.run_seconds * runs_in_a_reading,
        samples=probe.samples,
    )


def _plain_load_seconds(history: History) -> float:
    """The first route's trial loads its engine as a confirming block does. A search's trials take a short cut."""
    first = history.entries.get(history.anchor) if history.anchor is not None else None
    if first is None:
        return 0.0
    return first.trial.load_time or 0.0


def _recent_trials(history: History) -> list[Trial]:
    """The latest that were timed themselves, and not through a twin."""
    trials = []
    for entry in reversed(history.by_iter.values()):
        if entry.trial.ratio and entry.trial.twin is None:
            trials.append(entry.trial)
        if len(trials) == _RECENT_TRIALS:
            break
    return trials


def _costs_of(history: History, trial: Trial, samples: int) -> Costs:
    """A trial of an earlier release does not say how its time was spent."""
    settings = history.settings
    sample = run = (trial.default_time or trial.gpu_time or 0.0) / 1000
    if trial.check_time is not None and trial.accuracy:
        sample = trial.check_time / max(1, trial.accuracy.overall.samples)
    reading = trial.reading_time
    if reading is None:
        reading = run * settings.goal.runs(1, settings.streams)
    build = (trial.trial_time or 0.0) - (trial.check_time or 0.0) - (trial.timing_time or 0.0)
    return Costs(max(0.0, build), trial.load_time or 0.0, sample, reading, samples)
