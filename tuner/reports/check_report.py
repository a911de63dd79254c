"""Reports as text, JSON, JUnit XML and Markdown. Names and error messages stay text in each."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from xml.etree import ElementTree

from tuner.check.findings import CheckResult, Retuned, worst
from tuner.core.plain import Plain, to_json
from tuner.core.text import printable, shorten
from tuner.reports.bound_text import promise
from tuner.reports.remarks import remark_text

_MAX_LOSSES = 6


def as_text(reports: Sequence[CheckResult]) -> str:
    parts = [
        "\n".join([printable(f"{report.verdict}: {report.file}"), *(f"  {line}" for line in _lines(report))])
        for report in reports
    ]
    if len(reports) > 1:
        counts = Counter(report.verdict for report in reports)
        parts.append(f"{len(reports)} route files: {', '.join(f'{count} {name}' for name, count in counts.items())}")
    return "\n\n".join(parts)


def as_json(reports: Sequence[CheckResult]) -> str:
    return to_json(
        {
            "verdict": _overall(reports),
            "reasons": [{**asdict(reason), "file": report.file} for report in reports for reason in report.reasons],
            "files": [_fields(report) for report in reports],
        },
        indent=2,
    )


def as_junit(reports: Sequence[CheckResult], strict: bool) -> str:
    tags = {"regression": "failure", "error": "error", "inconclusive": "failure" if strict else "skipped"}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="tuner check", tests=str(len(reports)))
    for report in reports:
        case = ElementTree.SubElement(
            suite, "testcase", classname="tuner.check", name=printable(report.file), time=f"{report.seconds:.2f}"
        )
        details = "\n".join(_lines(report))
        if tag := tags.get(report.verdict):
            reason = next(reason for reason in report.reasons if reason.verdict == report.verdict)
            ElementTree.SubElement(case, tag, type=reason.code, message=printable(reason.message)).text = details
        ElementTree.SubElement(case, "system-out").text = details
    for count, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(count, str(len(suite.findall(f"testcase/{tag}"))))
    suite.set("time", f"{sum(report.seconds for report in reports):.2f}")
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def as_markdown(reports: Sequence[CheckResult]) -> str:
    lines = [f"## tuner check: {_overall(reports)}"]
    for report in reports:
        lines += ["", f"### {report.verdict}: {_code_span(report.file)}", ""]
        lines += [f"- **{label}**: {_code_span(text)}" for label, text in _rows(report)]
    return "\n".join(lines) + "\n"


def _code_span(text: str) -> str:
    """Backslashes would not stop GitHub from making links of addresses, @names and #numbers. A code span does."""
    text = printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    gap = " " * (text != text.strip("` "))
    return f"{fence}{gap}{text}{gap}{fence}"


def _overall(reports: Sequence[CheckResult]) -> str:
    return worst(report.verdict for report in reports)


def _lines(report: CheckResult) -> list[str]:
    rows = _rows(report)
    width = max((len(label) for label, _ in rows), default=0)
    return [f"{label:<{width}}  {printable(text)}" for label, text in rows]


def _rows(report: CheckResult) -> list[tuple[str, str]]:
    rows = [(reason.code, reason.message) for reason in report.reasons]
    if report.route is not None:
        rows.append(("Route", f"{report.route or 'the default'}, on {report.backend}"))
    if report.speedup:
        recorded = f"recorded as {report.recorded_speedup:.3f}×, with a tolerance of {100 * report.tolerance:g}%"
        rows.append(("Speed-up", f"{_ratio(report.speedup, report.interval)}; {recorded}"))
    elif report.builds and not report.recorded_speedup:
        hint = "" if report.against else ", so speed is not checked. --against ENGINE checks it"
        rows.append(("Speed-up", f"none was recorded{hint}"))
    if report.against_speedup:
        ratio = _ratio(report.against_speedup, report.against_interval)
        rows.append(("Shipped", f"{ratio} the speed of {report.against}"))
    if report.loss is not None:
        losses = [f"{shorten(name, 80)} {loss:.3g}" for name, loss in report.loss.items()]
        if len(losses) > _MAX_LOSSES:
            losses[_MAX_LOSSES:] = [f"{len(losses) - _MAX_LOSSES} more"]
        rows.append(("Loss", f"{', '.join(losses)}; the rule is {report.rule}"))
    if report.bounded:
        rows.append(("Bound", promise(*report.bounded)))
    if report.changed or report.builds:
        rows.append(("Changed", "; ".join(report.changed) or "nothing in the fingerprint"))
    if report.cpu_load:
        load = f"Other programs took {report.cpu_load:.0%} of the CPU, which can inflate a speed-up and hide a fall."
        rows.append(("Load", load))
    if report.engine:
        rows.append(("Engine", report.engine))
    rows += [("Note", note) for note in report.notes]
    if report.retune:
        rows.append(("Retuned", _retuned(report.retune)))
        rows += [("Note", note) for note in _retune_notes(report.retune)]
        if report.retune.rule not in (None, report.rule):
            rows.append(("New rule", f"{report.retune.rule}, from today's default route. It was {report.rule}"))
    return rows


def _fields(report: CheckResult) -> Plain:
    fields: Plain = {"file": report.file, "verdict": report.verdict} | asdict(report)
    del fields["bounded"]
    fields["promise"] = promise(*report.bounded) if report.bounded else None
    if report.retune:
        del fields["retune"]["remarks"]
        fields["retune"]["notes"] = _retune_notes(report.retune)
    return fields


def _retune_notes(found: Retuned) -> list[str]:
    return [*found.notes, *map(remark_text, found.remarks)]


def _retuned(found: Retuned) -> str:
    if found.route is None and found.verdict == "unconfirmed":
        return "The budget allowed no route but the default. The route file is as it was."
    if found.route is None:
        return "No route passes. The route file is as it was."
    gain = f" at {_ratio(found.speedup, found.interval)}" if found.speedup and found.interval else ""
    hint = "" if found.verdict == "unconfirmed" else "; --update rewrites it"
    if found.under_load:
        hint = ", since later checks would be held to a figure from a busy machine. Tune again on a quiet one"
    fate = "The route file is updated: commit it." if found.updated else f"The route file is as it was{hint}."
    return f"{found.verdict}: {found.route or 'the default'}{gain}. {fate}"


def _ratio(value: float, interval: tuple[float, float] | None) -> str:
    return f"{value:.3f}×" + (f" (95% interval {interval[0]:.3f} to {interval[1]:.3f})" if interval else "")
