"""The report as one HTML file that asks the network for nothing."""

import base64
import hashlib
import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import jinja2
from markupsafe import Markup

from tuner.core.files import write_text
from tuner.core.text import megabytes, printable, shorten
from tuner.reports import charts
from tuner.reports.axes import LinearAxis
from tuner.reports.ranking import Ranked
from tuner.reports.report import SweepReport
from tuner.reports.report_text import DRIFT, figure, first_few
from tuner.reports.summary_text import alternative_text, brief_shapes, headline, recipe_text, shortfall_text
from tuner.subject.kinds import subject_name

_FIRST_CHANGES = 4
_COMMENT = re.compile(r"(?<!\S)#.*")  # on one line, it would seem to take in the terms after it


def write_page(report: SweepReport, path: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        figure=figure,
        first_few=first_few,
        shorten=shorten,
        megabytes=megabytes,
        brief_shapes=brief_shapes,
        alternative=alternative_text,
        recipe=recipe_text,
    )
    style, script = _asset("page.css"), _asset("page.js")
    settings = report.history.settings
    changes = [printable("=".join(change)) for change in report.all_changes]
    page = environment.get_template("page.html").render(
        report=report,
        summary=report.summary,
        name=subject_name(settings) or report.history.path.name,
        headline=headline(report.summary),
        shortfall=shortfall_text(report.summary),
        interval_axis=_interval_axis(report.summary.interval),
        trade_off=charts.speed_against_loss(report),
        progress=charts.best_so_far(report),
        bars=charts.effect_bars(report),
        rows=_rows(report, changes),
        all_changes=changes,
        environment=_environment(report),
        drift=None if report.history.is_foreign else DRIFT,
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
    )
    write_text(path, page + "\n")


def _rows(report: SweepReport, changes: list[str]) -> Iterator[tuple[Ranked, Markup, Markup]]:
    """A route, its cells of figures, and its changes. The template would take a second on 10,000 rows of these."""
    codes = [Markup("<code>{}</code>").format(change) for change in changes]
    numerals = list(map(str, range(len(changes))))
    for rank, (each, places) in enumerate(report.places.items(), 1):
        trial, rest = each.trial, places[_FIRST_CHANGES:]
        loss = "~" * bool(each.samples_not_run) + figure(each.worst, ".3g")
        figures = (figure(each.speedup, ".3f", "×"), figure(trial.gpu_time, ".4g"), loss)
        size = figure(trial.engine_bytes and trial.engine_bytes / 2**20, ".4g")
        cells = "</td><td>".join((str(rank), str(trial.iter), *figures, size, figure(trial.build_time, ".1f")))
        named = " ".join(codes[place] for place in places[:_FIRST_CHANGES]) or "the default"
        if rest:
            named += f' <button data-rest="{" ".join(map(numerals.__getitem__, rest))}">and {len(rest)} more</button>'
        yield each, Markup(f"<td>{cells}</td>"), Markup(named)


def _interval_axis(interval: tuple[float, float] | None) -> LinearAxis | None:
    if interval is None or not 0 < interval[0] <= interval[1] < 1e30:
        return None
    return LinearAxis(min(1, interval[0]), interval[1], "×")


def _environment(report: SweepReport) -> list[tuple[str, str]]:
    header = report.history.header
    hashes = {name: text for name, text in header.fingerprint.items() if text.startswith("sha256:")}
    facts = {
        **{name: text for name, text in header.fingerprint.items() if name not in hashes},
        "driver": header.driver,
        "knob list version": header.tuner_version,
        "search": header.searching_algorithm,
        "timed shapes": header.timed_shapes,
        "timing": report.summary.method,
        "objective": report.summary.objective,
        "GPU while confirming": report.summary.conditions and report.summary.conditions.describe(),
        "references": header.reference,
        "code that continuing loads": "; ".join(report.code),
        **hashes,
        "engine": report.summary.engine,
        "cache": report.summary.cache,
        "expression": " ".join(_COMMENT.sub("", header.tuning_expr).split()),
        "default route": header.default_build_route,
        "first command": header.command_line,
    }
    return [(name[:1].upper() + name[1:], text) for name, text in facts.items() if text]


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    """What lets this one style or script through the Content-Security-Policy."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
