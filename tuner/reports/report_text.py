"""The report on a terminal."""

from collections.abc import Sequence
from dataclasses import replace

from tuner.core.text import megabytes, printable, shorten
from tuner.reports.failures import FailureGroup
from tuner.reports.ranking import Ranked
from tuner.reports.report import SweepReport
from tuner.reports.summary_text import summary_text

MAX_ROUTES, MAX_GROUPS, _MAX_NAMED = 20, 10, 4
DRIFT = "Times drift with the machine. Speed-ups come from paired runs, so compare those."


def report_text(report: SweepReport) -> str:
    again = [f"Picked again from the recorded losses, under {report.rule}."] if report.picked_again else []
    step = [f"{report.next_step[0]}:", f"  {report.next_step[1]}"] if report.next_step else []
    code = [f"Continuing this sweep would load {each}." for each in report.code]
    summary = summary_text(replace(report.summary, reasons={})).split("\n")
    blocks = [again, summary, _ranking(report), _failures(report.failures), code, step]
    return "\n\n".join("\n".join(printable(line) for line in block) for block in blocks if block)


def first_few(items: Sequence[object], most: int = _MAX_NAMED, separator: str = " ") -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return separator.join(map(str, items[:most])) + more


def figure(value: float | None, form: str, unit: str = "") -> str:
    return "" if value is None else format(value, form) + unit


def _ranking(report: SweepReport) -> list[str]:
    ran = [each for each in report.routes if not each.trial.crash]
    if not ran:
        return []
    shown = ran[:MAX_ROUTES]
    if report.pick and report.pick not in shown:
        shown.append(report.pick)
    loss = report.loss_name if report.has_one_rule else f"{report.loss_name}/ε"
    rows = [("Trial", report.gain_label, "Time", "Size", loss, "Status", "Changes")]
    rows += [
        (
            f"{'* ' * (each is report.pick)}{each.trial.iter}",
            figure(each.speedup, ".3f", "×"),
            figure(each.trial.gpu_time, ".4g", " ms"),
            megabytes(each.trial.engine_bytes) if each.trial.engine_bytes else "",
            ("~" if each.samples_not_run else "") + figure(each.worst, ".3g"),
            each.status if each.passes else "inaccurate" if each.fits else "too-large",
            _changes(report, each),
        )
        for each in shown
    ]
    more = [f"  and {len(ran) - len(shown):,} more, which --html, --csv and --json list"] * (len(ran) > len(shown))
    rough = []
    if any(each.samples_not_run for each in shown):
        rough = ["  ~ is the loss on the samples that were run before the route was seen to miss ε."]
    drift = [] if report.history.is_foreign else [f"  {DRIFT}"]
    why = [f"  {report.why_not_first}"] if report.why_not_first else []
    heading = f"Routes, as the search timed them{' (* is the pick)' * bool(report.pick)}:"
    return [heading, *_table(rows, 5), *more, *rough, *why, *drift]


def _failures(groups: list[FailureGroup]) -> list[str]:
    lines = ["Why routes cannot win:"] if groups else []
    for group in groups[:MAX_GROUPS]:
        several = group.count > 1
        where = f"trial{'s' * several} {first_few(group.trials, separator=', ')}"
        if shared := list(map("=".join, group.shared_changes.items())):
            where += f"; {'all ' * several}with {shorten(first_few(shared), 200)}"
        lines += [f"  {group.count:,} × {group.status}: {shorten(group.reason, 400)}", f"      {where}"]
    if len(groups) > MAX_GROUPS:
        lines.append(f"  and {len(groups) - MAX_GROUPS:,} more, which --html and --json list")
    return lines


def _changes(report: SweepReport, route: Ranked) -> str:
    return shorten(first_few(report.changes(route)), 200) or "the default"


def _table(rows: Sequence[tuple[str, ...]], figures: int) -> list[str]:
    """The first columns hold figures, and are set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = [[f"{cell:{'>' if at < figures else '<'}{widths[at]}}" for at, cell in enumerate(row)] for row in rows]
    return ["  " + "  ".join(row).rstrip() for row in cells]
