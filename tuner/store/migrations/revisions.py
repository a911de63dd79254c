"""The revisions of the stored formats, and what each means in today's terms."""

from typing import Protocol

from tuner.core.flag_kinds import fold
from tuner.core.plain import Plain
from tuner.store.rules import Rules

REVISION = 2
"""What new files are stamped with. Files of the first release have no stamp, which reads as 0."""

_EARLIER_RULES = {
    0: Rules(are_current=False, times_mix=False, sends_defaults=True, credits_trimming=False),
    1: Rules(are_current=False),
}

_SETTINGS_BEFORE: dict[int, Plain] = {
    2: {"accuracyConfidence": 0},
}
"""By revision, the settings whose defaults it changed, each with the value that files from before it ran under."""


class Stamped(Protocol):
    """A cache's header, or a route file."""

    @property
    def revision(self) -> int: ...


def rules_of(file: Stamped) -> Rules:
    if file.revision == REVISION:
        return Rules()
    # A later release's rules are no more today's than an earlier one's.
    return _EARLIER_RULES.get(file.revision, Rules(are_current=False))


def upgrade_settings(file: Stamped, stored: Plain) -> Plain:
    """A file leaves out the settings that had their defaults, so a default that has changed since is written in."""
    upgraded = dict(stored)
    stated = set(map(fold, stored))
    for revision, settings in _SETTINGS_BEFORE.items():
        for name, value in settings.items():
            if file.revision < revision and fold(name) not in stated:
                upgraded[name] = value
    return upgraded
