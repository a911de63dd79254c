"""Progress on a terminal: a live table of the latest trials, over a bar with the time left."""

import contextlib
import time
from collections import deque

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tuner.core.progress import Progress, SweepState, TrialLine, clock
from tuner.core.text import printable

_COLOURS = {"ok": "green", "duplicate": "dim", "inaccurate": "yellow"}
# Drawing takes CPU time from whatever is being timed.
_REDRAW_SECONDS = 1.0


class LiveProgress(Progress):
    """Redraws in place."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, highlight=False)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._latest: deque[TrialLine] = deque(maxlen=8)
        self._state: SweepState | None = None
        self._finished_at = self._drawn_at = 0.0

    def tick(self) -> None:
        if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self._draw()

    def finished(self, line: TrialLine, state: SweepState) -> None:
        self._latest.append(line)
        self._state, self._finished_at = state, time.monotonic()
        self._draw()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()

    def _write(self, line: str) -> None:
        self._console.print(Text(line), soft_wrap=True)

    def _draw(self) -> None:
        now = self._drawn_at = time.monotonic()
        doing = Text(f"{clock(now - self.since)}  {self.doing}", no_wrap=True, overflow="ellipsis")
        parts = [self._table(self._state), self._bar(self._state, now)] if self._state else []
        with contextlib.suppress(OSError):
            self._live.start()
            self._live.update(Group(*parts, doing), refresh=True)

    def _table(self, state: SweepState) -> Table:
        table = Table("Trial", "Status", "Speed-up", box=None, pad_edge=False, expand=True)
        table.add_column("Changes", no_wrap=True, overflow="ellipsis", ratio=1)
        rows = [(str(line.iter), line) for line in self._latest]
        for label, line in rows + ([("best", state.best)] if state.best else []):
            table.add_row(
                label,
                Text(line.status, _COLOURS.get(line.status, "red")),
                f"{line.speedup:.3f}x" if line.speedup else "-",
                Text(printable(f"{line.changes}: {line.reason}" if line.reason else line.changes)),
                style="bold" if label == "best" else None,
            )
        return table

    def _bar(self, state: SweepState, now: float) -> Table:
        left = max(0.0, (state.seconds_left or 0) - (now - self._finished_at))
        bar = Table.grid(padding=(0, 1))
        label = f"{state.done}/{state.total}" + (f", about {clock(left)} left" if left else "")
        bar.add_row(ProgressBar(state.total, state.done, width=30), label)
        return bar
