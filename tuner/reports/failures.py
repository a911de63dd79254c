"""The routes that cannot win, grouped by reason. Reasons that differ only in their numbers are one reason."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tuner.reports.ranking import Ranked
from tuner.store.rows import FAILURES, Status

# Digits that end a word, as in int8, are part of a name.
_NUMBER = re.compile(r"((?<![A-Za-z\d])(?:0x[\da-fA-F]+|inf\b|\d+(?:\.\d+)?(?:e[-+]?\d+)?))")


@dataclass(frozen=True)
class FailureGroup:
    """Routes that cannot win for one reason."""

    status: Status
    reason: str
    """With … for each number that differs within the group."""
    count: int
    trials: list[int]
    shared_changes: dict[str, str]
    """What every route in the group changes: the first suspects."""


def group_failures(routes: Iterable[Ranked]) -> list[FailureGroup]:
    """The largest group first."""
    groups: dict[tuple[Status, tuple[str, ...]], list[tuple[Ranked, list[str]]]] = defaultdict(list)
    for each in sorted(routes, key=lambda each: each.trial.iter):
        if not each.passes:
            parts = _NUMBER.split(" ".join((each.reason or "").split()))
            groups[
                each.status if each.status in FAILURES else "inaccurate" if each.fits else "too-large",
                tuple(parts[::2]),
            ].append((each, parts))
    found = [_group(status, members) for (status, _), members in groups.items()]
    return sorted(found, key=lambda group: -group.count)


def _group(status: Status, members: list[tuple[Ranked, list[str]]]) -> FailureGroup:
    columns = zip(*(parts for _, parts in members), strict=True)
    shared = members[0][0].route.changes
    for each, _ in members[1:]:
        shared = {name: value for name, value in shared.items() if each.route.get(name) == value}
    return FailureGroup(
        status=status,
        reason="".join(column[0] if len(set(column)) == 1 else "…" for column in columns),
        count=len(members),
        trials=[each.trial.iter for each, _ in members],
        shared_changes=shared,
    )
