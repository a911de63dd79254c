"""Which few routes are worth keeping an engine for, and timing afresh at the end."""

import math
from collections.abc import Iterable, Sequence

from tuner.store.history import Entry, History

FINALISTS = 3
_WORTH_CONFIRMING = 1.01
_WORTH_MORE_CHANGES = 1.02


def shortlist(history: History, entries: Iterable[Entry]) -> list[Entry]:
    """The best few, less those that only add to the minimal route what has not been seen to count."""
    return _without_padded(history, _best_few(history, entries))


def worth_keeping(history: History, entries: Sequence[Entry]) -> list[Entry]:
    """The shortlist and, while changes are being taken away, the routes that may yet turn out to be the minimal one."""
    kept = shortlist(history, entries)
    if not (history.search_ended and history.trimming) or history.minimal:
        return kept
    winner = history.by_iter[history.trimming.of].route.changes.items()
    latest = max([history.by_iter[history.next_iter - 1], *entries], key=lambda entry: entry.trial.iter)
    # Each try is made from what is left of the winner, so a route that lacks one of its changes has been refused.
    tried = latest.route.changes.items() if latest.trial.iter >= history.trimmed_from else frozenset()
    return kept + [entry for entry in entries if tried <= entry.route.changes.items() <= winner]


def to_trim(history: History) -> Entry | None:
    """The simplest finalist within 1% of the fastest."""
    finalists = replayed_shortlist(history)
    close = (entry for entry in finalists if entry.ratio <= _WORTH_CONFIRMING * finalists[0].ratio)
    return min(close, key=_simplicity, default=None)


def _without_padded(history: History, entries: list[Entry]) -> list[Entry]:
    if (minimal := history.minimal) is None or minimal not in entries:
        return entries
    # What is left of a small gain may be too little to confirm, so a route that gains half as much again stays.
    speedup = history.passing_default.ratio / minimal.ratio if history.passing_default else math.inf
    needed, to_beat = minimal.route.changes.items(), minimal.ratio / min(_WORTH_MORE_CHANGES, math.sqrt(speedup))
    return [entry for entry in entries if entry.ratio < to_beat or not needed < entry.route.changes.items()]


def _best_few(history: History, entries: Iterable[Entry]) -> list[Entry]:
    """The fastest routes that pass, one for each engine, with the simplest of those as fast within noise among them."""
    slowest = _slowest_worth_confirming(history)
    simplest_of: dict[object, Entry] = {}
    for entry in sorted(
        (entry for entry in entries if entry.ratio < slowest and history.passes(entry)), key=_simplicity
    ):
        simplest_of.setdefault(entry.trial.identity or entry.route, entry)
    minimal = [entry for entry in simplest_of.values() if history.minimal and entry.route == history.minimal.route]
    ranked = sorted(simplest_of.values(), key=lambda entry: entry.ratio)
    if len(ranked) <= FINALISTS:
        return ranked
    simplest = min((entry for entry in ranked if _ties(entry, ranked[0])), key=_simplicity)
    # On a busy machine only such a route can be claimed.
    calm = [entry for entry in ranked if not depends_on_load(history, entry)][:1]
    chosen = list(dict.fromkeys([ranked[0], *(minimal or [simplest]), *calm, simplest, *ranked]))[:FINALISTS]
    return [entry for entry in ranked if entry in chosen]


def depends_on_load(history: History, entry: Entry) -> bool:
    """Whether a route changes threading that the user did not ask to tune."""
    settings = history.settings
    return settings.tune_build_routes is None and settings.traits.load_knob(entry.route.changes) is not None


def replayed_shortlist(history: History) -> list[Entry]:
    """As a sweep arrives at it, a trial at a time, so that it names the engines which that sweep kept."""
    kept: list[Entry] = []
    slowest = _slowest_worth_confirming(history)
    for entry in history.entries.values():
        if entry.ratio < slowest:
            kept = _best_few(history, [*kept, entry])
    return _without_padded(history, kept)


def _slowest_worth_confirming(history: History) -> float:
    default = history.passing_default
    return default.ratio / _WORTH_CONFIRMING if default else math.inf


def _simplicity(entry: Entry) -> tuple[int, float, int]:
    return len(entry.route.changes), entry.ratio, entry.trial.iter


def _ties(entry: Entry, best: Entry) -> bool:
    noise = math.hypot(entry.trial.ratio_error or 0, best.trial.ratio_error or 0)
    return entry.ratio - best.ratio <= max(0.01 * best.ratio, 2 * noise)
