"""Which of the routes whose check was stopped early must be checked in full, now that the rule has changed."""

import math

from tuner.store.history import Entry, History
from tuner.sweep.rules.finalists import by_ratio

_MAX_SEEN_SHARE = 2.0
"""Of ε, on the samples that were run. The others would have to lose far less to make up for more."""


def worth_completing(history: History) -> list[Entry]:
    """Those that may pass, and would then be the fastest. They are listed fastest first."""
    stopped = [entry for entry in history.entries.values() if _may_pass(history, entry)]
    if not stopped:
        return []
    to_beat = min((entry.ratio for entry in history.entries.values() if history.passes(entry)), default=math.inf)
    return by_ratio(entry for entry in stopped if entry.ratio < to_beat)


def _may_pass(history: History, entry: Entry) -> bool:
    checked = entry.trial.accuracy
    if checked is None or checked.least is None or history.size_share(entry.trial) > 1:
        return False
    return history.gate.passes(checked.least) and history.gate.share(checked.overall) <= _MAX_SEEN_SHARE
