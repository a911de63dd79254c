"""Which of a winner's changes count, and what each is credited with. `routes.minimal` has the group tests."""

import math
import statistics
from collections.abc import Callable, Sequence

from routes.effects import contributions, unexplained_scatter
from routes.minimal import GroupShare, Measurement, MinimalRoute, SameEngine, credit, minimal_route, shows_gain
from routes.route import Route
from tuner.measure.timing.luck import BUILD_SPREAD
from tuner.store.history import Entry, History
from tuner.store.rows import Confirmed
from tuner.sweep.rules.finalists import replayed_shortlist, simplest_of_the_best

_PROCESS_SPREAD = 0.005
"""Assumed, in log time. A trial's own error leaves out how one process differs from the next."""
_MIN_TO_LEARN_SPREAD = 20
"""Results. A standard deviation from 20 is good to about a sixth."""
_MAX_STEADY_SCATTER = 0.007
"""A fit that has learnt nothing gives 0.0085, and one to builds that do vary can read as low as that."""
_MAX_OWN_TIME = 0.9
"""A converted region shows its gain at this share of its layers' time: five times a profile's assumed noise of 2%."""
_UNKNOWN_ERROR = 1.0
"""In log time. It is so large that the trial shows nothing."""


def route_to_trim(history: History) -> Entry | None:
    """The simplest finalist within 1% of the fastest, if it has a change that could go."""
    winner = simplest_of_the_best(replayed_shortlist(history))
    if winner and can_trim(winner):
        return winner
    return None


def can_trim(winner: Entry) -> bool:
    return len(winner.route.changes) > 1


def was_trimmed(history: History, winner: Entry) -> bool:
    if history.trimming is None or history.minimal is None:
        return False
    began = history.by_iter[history.trimming.of].route
    left = history.minimal.route
    if winner.route not in (began, left):
        return False
    if began != left:
        return True
    # A route whose own trial showed no gain was left whole, untried.
    found = _Measurements(history)(began.changes)
    return isinstance(found, Measurement) and shows_gain(found)


def find_minimal(
    history: History,
    winner: Entry,
    builds: int,
    *,
    several_shapes: bool,
    build: Callable[[Route], Entry] | None = None,
    is_confirmed: bool = False,
) -> MinimalRoute | None:
    """`build` gives the result of a route that has none yet. Without it, every change is taken to count."""
    searched = searched_entries(history)
    estimates = contributions(winner.route, map(history.search_result, searched))
    measure = _Measurements(history, build)
    return minimal_route(
        winner.route.changes,
        measure,
        builds,
        {name: estimate.speedup for name, estimate in estimates.items()},
        default_passes=history.passing_default is not None,
        is_free=measure.is_known,
        settled=_faster_regions(history, winner, searched, several_shapes),
        is_confirmed=is_confirmed,
    )


def builds_to_trim(history: History, most: int, *, several_shapes: bool) -> int:
    """How many builds it would take to trim today's winner if every change proved to count, up to `most`."""
    winner = route_to_trim(history)
    if winner is None:
        return 0
    found = find_minimal(history, winner, most, several_shapes=several_shapes)
    if found is None:
        return 0
    return found.builds


def credit_changes(history: History, winner: Entry, confirmed: Confirmed) -> list[GroupShare]:
    """They multiply to the confirmed speed-up."""
    whole = GroupShare(winner.route.changes, confirmed.speedup, *confirmed.interval, "shown")
    if history.passing_default is None:
        return [whole]
    measure = _Measurements(history)
    return credit(winner.route.changes, measure, measure.is_known, whole)


def searched_entries(history: History) -> list[Entry]:
    """The trials from before the trimming, so that one that is resumed makes the same groups and decisions."""
    if history.search_ended and history.trimming:
        return [entry for entry in history.told.values() if entry.trial.iter < history.trimmed_from]
    return list(history.told.values())


def unmeasured_spread(history: History) -> float:
    """What a trial's own error leaves out. Group tests show where builds vary less than is usual."""
    if history.settings.goal.of_size:
        return 0.0
    if not history.settings.traits.builds_vary:
        return _PROCESS_SPREAD
    timed = [entry for entry in searched_entries(history) if entry.trial.ratio and entry.trial.twin is None]
    if len(timed) < _MIN_TO_LEARN_SPREAD or history.header.searching_algorithm != "adaptive":
        return BUILD_SPREAD
    scatter = unexplained_scatter(map(history.search_result, timed))
    if scatter <= _MAX_STEADY_SCATTER:
        return max(_PROCESS_SPREAD, scatter)
    return BUILD_SPREAD


class _Measurements:
    """Answers for routes of a sweep, given by their changes."""

    def __init__(self, history: History, build: Callable[[Route], Entry] | None = None) -> None:
        self._history = history
        self._build = build
        self._spread = unmeasured_spread(history)
        self._default_ratio = 1.0
        self._first_with_engine: dict[str | None, dict[str, str]] = {}
        default = history.passing_default
        if default:
            self._default_ratio = default.ratio
            self._first_with_engine[default.trial.identity] = {}

    def is_known(self, changes: dict[str, str]) -> bool:
        return self._history.baseline.with_changes(changes) in self._history.told

    def __call__(self, changes: dict[str, str]) -> Measurement | SameEngine | None:
        history = self._history
        route = history.baseline.with_changes(changes)
        entry = history.told.get(route)
        if entry is None and self._build:
            entry = self._build(route)
        if entry is None or entry.trial.ratio is None:
            return None
        if not history.passes(history.entries[route]):
            return None
        if entry.trial.identity:
            first = self._first_with_engine.setdefault(entry.trial.identity, changes)
            if first != changes:
                return SameEngine(first)
        return Measurement(math.log(self._fair_ratio(entry) / self._default_ratio), self._error(entry))

    def _fair_ratio(self, entry: Entry) -> float:
        """A winner's own build was picked for its speed, so beside it the absence of an idle change would show."""
        rebuilds = self._history.rebuilds.get(entry.trial.iter)
        if rebuilds and rebuilds[0]:
            return rebuilds[0]
        return entry.ratio

    def _error(self, entry: Entry) -> float:
        own = (entry.trial.ratio_error or 0.0) / entry.ratio
        return min(_UNKNOWN_ERROR, math.hypot(own, self._spread))


def _faster_regions(history: History, winner: Entry, searched: Sequence[Entry], several_shapes: bool) -> list[str]:
    """The regions whose own layers ran faster. One of many saves too little of the whole time for its absence to show.

    A profile is of one sample, so where several shapes are timed a hinted saving counts too.
    """
    hints = history.hints or {}
    found = []
    for name, value in winner.route.changes.items():
        before = _own_time(searched, name, history.baseline[name])
        after = _own_time(searched, name, value)
        hinted_saving = hints.get(f"{name}={value}", {}).get("saving", 0)
        ran_faster = before is not None and after is not None and after <= _MAX_OWN_TIME * before
        if ran_faster or (several_shapes and hinted_saving > 0):
            found.append(name)
    return found


def _own_time(entries: Sequence[Entry], region: str, value: str) -> float | None:
    times = []
    for entry in entries:
        if region in entry.trial.parts and entry.route.get(region) == value:
            times.append(entry.trial.parts[region] * entry.ratio)
    if not times:
        return None
    return statistics.median(times)
