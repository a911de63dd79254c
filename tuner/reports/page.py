"""The report as one HTML file that asks the network for nothing."""

import base64
import hashlib
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from tuner.files import write_text
from tuner.reports import charts
from tuner.reports.axes import LinearAxis
from tuner.reports.ranking import Ranked
from tuner.reports.report import Report
from tuner.reports.report_text import figure, first_few
from tuner.reports.summary_text import headline
from tuner.text import printable, shorten

_FIRST_CHANGES = 4


def write_page(report: Report, path: Path) -> None:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(figure=figure, first_few=first_few, shorten=shorten)
    style, script = _asset("page.css"), _asset("page.js")
    settings = report.history.settings
    page = environment.get_template("page.html").render(
        report=report,
        summary=report.summary,
        name=settings.model.name if settings.model else settings.workload or report.history.path.name,
        headline=headline(report.summary),
        interval_axis=_interval_axis(report.summary.interval),
        trade_off=charts.speed_against_loss(report),
        progress=charts.best_so_far(report),
        bars=charts.effect_bars(report),
        rows=_rows(report),
        all_changes=list(map(printable, report.all_changes)),
        environment=_environment(report),
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
    )
    write_text(path, page + "\n")


def _rows(report: Report) -> Iterator[tuple[Ranked, list[str], int, str]]:
    """A route, its first changes, how many it has, and the places of the rest, which keeps a long sweep's page small."""
    numerals = list(map(str, range(len(report.all_changes))))
    for each in report.routes:
        places = report.places(each)
        first = [report.all_changes[place] for place in places[:_FIRST_CHANGES]]
        yield each, first, len(places), " ".join(map(numerals.__getitem__, places[_FIRST_CHANGES:]))


def _interval_axis(interval: tuple[float, float] | None) -> LinearAxis | None:
    if interval is None or not 0 < interval[0] <= interval[1] < 1e30:
        return None
    return LinearAxis(min(1, interval[0]), interval[1], "×")


def _environment(report: Report) -> list[tuple[str, str]]:
    header = report.history.header
    hashes = {name: text for name, text in header.fingerprint.items() if text.startswith("sha256:")}
    facts = {
        **{name: text for name, text in header.fingerprint.items() if name not in hashes},
        "driver": header.driver,
        "knob list version": header.tuner_version,
        "search": header.searching_algorithm,
        "timed shapes": header.timed_shapes,
        "timing": report.summary.method,
        "references": header.reference,
        **hashes,
        "engine": report.summary.engine,
        "cache": report.summary.cache,
        "expression": " ".join(header.tuning_expr.split()),
        "default route": header.default_build_route,
        "first command": header.command_line,
    }
    return [(name[:1].upper() + name[1:], text) for name, text in facts.items() if text]


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    """What lets this one style or script through the Content-Security-Policy."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
