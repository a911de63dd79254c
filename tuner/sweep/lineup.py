"""The engines that a confirmation needs: the default's, and those of as many finalists as there is time for."""

from collections.abc import Collection

from tuner.store.history import Entry
from tuner.sweep.heat import after_heat
from tuner.sweep.rules.finalists import (
    FINALISTS,
    by_ratio,
    replayed_shortlist,
    without_least_likely,
    worth_rebuilding,
)
from tuner.sweep.state import Sweep

_MAX_REBUILDS = 2 * FINALISTS
"""A rebuilt route is timed anew, which can bring another lost one onto the shortlist, and so on without end."""


def line_up(sweep: Sweep, refuted: Collection[Entry] = ()) -> list[Entry]:
    """The finalists, fastest first, each with its engine at hand. The standing winner defends its place.

    `refuted` are those that an earlier round has found no faster than the default.
    """
    _restore_default(sweep)
    _restore_standing_winner(sweep)
    _restore_finalists(sweep)
    finalists = [entry for entry in sweep.trials.finalists if entry not in refuted]
    # A GPU's leader may yet fade under a sustained load, or turn out to be a lucky build.
    traits = sweep.settings.traits
    may_hurry = traits.on_cpu and not traits.builds_vary and sweep.budget.has_clear_gain() and not refuted
    has_heat = bool(finalists) and may_hurry and not sweep.settings.goal.of_size
    if has_heat:
        finalists = after_heat(sweep, finalists)
    holder = _standing_at_hand(sweep)
    if holder and holder not in finalists:
        finalists.append(holder)
    if not has_heat:
        finalists = by_ratio(finalists)
    # Better one finalist confirmed than three that the deadline cuts short.
    while len(finalists) > 1 and not sweep.budget.can_confirm(len(finalists)):
        finalists = without_least_likely(sweep.history, finalists)
    timed = 1 if sweep.settings.goal.of_size else len(finalists)
    sweep.budget.fit_to_finalists(timed, may_hurry=may_hurry)
    return finalists


def _restore_default(sweep: Sweep) -> None:
    history, trials = sweep.history, sweep.trials
    assert history.anchor is not None
    trials.at_hand(history.anchor)
    if history.passing_default:
        trials.verify(history.passing_default)  # it is delivered where no finalist is confirmed
        trials.at_hand(history.baseline)


def _restore_standing_winner(sweep: Sweep) -> None:
    sweep.trials.verify_standing_winner()
    winner = sweep.trials.standing_winner
    if winner and winner.route in sweep.history.entries:
        sweep.trials.at_hand(winner.route)


def _standing_at_hand(sweep: Sweep) -> Entry | None:
    winner = sweep.trials.standing_winner
    if winner is None:
        return None
    latest = sweep.history.entries.get(winner.route)
    if latest and sweep.trials.has_engine(latest) and sweep.history.passes(latest):
        return latest
    return None


def _restore_finalists(sweep: Sweep) -> None:
    history, trials = sweep.history, sweep.trials
    rebuilds = 0
    while True:
        lost = _best_lost_finalist(sweep)
        if lost is None:
            return
        if rebuilds >= _MAX_REBUILDS and (trials.finalists or history.passing_default):
            return
        trials.at_hand(lost.route)
        rebuilds += 1


def _best_lost_finalist(sweep: Sweep) -> Entry | None:
    at_hand = sweep.trials.finalists
    for entry in replayed_shortlist(sweep.history):
        if not sweep.trials.has_engine(entry) and worth_rebuilding(sweep.history, entry, at_hand):
            return entry
    return None
