"""The builds that take a winner's idle changes away. `rules/minimal_route.py` says which to make.

Each is a trial like any other, so a resumed sweep finds it in the cache.
"""

from routes.route import Route
from tuner.store.history import Entry
from tuner.store.rows import Trimming
from tuner.store.writing import append
from tuner.sweep.progress_lines import TrialLines
from tuner.sweep.rules.minimal_route import builds_to_trim, can_trim, find_minimal, route_to_trim, was_trimmed
from tuner.sweep.rules.standing import is_open
from tuner.sweep.state import Sweep


def trim(sweep: Sweep) -> None:
    """Trim the search's winner, or go on with a trimming that was cut short."""
    history = sweep.history
    if not sweep.budget.builds.search_chooses:
        return
    has_verdict = history.result is not None and not is_open(history.result)
    if has_verdict and not _can_trim_further(sweep):
        return
    if history.search_ended and history.trimming:
        if history.trimming.minimal is None:
            _take_changes_away(sweep, history.by_iter[history.trimming.of], TrialLines(sweep))
        return
    winner = route_to_trim(history)
    if winner:
        append(history, Trimming(of=winner.trial.iter))
        _take_changes_away(sweep, winner, TrialLines(sweep))


def is_untrimmed(sweep: Sweep, winner: Entry) -> bool:
    """Whether a finalist has won without having been trimmed, and builds are left for that."""
    if not can_trim(winner) or was_trimmed(sweep.history, winner):
        return False
    return sweep.budget.builds_left() > 0


def trim_confirmed(sweep: Sweep, winner: Entry) -> bool:
    """True where the winner loses a change."""
    append(sweep.history, Trimming(of=winner.trial.iter))
    minimal = _take_changes_away(sweep, winner, TrialLines(sweep, best=winner), is_confirmed=True)
    return minimal.route != winner.route


def _can_trim_further(sweep: Sweep) -> bool:
    """Whether an earlier trimming ran out of builds, and there are more now."""
    left = sweep.budget.builds_left()
    return left > 0 and builds_to_trim(sweep.history, left, several_shapes=sweep.times_several_shapes) > 0


def _take_changes_away(sweep: Sweep, winner: Entry, lines: TrialLines, is_confirmed: bool = False) -> Entry:
    history = sweep.history

    def build(route: Route) -> Entry:
        entry = sweep.trials.run(route)
        lines.say(entry)
        return entry

    _rebuild_if_lucky(sweep, winner)
    found = find_minimal(
        history,
        winner,
        sweep.budget.builds_left(),
        several_shapes=sweep.times_several_shapes,
        build=build,
        is_confirmed=is_confirmed,
    )
    minimal = winner
    if found and found.changes:
        minimal = history.entries[history.baseline.with_changes(found.changes)]
    append(history, Trimming(of=winner.trial.iter, minimal=minimal.trial.iter))
    sweep.trials.prune()
    return minimal


def _rebuild_if_lucky(sweep: Sweep, winner: Entry) -> None:
    """Where builds vary, the winner's own was picked for its speed, and is no fair match for the others."""
    if not sweep.settings.traits.builds_vary or sweep.settings.goal.of_size:
        return
    if winner.trial.iter not in sweep.history.rebuilds and sweep.budget.builds_left() > 0:
        sweep.progress.begin("Building the winner again, as builds vary")
        sweep.trials.rebuild(winner)
