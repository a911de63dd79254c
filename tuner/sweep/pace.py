"""Adding a decoder's time to the first token, and its tokens a second, to a verdict."""

from msgspec.structs import replace

from tuner.core.errors import TunerError
from tuner.store.rows import Result
from tuner.sweep.state import Sweep


def with_pace(sweep: Sweep, result: Result) -> Result:
    history, trials = sweep.history, sweep.trials
    if result.pace or result.winner is None or not sweep.settings.recording or sweep.settings.skip_inference:
        return result
    winner = history.by_iter[result.winner]
    if not trials.can_deliver(winner):
        return result
    default = winner
    if history.default and trials.can_deliver(history.default):
        default = history.default
    sweep.progress.begin("Timing the first token and the later ones")
    try:
        paces = sweep.measurer.paces(trials.engine(default), trials.engine(winner), trials.time_limit)
    except TunerError as error:  # the verdict does not rest on this
        sweep.progress.note(f"The time to the first token is not shown. {error}")
        return result
    if paces:
        result = replace(result, pace=paces[0])
    if len(paces) > 1:
        result = replace(result, default_pace=paces[1])
    return result
