"""How a setting is declared."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from tuner.core.flag_kinds import Kind, Switch


class Role(Enum):
    """What becomes of a setting when a sweep is continued."""

    SWEEP = "says what is measured, so it cannot change when a sweep is continued"
    ADJUSTABLE = "is stored, and may change when a sweep is continued"
    ONCE = "applies to one invocation, and is not stored"


@dataclass(frozen=True)
class Flag:
    """One row of the table."""

    name: str
    kind: Kind
    help: str
    role: Role
    writes: bool
    """Whether it makes the tuner write a file. Any other path in the settings is an input."""

    @property
    def is_stored(self) -> bool:
        return self.role is not Role.ONCE


def flag(name: str, kind: Kind, help: str, default: Any = None, role: Role = Role.SWEEP, writes: bool = False) -> Any:
    if isinstance(kind, Switch):
        default = False
    return field(default=default, metadata={"flag": Flag(name, kind, help, role, writes)})
