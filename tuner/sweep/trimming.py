"""Taking away the changes of a search's winner that do nothing, and crediting those that stay."""

import math
import statistics
import time
from collections.abc import Callable

from routes.effects import contributions
from routes.minimal import Contribution, Measurement, SameEngine, credit, minimal_route
from routes.route import Route
from tuner.store.history import Entry, History
from tuner.store.rows import Confirmed, Trimming
from tuner.store.writing import append
from tuner.sweep.confirming import seconds_to_confirm
from tuner.sweep.shortlist import replayed_shortlist
from tuner.sweep.trials import Trials

_MIN_ERROR, _BUILD_SPREAD = 0.005, 0.015
"""A trial's own error leaves out how one process differs from the next, and one build from the next."""
_MAX_OWN_TIME = 0.9
"""A converted region shows its gain where its layers take at most this share of what they took."""


class _Measurements:
    """Answers for routes of a sweep, given by their changes. `build` makes one that is not there yet."""

    def __init__(self, history: History, default: Entry, build: Callable[[Route], Entry] | None = None) -> None:
        self._history, self._default, self._build = history, default, build
        self._first_with: dict[str | None, dict[str, str]] = {default.trial.identity: {}}
        settings = history.settings
        self._spread = 0.0 if settings.goal.of_size else _BUILD_SPREAD if settings.traits.builds_vary else _MIN_ERROR

    def is_known(self, changes: dict[str, str]) -> bool:
        return self._history.baseline.with_changes(changes) in self._history.told

    def __call__(self, changes: dict[str, str]) -> Measurement | SameEngine | None:
        route = self._history.baseline.with_changes(changes)
        entry = self._history.told.get(route) or (self._build(route) if self._build else None)
        if entry is None or entry.trial.ratio is None or not self._history.passes(self._history.entries[route]):
            return None
        if entry.trial.identity and (first := self._first_with.setdefault(entry.trial.identity, changes)) != changes:
            return SameEngine(first)
        error = min(1.0, math.hypot((entry.trial.ratio_error or 0.0) / entry.ratio, self._spread))
        return Measurement(math.log(entry.ratio / self._default.ratio), error if math.isfinite(error) else 1.0)


def trim(trials: Trials, builds: int, built: Callable[[Entry], None]) -> None:
    """In at most so many builds, each of which is a trial like any other. A resumed sweep finds them in the cache."""
    history, measurer = trials.history, trials.measurer
    default, begun = history.passing_default, history.trimming if history.search_ended else None
    winner = history.by_iter[begun.of] if begun else next(iter(replayed_shortlist(history)), None)
    if default is None or winner is None or len(winner.route.changes) < 2 or (begun and begun.minimal is not None):
        return
    if not begun:
        append(history, Trimming(of=winner.trial.iter))
    seconds = statistics.median(entry.trial.trial_time or 0.0 for entry in history.entries.values())
    if math.isfinite(left := measurer.deadline - time.monotonic() - seconds_to_confirm(trials)):
        builds = min(builds, int(left / max(seconds, 0.01)))

    def build(route: Route) -> Entry:
        built(entry := trials.run(route))
        return entry

    # The search's own trials alone, so that a trimming that is resumed makes the same groups.
    searched = [entry for entry in history.told.values() if entry.trial.iter < history.trimmed_from]
    estimates = contributions(winner.route, map(history.search_result, searched))
    expected = {name: each.speedup for name, each in estimates.items()}
    measure = _Measurements(history, default, build)
    settled = _faster_regions(history, winner, searched, is_mixed=len(measurer.mix) > 1)
    found = minimal_route(winner.route.changes, measure, builds, expected, is_free=measure.is_known, settled=settled)
    minimal = history.entries[history.baseline.with_changes(found.changes)] if found and found.changes else winner
    append(history, Trimming(of=winner.trial.iter, minimal=minimal.trial.iter))


def _faster_regions(history: History, winner: Entry, searched: list[Entry], is_mixed: bool) -> list[str]:
    """The regions whose own layers ran faster. One of many saves too little of the whole time for its absence to show.

    A profile is of one sample, so where several shapes are timed a hinted saving counts too.
    """
    found = []
    for name, value in winner.route.changes.items():
        kept, changed = (
            [
                entry.trial.parts[name] * entry.ratio
                for entry in searched
                if name in entry.trial.parts and entry.route.get(name) == wanted
            ]
            for wanted in (history.baseline[name], value)
        )
        is_faster = kept and changed and statistics.median(changed) <= _MAX_OWN_TIME * statistics.median(kept)
        if is_faster or (is_mixed and (history.hints or {}).get(f"{name}={value}", {}).get("saving", 0) > 0):
            found.append(name)
    return found


def credit_changes(history: History, winner: Entry, confirmed: Confirmed) -> list[Contribution]:
    """They multiply to the confirmed speed-up."""
    whole = Contribution(winner.route.changes, confirmed.speedup, *confirmed.interval, "shown")
    if history.passing_default is None:
        return [whole]
    measure = _Measurements(history, history.passing_default)
    return credit(winner.route.changes, measure, measure.is_known, whole)
