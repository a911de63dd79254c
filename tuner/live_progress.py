"""Progress on a terminal: a live table of the latest trials, over a bar with the time left."""

import contextlib
import time
from collections import deque

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tuner.progress import Progress, Standing, TrialLine, clock
from tuner.text import printable

_COLOURS = {"ok": "green", "duplicate": "dim", "inaccurate": "yellow"}
# Drawing takes CPU time from whatever is being timed.
_REDRAW_SECONDS = 1.0


class LiveProgress(Progress):
    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, highlight=False)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._latest: deque[TrialLine] = deque(maxlen=8)
        self._standing: Standing | None = None
        self._finished_at = self._drawn_at = 0.0

    def tick(self) -> None:
        if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self._draw()

    def finished(self, line: TrialLine, standing: Standing) -> None:
        self._latest.append(line)
        self._standing, self._finished_at = standing, time.monotonic()
        self._draw()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()

    def _write(self, line: str) -> None:
        self._console.print(Text(line), soft_wrap=True)

    def _draw(self) -> None:
        now = self._drawn_at = time.monotonic()
        doing = Text(f"{clock(now - self.since)}  {self.doing}", no_wrap=True, overflow="ellipsis")
        parts = [self._table(self._standing), self._bar(self._standing, now)] if self._standing else []
        with contextlib.suppress(OSError):
            self._live.start()
            self._live.update(Group(*parts, doing), refresh=True)

    def _table(self, standing: Standing) -> Table:
        table = Table("Trial", "Status", "Speed-up", box=None, pad_edge=False, expand=True)
        table.add_column("Changes", no_wrap=True, overflow="ellipsis", ratio=1)
        rows = [(str(line.iter), line) for line in self._latest]
        for label, line in rows + ([("best", standing.best)] if standing.best else []):
            table.add_row(
                label,
                Text(line.status, _COLOURS.get(line.status, "red")),
                f"{line.speedup:.3f}x" if line.speedup else "-",
                Text(printable(f"{line.changes}: {line.reason}" if line.reason else line.changes)),
                style="bold" if label == "best" else None,
            )
        return table

    def _bar(self, standing: Standing, now: float) -> Table:
        left = max(0.0, (standing.seconds_left or 0) - (now - self._finished_at))
        bar = Table.grid(padding=(0, 1))
        label = f"{standing.done}/{standing.total}" + (f", about {clock(left)} left" if left else "")
        bar.add_row(ProgressBar(standing.total, standing.done, width=30), label)
        return bar
