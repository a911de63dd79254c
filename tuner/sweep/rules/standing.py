"""A confirmed winner stands until a better one is confirmed, or it no longer passes.

A later run may be cut short, or be timed on a noisy machine. Neither says anything against an earlier winner.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from tuner.measure.messages import was_killed
from tuner.measure.timing.confirm import FASTER
from tuner.store.history import Entry, History
from tuner.store.remarks import (
    BusyMachine,
    FewerSamples,
    FewerShapes,
    OtherShapesNotTimed,
    Remark,
    RouteNotCredited,
    SlowerAtShapes,
    SlowerWhenSustained,
    WinnerStands,
)
from tuner.store.rows import Confirmed, Result

_ROUTE_UNJUDGED = RouteNotCredited("out-of-time")


def standing_result(history: History) -> Result | None:
    """The latest verdict that confirmed a winner which still passes."""
    for result in reversed(history.results):
        if result.winner is None or result.verdict == "unconfirmed":
            continue
        if not _still_passes(history, history.by_iter[result.winner]):
            continue
        if result.confirmed:
            return result
        if result.verdict == "no-baseline" and history.passing_default is None:
            return result
        return None
    return None


def is_open(result: Result) -> bool:
    """Whether --continue should judge the finalists again, even with no new trial."""
    if result.verdict == "unconfirmed" or WinnerStands(is_open=True) in result.remarks:
        return True
    return not result.reproducible and not result.complete


def displaces(history: History, later: Result, standing: Result) -> bool:
    """Whether a later verdict has shown something better than the standing winner."""
    assert standing.winner is not None
    if later.winner is None or later.verdict == "unconfirmed":
        return False
    holder, challenger = history.by_iter[standing.winner], history.by_iter[later.winner]
    if later.verdict == "no-baseline" or standing.confirmed is None:
        # Without a default there are no speed-ups, and only the trials can be compared.
        return challenger.route == holder.route or challenger.ratio <= FASTER * holder.ratio
    again = _timing_of(history, later, holder)
    if later.confirmed is None:
        return _has_lost_its_gain(later, again)
    if standing.reproducible and not later.reproducible:
        return False
    if challenger.route == holder.route:
        return True
    if later.verdict == "smaller":
        return challenger.ratio <= FASTER * holder.ratio
    to_beat = standing.confirmed.speedup
    if again:
        # The recorded figure counts as far as today's timings allow it. Noisy ones allow much.
        low, high = again.interval
        to_beat = min(max(to_beat, low), high)
    if len(challenger.route.changes) < len(holder.route.changes):
        return later.confirmed.speedup * FASTER >= to_beat
    return later.confirmed.interval[0] > to_beat


def upheld(standing: Result, *, is_settled: bool, reasons: Iterable[Remark] = ()) -> Result:
    """The standing verdict once more. `reasons` say why the later run has settled nothing."""
    remarks = [remark for remark in standing.remarks if _is_of_the_winner(remark)]
    remarks += [remark for remark in reasons if not _is_of_the_winner(remark)]
    remarks.append(WinnerStands(is_open=not is_settled))
    is_complete = is_settled and _ROUTE_UNJUDGED not in remarks
    return replace(standing, remarks=tuple(remarks), complete=is_complete, shortfall=None)


def moved_to(result: Result, rebuilt: Entry) -> Result:
    """The same verdict on a later trial that built the winner's very engine again."""
    finalists = []
    for finalist in result.finalists:
        if finalist.iter == result.winner:
            finalist = replace(finalist, iter=rebuilt.trial.iter)
        finalists.append(finalist)
    return replace(result, winner=rebuilt.trial.iter, finalists=tuple(finalists))


def _still_passes(history: History, winner: Entry) -> bool:
    if not history.passes(winner):
        return False
    latest = history.entries.get(winner.route)
    if latest is None or history.passes(latest):
        return True
    # A later build that was stopped from outside says nothing of the route.
    return latest.trial.status == "timed-out" or was_killed(latest.trial.error_message)


def _timing_of(history: History, result: Result, entry: Entry) -> Confirmed | None:
    for finalist in result.finalists:
        if history.by_iter[finalist.iter].route == entry.route:
            return finalist
    return None


def _has_lost_its_gain(later: Result, again: Confirmed | None) -> bool:
    """Failing to show a gain is not enough. The timings must show that there is none."""
    if again is None:
        return False
    for remark in later.remarks:
        if isinstance(remark, SlowerWhenSustained) and remark.trial == again.iter:
            return True
    return again.interval[1] <= FASTER


def _is_of_the_winner(remark: Remark) -> bool:
    """As opposed to a later run that settled nothing."""
    if isinstance(remark, BusyMachine):
        return not remark.rules_out_pick
    for_lack_of_time = FewerShapes | FewerSamples | OtherShapesNotTimed
    return isinstance(remark, for_lack_of_time | SlowerAtShapes | SlowerWhenSustained | RouteNotCredited)
