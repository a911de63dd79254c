"""Which results of a sweep under other rules can still guide it, and which must be measured again.

No loss is trusted, so no earlier trial can win until it has been built, checked and timed again. A time is trusted
where the route converts no region and the same shapes were timed. Such trials are carried over to guide the search,
which saves a night of builds.
"""

import re

from routes.route import Route
from tuner.backends.families import PRECISION
from tuner.measure.fingerprint import Fingerprint
from tuner.precision.region import converts
from tuner.store.history import Entry, History

_CORES = re.compile(r"\d+ cores?")


def without_own_changes(history: History, now: Fingerprint) -> Fingerprint:
    """Today's fingerprint, with the stored value wherever a new release makes the difference by itself."""
    then = history.header.fingerprint
    comparable = dict(now)
    comparable["knob list"] = then.get("knob list", "unset")
    # The first release counted the machine's cores, and later ones count those within the CPU quota.
    is_same_model = _CORES.sub("", then.get("device", "")) == _CORES.sub("", now["device"])
    if history.header.revision == 0 and is_same_model:
        comparable["device"] = then["device"]
    return comparable


def trusted_entries(history: History, baseline: Route, shapes: int) -> list[Entry]:
    """`baseline` is the default route from now on, and `shapes` is how many shapes are timed."""
    default = history.default
    if default is None or default.failed or history.anchor != history.baseline:
        return []
    if shapes > 1 and not history.rules.times_mix:
        return []
    if converts(history.baseline) or _without_regions(history.baseline) != _without_regions(baseline):
        return []
    trusted = []
    for entry in history.entries.values():
        # A route that missed ε may pass by today's losses, and only a new build can tell.
        is_settled = entry.failed or history.passes(entry)
        if is_settled and not converts(entry.route):
            trusted.append(entry)
    return trusted


def _without_regions(route: Route) -> dict[str, str]:
    return {name: value for name, value in route.items() if not name.startswith(PRECISION)}
