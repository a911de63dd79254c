"""Which few routes are worth keeping an engine for, and timing afresh at the end.

A rule that keeps a route from being a finalist goes in `is_eligible`. One that gives it a place goes in `_best_few`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from tuner.measure.timing.confirm import FASTER
from tuner.measure.timing.estimate import Estimate
from tuner.store.history import Entry, History

FINALISTS = 3
"""One place each for the fastest route, the simplest, and one that load cannot sway. More would widen each interval."""
_WORTH_MORE_CHANGES = 1.02
"""The lead over the minimal route that further changes need: twice the least gain, as the search's figures flatter."""
_RECIPE_IN_REACH = 1.15
"""A trial with few pairs can flatter a route by several percent, and hardly ever by this much."""
_BETWEEN_PROCESSES = 1.03
"""The ratio of two engines that are timed side by side differs by up to about this factor in another process."""
_TIE_ERRORS = 2
"""Two routes tie while they are within this many standard errors, which is about 95% confidence."""


def is_eligible(history: History, entry: Entry) -> bool:
    """Whether the route passes, and has run fast enough that a gain could be confirmed."""
    default = history.passing_default
    slowest = math.inf
    if default:
        slowest = default.ratio / FASTER
    return entry.ratio < slowest and history.passes(entry)


def shortlist(history: History, entries: Iterable[Entry]) -> list[Entry]:
    """The finalists among these routes, fastest first."""
    return _without_padded(history, _best_few(history, entries))


def replayed_shortlist(history: History) -> list[Entry]:
    """As a sweep arrives at it, a trial at a time, so that it names the engines which that sweep kept."""
    kept: list[Entry] = []
    for entry in history.entries.values():
        if is_eligible(history, entry):
            kept = _best_few(history, [*kept, entry])
    return _without_padded(history, kept)


def worth_keeping(history: History, entries: Sequence[Entry]) -> list[Entry]:
    """The shortlist and, while changes are being taken away, the routes that may yet turn out to be the minimal one."""
    kept = shortlist(history, entries)
    if not history.search_ended or history.trimming is None or history.minimal:
        return kept
    untrimmed = history.by_iter[history.trimming.of].route.changes
    latest = max([history.by_iter[history.next_iter - 1], *entries], key=_trial_number)
    # Each try is made from what is left of the winner, so a route that lacks one of its changes has been refused.
    tried: dict[str, str] = {}
    if latest.trial.iter >= history.trimmed_from:
        tried = latest.route.changes
    for entry in entries:
        if tried.items() <= entry.route.changes.items() <= untrimmed.items():
            kept.append(entry)
    return kept


def worth_rebuilding(history: History, lost: Entry, at_hand: Sequence[Entry]) -> bool:
    """A lost rival of a minimal route that is at hand must have run faster, or be the one that load cannot sway."""
    minimal = history.minimal
    if minimal is None or minimal not in at_hand or lost.route in history.recipes:
        return True
    if depends_on_load(history, minimal):
        return True
    return lost.ratio * FASTER < minimal.ratio


def without_least_likely(history: History, finalists: Sequence[Entry]) -> list[Entry]:
    """One fewer, for when time is short. The slowest goes, unless it is the minimal route and its rival no recipe."""
    remaining = list(finalists)
    if remaining[-1] is history.minimal and remaining[-2].route not in history.recipes:
        del remaining[-2]
    else:
        del remaining[-1]
    return remaining


def close_in_heat(history: History, timings: Mapping[Entry, Estimate]) -> list[Entry]:
    """Those that could still win, fastest first. All were timed beside one engine."""
    ranked = sorted(timings, key=lambda entry: timings[entry].ratio)
    leader = _calmest(history, ranked)
    is_lean = leader is history.minimal or leader.route in history.recipes
    kept = []
    for entry in ranked:
        behind = timings[entry].log_ratio - timings[leader].log_ratio
        noise = math.hypot(timings[entry].error, timings[leader].error)
        is_close = behind <= math.log(_BETWEEN_PROCESSES) + _TIE_ERRORS * noise
        if entry.route in history.recipes:
            # The summary would otherwise show the search's figure for it, ahead of the winner's.
            goes_on = is_close or entry.ratio < leader.ratio
        else:
            # With more changes it would win only by chance, and would then have to be trimmed and timed again.
            is_spare = is_lean and behind > noise and len(entry.route.changes) > len(leader.route.changes)
            goes_on = is_close and not is_spare
        if goes_on:
            kept.append(entry)
    return kept


def simplest_of_the_best(finalists: Sequence[Entry]) -> Entry | None:
    """The one with the fewest changes among those within 1% of the first."""
    close = [entry for entry in finalists if entry.ratio <= FASTER * finalists[0].ratio]
    return min(close, key=_simplicity, default=None)


def smallest(history: History, finalists: Sequence[Entry]) -> Entry | None:
    """The simplest of the best, but never one that is larger than a recipe."""
    recipes = [entry.ratio for entry in finalists if entry.route in history.recipes]
    return simplest_of_the_best([entry for entry in finalists if entry.ratio <= min(recipes, default=math.inf)])


def depends_on_load(history: History, entry: Entry) -> bool:
    """Whether a route changes threading that the user did not ask to tune."""
    settings = history.settings
    if settings.tune_build_routes is not None:
        return False
    return settings.traits.load_knob(entry.route.changes) is not None


def by_ratio(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: entry.ratio)


def _best_few(history: History, entries: Iterable[Entry]) -> list[Entry]:
    eligible = [entry for entry in entries if is_eligible(history, entry)]
    ranked = by_ratio(_simplest_for_each_engine(eligible))
    if len(ranked) <= FINALISTS:
        return ranked
    fastest = ranked[0]
    simplest = min((entry for entry in ranked if _ties(entry, fastest)), key=_simplicity)
    claims = [fastest, *_recipe_in_reach(history, ranked), _minimal_among(history, ranked) or simplest]
    claims += [_calmest(history, ranked), simplest, *ranked]
    chosen = list(dict.fromkeys(claims))[:FINALISTS]
    return [entry for entry in ranked if entry in chosen]


def _simplest_for_each_engine(entries: Iterable[Entry]) -> list[Entry]:
    simplest_of: dict[object, Entry] = {}
    for entry in sorted(entries, key=_simplicity):
        simplest_of.setdefault(entry.trial.identity or entry.route, entry)
    return list(simplest_of.values())


def _recipe_in_reach(history: History, ranked: Sequence[Entry]) -> list[Entry]:
    """The best recipe, unless fresh timings could not put it ahead. No winner may end behind it."""
    recipes = [entry for entry in ranked if entry.route in history.recipes]
    return [entry for entry in recipes[:1] if entry.ratio <= _RECIPE_IN_REACH * ranked[0].ratio]


def _minimal_among(history: History, entries: Iterable[Entry]) -> Entry | None:
    minimal = history.minimal
    for entry in entries:
        if minimal and entry.route == minimal.route:
            return entry
    return None


def _calmest(history: History, ranked: Sequence[Entry]) -> Entry:
    """On a busy machine only a route that load cannot sway can be claimed."""
    for entry in ranked:
        if not depends_on_load(history, entry):
            return entry
    return ranked[0]


def _without_padded(history: History, entries: list[Entry]) -> list[Entry]:
    """Less those that only add to the minimal route what has not been seen to count."""
    minimal = history.minimal
    if minimal is None or minimal not in entries:
        return entries
    lead = _WORTH_MORE_CHANGES
    if history.passing_default:
        # What is left of a small gain may be too little to confirm, so a route that gains half as much again stays.
        speedup = history.passing_default.ratio / minimal.ratio
        lead = min(lead, math.sqrt(speedup))
    kept = []
    for entry in entries:
        only_adds = minimal.route.changes.items() < entry.route.changes.items()
        if not only_adds or entry.ratio < minimal.ratio / lead or entry.route in history.recipes:
            kept.append(entry)
    return kept


def _ties(entry: Entry, best: Entry) -> bool:
    noise = math.hypot(entry.trial.ratio_error or 0, best.trial.ratio_error or 0)
    return entry.ratio - best.ratio <= max((FASTER - 1) * best.ratio, _TIE_ERRORS * noise)


def _simplicity(entry: Entry) -> tuple[int, float, int]:
    return len(entry.route.changes), entry.ratio, entry.trial.iter


def _trial_number(entry: Entry) -> int:
    return entry.trial.iter
