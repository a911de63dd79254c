"""What a sweep says while it runs, as plain lines on standard error."""

import contextlib
import sys
import time
from dataclasses import dataclass

from tuner.core.text import printable, shorten

_HEARTBEAT_SECONDS = 60


@dataclass(frozen=True)
class TrialLine:
    """A finished trial, as it is shown."""

    iter: int
    status: str
    speedup: float | None
    changes: str
    reason: str | None


@dataclass(frozen=True)
class SweepState:
    """How far a sweep has come."""

    done: int
    total: int
    seconds_left: float | None
    best: TrialLine | None


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


class Progress:
    """Writes a line for each event, which suits a log."""

    def __init__(self) -> None:
        self.notes: set[str] = set()
        self.doing = ""
        self.since = self._last_line = time.monotonic()

    def say(self, text: str) -> None:
        self._last_line = time.monotonic()
        with contextlib.suppress(OSError):  # a closed terminal must not end a sweep
            self._write(printable(text))

    def note(self, text: str) -> None:
        """Said once, however often it comes up."""
        if text not in self.notes:
            self.notes.add(text)
            self.say(f"note: {text}")

    def begin(self, doing: str) -> None:
        self.doing, self.since = printable(doing), time.monotonic()

    def tick(self) -> None:
        """Called a few times a second while waiting, so that slow can be told from stuck."""
        now = time.monotonic()
        if now - self._last_line > _HEARTBEAT_SECONDS:
            self.say(f"{shorten(self.doing, 120)}: {clock(now - self.since)} so far")

    def finished(self, line: TrialLine, state: SweepState) -> None:
        speedup = f"{line.speedup:.3f}x" if line.speedup else "-"
        left = ""
        if state.total > state.done and state.seconds_left:
            left = f" (up to {state.total - state.done} more, {clock(state.seconds_left)} left)"
        reason = f": {shorten(line.reason, 300)}" if line.reason else ""
        changes = shorten(line.changes, 300)
        self.say(f"trial {line.iter:<3} {line.status:<12} {speedup:>7}  {changes}{reason}{left}")

    def close(self) -> None:
        """Plain lines leave nothing to clear."""

    def _write(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)
