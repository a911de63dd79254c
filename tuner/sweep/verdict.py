"""From a finished search to the row that holds its verdict, whatever goes wrong on the way."""

import math

from msgspec.structs import replace

from tuner.core.errors import OutOfTimeError, TunerError
from tuner.measure.messages import was_killed
from tuner.store.history import Entry
from tuner.store.remarks import BlockStopped, DefaultKilled, FewerSamples, OutOfTime, Remark, RouteNotCredited
from tuner.store.rows import MAX_INDEX, Result, Shortfall, Verdict
from tuner.store.writing import append
from tuner.sweep.blocks import DisqualifiedError, StoppedError
from tuner.sweep.budget import share_builds
from tuner.sweep.confirmation import Confirmation
from tuner.sweep.engine_folder import is_saved_at
from tuner.sweep.lineup import line_up
from tuner.sweep.pace import with_pace
from tuner.sweep.rebuilds import is_faster_rebuilt
from tuner.sweep.rules.finalists import replayed_shortlist
from tuner.sweep.rules.standing import displaces, is_open, moved_to, upheld
from tuner.sweep.state import Sweep
from tuner.sweep.trim import is_untrimmed, trim_confirmed


def needs_verdict(sweep: Sweep) -> bool:
    """False where the cache ends in a settled verdict, whose engine is at hand and passes on this machine."""
    history, trials = sweep.history, sweep.trials
    result = history.result
    if result is None or is_open(result) or result.verdict == "loaded":
        return True
    if result.winner is None:
        return False
    winner = history.by_iter[result.winner]
    trials.verify(winner)
    if history.result is None:  # the default had to be built again for that
        return True
    return not trials.can_deliver(winner) or not history.passes(winner)


def decide_single(sweep: Sweep) -> Result:
    """For one route that the user named, or an engine that they gave."""
    history = sweep.history
    if history.passing_default is None:
        return Result(verdict="failed")
    built = sweep.trials.at_hand(history.baseline)
    if not history.passes(built):
        return Result(verdict="failed")
    verdict: Verdict = "loaded" if sweep.settings.load_engine else "built"
    return Result(verdict=verdict, winner=built.trial.iter, time_ms=built.trial.gpu_time, method=built.trial.method)


def decide(sweep: Sweep, search_is_complete: bool) -> Result:
    has_tried_nothing = sweep.history.has_tried_nothing and not search_is_complete
    try:
        if has_tried_nothing:
            result = _default_as_it_is(sweep)
        else:
            result = _confirmed_result(sweep, search_is_complete)
    except OutOfTimeError as error:
        result = _cut_short(sweep, OutOfTime(), error)
    except StoppedError as error:
        result = _cut_short(sweep, BlockStopped(str(error)), error)
    if has_tried_nothing and result.verdict == "keep-default":
        result = replace(result, verdict="unconfirmed")  # to keep it would be a claim about routes never built
    is_late = has_tried_nothing or (OutOfTime() in result.remarks and result.verdict == "unconfirmed")
    if is_late or not search_is_complete:
        result = replace(result, shortfall=_shortfall(sweep, search_is_complete, has_answer=not is_late))
    return replace(result, complete=search_is_complete and result.complete)


def is_saved(sweep: Sweep, winner: Entry) -> bool:
    """Whether the file that --saveEngine names is that trial's engine already."""
    saved = sweep.settings.save_engine
    return saved is not None and is_saved_at(saved, winner.trial)


def _default_as_it_is(sweep: Sweep) -> Result:
    """With its trial's time. Its engine may be an earlier run's, which must pass here before it is delivered."""
    history, trials = sweep.history, sweep.trials
    if history.passing_default:
        trials.verify(history.passing_default)
        trials.at_hand(history.baseline)
    default = history.passing_default
    if default is None:
        return Result(verdict="failed")
    trial = default.trial
    return Result(
        verdict="keep-default",
        winner=trial.iter,
        time_ms=trial.gpu_time,
        default_time_ms=trial.gpu_time,
        method=trial.method,
    )


def _shortfall(sweep: Sweep, search_is_complete: bool, *, has_answer: bool) -> Shortfall:
    history, budget = sweep.history, sweep.budget
    built = len(history.entries)
    is_of_builds = built >= (sweep.settings.max_trials or math.inf) - budget.builds.kept_to_trim
    is_of_time = sweep.settings.tuning_time_out is not None and (search_is_complete or not is_of_builds)
    routes = 0
    if not search_is_complete:
        unlimited = share_builds(history.header.searching_algorithm, sweep.space, None)
        planned = budget.planned_builds() if is_of_time else unlimited.total + len(history.recipes)
        routes = min(max(1, min(planned, unlimited.reachable) - built), MAX_INDEX)
    seconds = routes * budget.trial_seconds() / sweep.measurer.executor.slots() + budget.seconds_to_conclude()
    if not is_of_time:
        return Shortfall("maxTrials", routes, seconds)
    return Shortfall("tuningTimeOut", routes, seconds, None if has_answer else budget.seconds_for_an_answer())


def _confirmed_result(sweep: Sweep, search_is_complete: bool) -> Result:
    result = _judge(sweep)
    standing = _standing_against(sweep, result)
    if standing:
        return standing
    if result.confirmed is None:
        return result
    winner = sweep.history.by_iter[result.confirmed.iter]
    if result.reproducible and is_untrimmed(sweep, winner):
        # Recorded first, so that the winner stands if what follows is cut short.
        append(sweep.history, replace(result, complete=search_is_complete))
        if trim_confirmed(sweep, winner):
            result = _judge(sweep)
        if result.confirmed is None or not result.reproducible:
            return _standing_against(sweep, result) or result
    return _with_layers(sweep, with_pace(sweep, result))  # where time is short, the pace matters more


def _judge(sweep: Sweep) -> Result:
    result = _with_samples_checked(sweep, _confirm(sweep))
    if result.verdict == "faster" and sweep.settings.traits.builds_vary:
        return _allow_for_luck(sweep, result)
    return result


def _confirm(sweep: Sweep) -> Result:
    history = sweep.history
    if history.anchor is not None and _default_killed(sweep):
        sweep.trials.run(history.baseline)
    while _any_route_passes(sweep):
        try:
            result = _timed_afresh(sweep)
        except DisqualifiedError:
            continue
        killed = _default_killed(sweep)
        if killed:
            return replace(result, verdict="unconfirmed", remarks=(killed,))
        return result
    return Result(verdict="failed")


def _timed_afresh(sweep: Sweep) -> Result:
    """Where a leader's clear gain turns out to be false, the routes that trailed it get their turn."""
    finalists = line_up(sweep)
    result = Confirmation(sweep, finalists).run()
    has_trailing = not set(finalists) >= set(sweep.trials.finalists)
    if result.verdict == "keep-default" and has_trailing and sweep.budget.has_clear_gain():
        return Confirmation(sweep, line_up(sweep, refuted=finalists)).run()
    return result


def _with_samples_checked(sweep: Sweep, result: Result) -> Result:
    if result.winner is None:
        return result
    winner = sweep.history.by_iter[result.winner]
    if winner.trial.accuracy is None or not sweep.trials.lacks_samples(winner):
        return result
    remark = FewerSamples(winner.trial.accuracy.overall.samples, len(sweep.measurer.prepared.plan.samples))
    return replace(result, remarks=(*result.remarks, remark))


def _allow_for_luck(sweep: Sweep, result: Result) -> Result:
    """The file has been confirmed. Its route is credited only if further builds of it are faster too."""
    history = sweep.history
    assert history.default and result.winner is not None
    try:
        is_faster = is_faster_rebuilt(sweep, history.by_iter[result.winner], history.default)
    except OutOfTimeError:
        return replace(_not_credited(result, RouteNotCredited("out-of-time")), complete=False)
    if is_faster is None:
        return _not_credited(result, RouteNotCredited("build-failed"))
    if not is_faster:
        return _not_credited(result, RouteNotCredited("luck"))
    return result


def _not_credited(result: Result, remark: RouteNotCredited) -> Result:
    return replace(result, reproducible=False, remarks=(*result.remarks, remark))


def _standing_against(sweep: Sweep, later: Result) -> Result | None:
    """The earlier verdict, unless the later one displaces it."""
    standing = _standing(sweep)
    if standing is None or displaces(sweep.history, later, standing):
        return None
    assert standing.winner is not None
    winner = sweep.history.by_iter[standing.winner]
    if is_open(later):
        reasons = later.remarks if later.verdict == "unconfirmed" else ()
        return upheld(standing, is_settled=False, reasons=reasons)
    if sweep.trials.can_deliver(winner) or is_saved(sweep, winner):
        return upheld(standing, is_settled=True)
    return None  # its file is gone for good, and another build of its route has had a fair trial


def _standing(sweep: Sweep) -> Result | None:
    """Where the winner's engine was lost and has come out the same again, the verdict holds for the new file."""
    result, winner = sweep.trials.standing_result, sweep.trials.standing_winner
    if result is None or winner is None:
        return None
    latest = sweep.history.entries.get(winner.route)
    if latest is None or not sweep.trials.has_engine(latest):
        return result
    if latest.trial.identity and latest.trial.identity == winner.trial.identity:
        return moved_to(result, latest)
    return result


def _cut_short(sweep: Sweep, reason: Remark, error: Exception) -> Result:
    """An earlier winner stands, or else the default. Where neither can, the best route that passed its trial does."""
    history, trials = sweep.history, sweep.trials
    standing = _standing(sweep)
    if standing:
        return upheld(standing, is_settled=False, reasons=(reason,))
    if not _any_route_passes(sweep):
        return Result(verdict="failed")
    default = history.passing_default
    if default and trials.can_deliver(default) and not replayed_shortlist(history):
        return _default_as_it_is(sweep)
    for entry in [default, *trials.finalists]:
        if entry and trials.can_deliver(entry):
            return Result(verdict="unconfirmed", winner=entry.trial.iter, remarks=(reason,))
    cause = str(error).rstrip(".")
    raise TunerError(
        f"Confirming was cut short: {cause}. No engine has been checked on this machine yet. Use --continue."
    )


def _with_layers(sweep: Sweep, result: Result) -> Result:
    history, trials = sweep.history, sweep.trials
    assert history.default and result.winner is not None
    if not sweep.budget.can_compare_layers():
        return result
    sweep.progress.begin("Comparing the winner's layers with the default's")
    default = trials.engine(history.default)
    winner = trials.engine(history.by_iter[result.winner])
    try:
        return replace(result, layers=sweep.measurer.compare_layers(default, winner, trials.time_limit))
    except OutOfTimeError:
        return result
    except TunerError as error:  # the verdict does not rest on this
        sweep.progress.note(f"The winner's layers are not shown. {error}")
        return result


def _default_killed(sweep: Sweep) -> DefaultKilled | None:
    default = sweep.history.default
    if default and was_killed(default.trial.error_message):
        return DefaultKilled(default.trial.error_message)
    return None


def _any_route_passes(sweep: Sweep) -> bool:
    return any(map(sweep.history.passes, sweep.history.entries.values()))
