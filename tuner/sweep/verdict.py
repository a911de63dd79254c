"""From a finished search to the row that holds its verdict, whatever goes wrong on the way."""

from msgspec.structs import replace

from tuner.core.errors import OutOfTimeError, TunerError
from tuner.core.progress import SweepState
from tuner.measure.messages import was_killed
from tuner.store.history import Entry
from tuner.store.rows import Result, Verdict
from tuner.sweep.confirming import Confirmation, DisqualifiedError, StoppedError
from tuner.sweep.rebuilding import is_faster_rebuilt
from tuner.sweep.searching import trial_line
from tuner.sweep.shortlist import replayed_shortlist
from tuner.sweep.trials import Trials
from tuner.sweep.trimming import trim_confirmed

_LUCK = (
    "The gain belongs to this file alone: built again, its route was not reliably faster than the default built again. "
    "Ship the file. No knob is credited, and a saved route is the default."
)


def decide_single(trials: Trials) -> Result:
    history = trials.history
    if history.passing_default is None or not history.passes(built := trials.at_hand(history.baseline)):
        return Result(verdict="failed")
    verdict: Verdict = "loaded" if trials.measurer.settings.load_engine else "built"
    return Result(verdict=verdict, winner=built.trial.iter, time_ms=built.trial.gpu_time, method=built.trial.method)


def decide(trials: Trials) -> Result:
    try:
        result = _judge(trials)
        if result.confirmed and result.reproducible and _loses_changes(trials, result.confirmed.iter):
            result = _judge(trials)
    except OutOfTimeError:
        return _unconfirmed(trials, "--tuningTimeOut ran out before the finalists had been timed afresh.")
    except StoppedError as error:
        return _unconfirmed(trials, f"Timing the finalists afresh was cut short each time: a worker {error}.")
    return _with_layers(trials, result) if result.confirmed else result


def _judge(trials: Trials) -> Result:
    result = _confirm(trials)
    may_be_luck = result.verdict == "faster" and trials.measurer.settings.traits.builds_vary
    return _allow_for_luck(trials, result) if may_be_luck else result


def _loses_changes(trials: Trials, winner: int) -> bool:
    history = trials.history

    def say_finished(entry: Entry) -> None:
        best = history.by_iter[winner]
        state = SweepState(len(history.entries), trials.max_routes or 0, 0.0, trial_line(history, best))
        trials.measurer.progress.finished(trial_line(history, entry, best), state)

    return trim_confirmed(trials, history.by_iter[winner], say_finished)


def _confirm(trials: Trials) -> Result:
    history = trials.history
    if history.default and history.anchor is not None and was_killed(history.default.trial.error_message):
        trials.run(history.baseline)
    while any(history.passes(entry) for entry in history.entries.values()):
        try:
            result = Confirmation(trials).run()
        except DisqualifiedError:
            continue
        if history.default and was_killed(reason := history.default.trial.error_message):
            note = f"Nothing is known of the default, whose worker was {reason}, each time. Free some memory."
            return replace(result, verdict="unconfirmed", notes=(note,))
        return result
    return Result(verdict="failed")


def _unconfirmed(trials: Trials, reason: str) -> Result:
    """The default stands. Where it cannot, the best route that passed its own trial does."""
    history = trials.history
    if not any(map(history.passes, history.entries.values())):
        return Result(verdict="failed")
    for entry in filter(None, [history.passing_default, *trials.finalists]):
        if trials.has_engine(entry) and trials.is_sound(entry):
            if entry is history.default and not replayed_shortlist(history):
                time_ms, method = entry.trial.gpu_time, entry.trial.method
                return Result(
                    verdict="keep-default",
                    winner=entry.trial.iter,
                    time_ms=time_ms,
                    default_time_ms=time_ms,
                    method=method,
                )
            return Result(verdict="unconfirmed", winner=entry.trial.iter, notes=(reason,))
    raise TunerError(f"{reason} No engine has been checked on this machine yet. Use --continue.")


def _allow_for_luck(trials: Trials, result: Result) -> Result:
    history = trials.history
    assert history.default and result.winner is not None
    try:
        if (is_faster := is_faster_rebuilt(trials, history.by_iter[result.winner], history.default)) is not None:
            return result if is_faster else replace(result, reproducible=False, notes=(*result.notes, _LUCK))
        reason = "one of those builds failed or missed ε"
    except OutOfTimeError:
        reason = "--tuningTimeOut ran out; --continue goes on"
    note = (
        f"The file is faster, but its route could not be confirmed by building it and the default again: {reason}. "
        "No knob is credited, and a saved route is the default."
    )
    return replace(result, reproducible=False, complete="--continue" not in reason, notes=(*result.notes, note))


def _with_layers(trials: Trials, result: Result) -> Result:
    history = trials.history
    assert history.default and result.winner is not None
    trials.measurer.progress.begin("Comparing the winner's layers with the default's")
    default, winner = trials.engine(history.default), trials.engine(history.by_iter[result.winner])
    try:
        return replace(result, layers=trials.measurer.compare_layers(default, winner, trials.time_limit))
    except TunerError as error:  # the verdict does not rest on this
        trials.measurer.progress.note(f"The winner's layers are not shown. {error}")
        return result
