"""The errors that the tuner expects, and who is to blame for each."""

import difflib
from collections.abc import Iterable


class TunerError(Exception):
    """Bad usage, input or set-up. The message names the cause and the fix."""


class BuildError(TunerError):
    """One route does not build. A sweep records the reason and goes on."""


class EngineError(TunerError):
    """One engine does not load or run. A sweep records the reason and goes on."""


class DeviceMemoryError(EngineError):
    """An engine does not fit on the device beside what is already there."""


class OutOfTimeError(TunerError):
    """--tuningTimeOut has ended a step. A sweep says what it knows so far."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """' Did you mean X?' for the nearest known words, or nothing."""
    spellings = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word[:200].lower(), spellings, n=2)
    return f" Did you mean {' or '.join(spellings[name] for name in near)}?" if near else ""
