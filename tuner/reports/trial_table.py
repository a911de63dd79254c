"""The trials as CSV that a spreadsheet opens without running any of it."""

import re
from collections.abc import Iterable
from pathlib import Path

from tuner.core.files import replacing
from tuner.core.text import printable
from tuner.reports.report import SweepReport

_COLUMNS = ("iter", "status", "passes", "speedup", "time_ms", "build_seconds", "changes", "reason", "route")
_FORMULA = re.compile(r"""[ "]*[-=+@\uff0d\uff1d\uff0b\uff20]""")


def write_csv(report: SweepReport, path: Path) -> None:
    """One row for each route, in the order of the ranking."""
    outputs = list(dict.fromkeys(name for each in report.routes for name in each.loss or ()))
    default = {name: printable(f"{name}={value}") for name, value in report.history.baseline.items()}
    tokens = [(name, printable(f"{name}={value}")) for name, value in report.all_changes]
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        headings = [_as_text(printable(f"loss:{name}")) for name in outputs]
        file.write(_line([*_COLUMNS, *headings, "engine_bytes", "samples_not_run"]))
        for each, places in report.places.items():
            trial, changes = each.trial, dict(map(tokens.__getitem__, places))
            texts = (" ".join(changes.values()), printable(each.reason or ""), " ".join((default | changes).values()))
            figures = (each.speedup, trial.gpu_time, trial.build_time)
            losses = map((each.loss or {}).get, outputs)
            passes = str(each.passes).lower()
            cells = [trial.iter, each.status, passes, *figures, *map(_as_text, texts), *losses]
            file.write(_line([*cells, trial.engine_bytes, each.samples_not_run]))


def _line(cells: Iterable[str | float | None]) -> str:
    """The csv module goes a character at a time, and would take half of a long report's time on the routes."""
    return ",".join("" if cell is None else str(cell) for cell in cells) + "\r\n"


def _as_text(text: str) -> str:
    """A quoted cell, with an apostrophe before whatever could start a formula.

    In many countries a semicolon starts a cell.
    """
    safe = ";".join("'" + part if _FORMULA.match(part) else part for part in text.split(";"))
    return '"' + safe.replace('"', '""') + '"'
