"""What there is to say of a history. Progress lines and checks say it too, so it cannot live in `reports/`."""

from tuner.core.text import megabytes
from tuner.data.accuracy.agreement import rule_notes
from tuner.data.accuracy.bound import why_not_shown
from tuner.data.accuracy.gate import FLOOR, REDUCED_PRECISION_FLOOR
from tuner.data.accuracy.rules import rule_for
from tuner.store.history import Entry, History


def why_not(history: History, entry: Entry) -> str | None:
    """Why a route cannot win."""
    if history.size_share(entry.trial) > 1:
        size = megabytes(entry.trial.engine_bytes or 0)
        limit = megabytes(history.settings.max_engine_size or 0)
        return f"its engine takes {size}, above --maxEngineSize = {limit}"
    if history.passes(entry):
        return None
    checked = entry.trial.accuracy
    if checked and not entry.failed:
        return history.gate.why(checked.overall) or why_not_shown(history.gate, checked.bound)
    return entry.trial.error_message or f"misses {history.gate.describe()}"


def notes_on(history: History, entry: Entry | None) -> tuple[str, ...]:
    """All that is to be said of the sweep, with `entry` as its pick."""
    notes = [*history.notes, *_loose_rule(history)]
    for each in [entry, *history.entries.values()]:
        if each and each.trial.accuracy:
            notes += rule_notes(each.trial.accuracy, history.settings)
            break
    if history.result:
        notes += history.result.notes
    return tuple(notes)


def _loose_rule(history: History) -> tuple[str, ...]:
    """With no ε the default sets the bar, and an expression's fixed values can make that bar low."""
    default = history.passing_default
    if history.settings.accuracy_threshold is not None or default is None or default.trial.accuracy is None:
        return ()
    own = 0.0
    for output in history.gate.judged(default.trial.accuracy.overall):
        if output.algorithm == "relL2" and output.loss and not rule_for(history.settings, output.name):
            own = max(own, output.loss)
    floor = REDUCED_PRECISION_FLOOR if history.header.reduced_precision else FLOOR
    if own <= floor:
        return ()
    who = "This route's" if history.settings.set_build_route is not None else "The default route's"
    return (f"{who} own relL2 is {own:.3g}, and no ε was given to hold it to. Give --accuracyThreshold.",)
