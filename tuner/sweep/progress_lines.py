"""What a running sweep says of each trial as it ends."""

from collections.abc import Iterable, Mapping

from tuner.backends.families import describe
from tuner.core.progress import SweepState, TrialLine
from tuner.store.explanations import why_not
from tuner.store.history import Entry, History
from tuner.sweep.state import Sweep

_MAX_NAMED = 4
"""A route with more changes than this has its new ones put first."""
_MAX_RECALLED = 200


class TrialLines:
    """Shows each trial beside the best route before it."""

    def __init__(self, sweep: Sweep, best: Entry | None = None) -> None:
        """A `best` that is given stays the best. Otherwise it is the leading finalist."""
        self._sweep = sweep
        self._is_fixed = best is not None
        self._best = best or sweep.trials.leader

    def say(self, entry: Entry, builds_to_go: int = 0, seconds_left: float = 0.0) -> None:
        sweep, history = self._sweep, self._sweep.history
        line = trial_line(history, entry, self._best)
        if not self._is_fixed:
            self._best = sweep.trials.leader
        best_line = None
        if self._best:
            best_line = trial_line(history, self._best)
        done = len(history.entries)
        sweep.progress.finished(line, SweepState(done, done + builds_to_go, seconds_left, best_line))


def trial_line(history: History, entry: Entry, best: Entry | None = None) -> TrialLine:
    name = _name(history, entry, best)
    return TrialLine(entry.trial.iter, history.status(entry), history.speedup(entry), name, why_not(history, entry))


def _name(history: History, entry: Entry, best: Entry | None) -> str:
    if entry.route in history.recipes:
        return history.recipes[entry.route].name
    changes = entry.route.changes
    if best and best is not entry:
        difference = _difference(changes, best.route.changes)
        if difference:
            return difference
    if history.settings.set_build_route:
        return history.settings.set_build_route
    if len(changes) <= _MAX_NAMED:
        return describe(entry.route)
    recent = list(history.entries.values())[-_MAX_RECALLED:]
    return _new_first(changes, [other for other in recent if other is not entry])


def _difference(changes: Mapping[str, str], best: Mapping[str, str]) -> str | None:
    """How a route differs from the best, where that is shorter than how it differs from the default."""
    added = [f"{knob}={value}" for knob, value in changes.items() if best.get(knob) != value]
    dropped = [knob for knob in best if knob not in changes]
    if len(added) + len(dropped) >= len(changes):
        return None
    clauses = []
    if added:
        clauses.append(f"with {' '.join(added)}")
    if dropped:
        clauses.append(f"without {' '.join(dropped)}")
    return f"the best so far {' and '.join(clauses)}"


def _new_first(changes: Mapping[str, str], earlier: Iterable[Entry]) -> str:
    tried: set[tuple[str, str]] = set()
    for entry in earlier:
        tried.update(entry.route.changes.items())
    new, old = [], []
    for knob, value in changes.items():
        if (knob, value) in tried:
            old.append(f"{knob}={value}")
        else:
            new.append(f"{knob}={value}")
    return f"{len(changes)} changes, {len(new)} of them new: {' '.join(new + old)}"
