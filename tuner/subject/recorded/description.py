"""What preparation learns of a recorded program, for the jobs that follow."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from tuner.core.tensors import Profile, Tensors
from tuner.data.recording.typical_calls import TypicalCall
from tuner.data.samples.store import read_inputs

_FILE = "program.json"


@dataclass(frozen=True)
class PartDescription:
    """One model of the program."""

    key: str
    profiles: tuple[Profile, ...]
    input_types: dict[str, str]
    """As its engines take them."""
    random_nodes: tuple[str, ...]
    calls: float
    """In the mean request."""
    rows: float
    """Of its mean call, as a share of its largest call's."""
    share: float
    """Of the recorded time."""
    is_searched: bool
    """False for a model that is called too rarely to bound its loss."""


@dataclass(frozen=True)
class Description:
    """The program's models, and the calls that are timed."""

    parts: tuple[PartDescription, ...]
    typical: tuple[TypicalCall, ...]
    is_decoder: bool
    later_tokens: float
    """How many steps give a token after the first, in the mean request."""


def write_description(description: Description, prepared: Path) -> None:
    (prepared / _FILE).write_bytes(msgspec.json.encode(description))


def read_description(prepared: Path) -> Description:
    return msgspec.json.decode((prepared / _FILE).read_bytes(), type=Description)


def typical_folder(prepared: Path) -> Path:
    return prepared / "typical"


def typical_inputs(prepared: Path, number: int) -> Tensors:
    """What that call was fed when the unchanged models ran its request."""
    return read_inputs(typical_folder(prepared), number)
