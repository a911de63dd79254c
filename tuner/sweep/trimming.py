"""Taking away the changes of a search's winner that do nothing, and crediting those that stay."""

import math
import statistics
import time
from collections.abc import Callable

from routes.effects import contributions, unexplained_scatter
from routes.minimal import GroupShare, Measurement, MinimalRoute, SameEngine, credit, minimal_route, shows_gain
from routes.route import Route
from tuner.measure.timing.luck import BUILD_SPREAD
from tuner.store.history import Entry, History
from tuner.store.rows import Confirmed, Trimming
from tuner.store.writing import append
from tuner.sweep.confirming import seconds_to_confirm
from tuner.sweep.shortlist import to_trim
from tuner.sweep.trials import Trials

_MIN_ERROR = 0.005
"""A trial's own error leaves out how one process differs from the next."""
_MIN_TO_LEARN_SPREAD, _MAX_STEADY_SCATTER = 20, 0.007
"""A fit that has learnt nothing gives 0.0085, and one to builds that do vary can read as low as that."""
_MAX_OWN_TIME = 0.9
"""A converted region shows its gain where its layers take at most this share of what they took."""


class _Measurements:
    """Answers for routes of a sweep, given by their changes. `build` makes one that is not there yet."""

    def __init__(self, history: History, build: Callable[[Route], Entry] | None = None) -> None:
        default = history.passing_default
        self._history, self._default_ratio, self._build = history, default.ratio if default else 1.0, build
        self._first_with: dict[str | None, dict[str, str]] = {default.trial.identity: {}} if default else {}
        self._spread = _spread(history)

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
        # A winner's own build was picked for its speed, so beside it the absence of an idle change would show.
        ratio = next(iter(self._history.rebuilds.get(entry.trial.iter, [])), None) or entry.ratio
        return Measurement(math.log(ratio / self._default_ratio), error if math.isfinite(error) else 1.0)


def _searched(history: History) -> list[Entry]:
    """The trials from before the trimming, so that one that is resumed makes the same groups and decisions."""
    last = history.trimmed_from if history.search_ended and history.trimming else math.inf
    return [entry for entry in history.told.values() if entry.trial.iter < last]


def _spread(history: History) -> float:
    """What a trial's own error leaves out. Group tests show where builds vary less than is usual."""
    if history.settings.goal.of_size:
        return 0.0
    if not history.settings.traits.builds_vary:
        return _MIN_ERROR
    timed = [entry for entry in _searched(history) if entry.trial.ratio and entry.trial.twin is None]
    if len(timed) < _MIN_TO_LEARN_SPREAD or history.header.searching_algorithm != "adaptive":
        return BUILD_SPREAD
    scatter = unexplained_scatter(map(history.search_result, timed))
    return max(_MIN_ERROR, scatter) if scatter <= _MAX_STEADY_SCATTER else BUILD_SPREAD


def trim(trials: Trials, built: Callable[[Entry], None]) -> None:
    """Trim the search's winner. Each build is a trial like any other, so a resumed sweep finds it in the cache."""
    history = trials.history
    begun = history.trimming if history.search_ended else None
    winner = history.by_iter[begun.of] if begun else to_trim(history)
    if winner and _can_trim(winner) and (begun is None or begun.minimal is None):
        if not begun:
            append(history, Trimming(of=winner.trial.iter))
        _finish(trials, winner, built, is_confirmed=False)


def trim_confirmed(trials: Trials, winner: Entry, built: Callable[[Entry], None]) -> bool:
    """Trim a finalist that has won without having been trimmed. True where it loses a change."""
    history = trials.history
    if not _can_trim(winner) or _was_trimmed(history, winner) or _builds_left(trials) <= 0:
        return False
    append(history, Trimming(of=winner.trial.iter))
    return _finish(trials, winner, built, is_confirmed=True).route != winner.route


def builds_to_trim(trials: Trials, most: int) -> int:
    """How many builds it would take to trim today's winner if every change proved to count, up to `most`."""
    winner = to_trim(trials.history)
    if winner is None or not _can_trim(winner):
        return 0
    found = _minimal(trials, winner, most)
    return found.builds if found else 0


def can_trim_further(trials: Trials) -> bool:
    """Whether an earlier trimming ran out of builds, and there are more now."""
    return (left := _builds_left(trials)) > 0 and builds_to_trim(trials, left) > 0


def _can_trim(winner: Entry) -> bool:
    return len(winner.route.changes) > 1


def _was_trimmed(history: History, winner: Entry) -> bool:
    """A route whose own trial showed no gain was left whole."""
    if history.trimming is None or history.minimal is None:
        return False
    began, left = history.by_iter[history.trimming.of].route, history.minimal.route
    if winner.route not in (began, left):
        return False
    found = _Measurements(history)(began.changes)
    return began != left or (isinstance(found, Measurement) and shows_gain(found))


def _builds_left(trials: Trials) -> int:
    history = trials.history
    builds = (trials.max_routes or 0) - len(history.entries)
    seconds = statistics.median(entry.trial.trial_time or 0.0 for entry in history.entries.values())
    left = trials.measurer.deadline - time.monotonic() - seconds_to_confirm(trials)
    return min(builds, int(left / max(seconds, 0.01))) if math.isfinite(left) else builds


def _finish(trials: Trials, winner: Entry, built: Callable[[Entry], None], is_confirmed: bool) -> Entry:
    def build(route: Route) -> Entry:
        built(entry := trials.run(route))
        return entry

    history = trials.history
    may_be_lucky = history.settings.traits.builds_vary and not history.settings.goal.of_size
    if may_be_lucky and winner.trial.iter not in history.rebuilds and _builds_left(trials) > 0:
        trials.measurer.progress.begin("Building the winner again, as builds vary")
        trials.rebuild(winner)
    found = _minimal(trials, winner, _builds_left(trials), build, is_confirmed)
    minimal = history.entries[history.baseline.with_changes(found.changes)] if found and found.changes else winner
    append(history, Trimming(of=winner.trial.iter, minimal=minimal.trial.iter))
    trials.prune()
    return minimal


def _minimal(
    trials: Trials,
    winner: Entry,
    builds: int,
    build: Callable[[Route], Entry] | None = None,
    is_confirmed: bool = False,
) -> MinimalRoute | None:
    history, searched = trials.history, _searched(trials.history)
    estimates = contributions(winner.route, map(history.search_result, searched))
    measure = _Measurements(history, build)
    return minimal_route(
        winner.route.changes,
        measure,
        builds,
        {name: each.speedup for name, each in estimates.items()},
        default_passes=history.passing_default is not None,
        is_free=measure.is_known,
        settled=_faster_regions(history, winner, searched, is_mixed=len(trials.measurer.mix) > 1),
        is_confirmed=is_confirmed,
    )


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


def credit_changes(history: History, winner: Entry, confirmed: Confirmed) -> list[GroupShare]:
    """They multiply to the confirmed speed-up."""
    whole = GroupShare(winner.route.changes, confirmed.speedup, *confirmed.interval, "shown")
    if history.passing_default is None:
        return [whole]
    measure = _Measurements(history)
    return credit(winner.route.changes, measure, measure.is_known, whole)
