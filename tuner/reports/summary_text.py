"""The summary in words."""

import shlex

from tuner.backends import BACKENDS
from tuner.core.text import printable, shorten
from tuner.reports.summary import Summary

_MAX_OUTPUTS = 6
_MAX_CHANGES = 30


def headline(summary: Summary) -> str:
    """One sentence for the verdict."""
    if summary.speedup and summary.interval:
        low, high = summary.interval
        return f"Faster: {summary.speedup:.3f}× the default's speed (95% interval {low:.3f} to {high:.3f})."
    if summary.verdict == "unconfirmed" and summary.changes:
        estimate = f", about {summary.estimate:.2f}× in the search," if summary.estimate else ""
        return f"Unconfirmed: the best route so far{estimate} has not been timed afresh."
    return {
        "keep-default": "Keep the default: no route is confirmed faster.",
        "no-baseline": "No baseline: the default fails or misses ε. This is the fastest route that passes.",
        "unconfirmed": "Unconfirmed: no speed-up is claimed, so the default stands for now.",
        "built": "Built the route that was asked for.",
        "failed": "Failed: no route passes, so no engine was written.",
    }.get(summary.verdict, summary.verdict)


def summary_text(summary: Summary) -> str:
    rows = _route_rows(summary) + _figure_rows(summary) + _file_rows(summary)
    lines = [headline(summary), ""]
    lines += [f"  {label:<10}{text}" for label, text in rows]
    for block in ([f"note: {note}" for note in summary.notes], _advice(summary), _usage(summary)):
        lines += ["", *block] if block else []
    return "\n".join(map(printable, lines))


def _labelled(label: str, texts: list[str]) -> list[tuple[str, str]]:
    return [("" if at else label, text) for at, text in enumerate(texts)]


def _route_rows(summary: Summary) -> list[tuple[str, str]]:
    if summary.route is None:
        return _labelled("Reasons", [f"{count} × {shorten(reason, 400)}" for reason, count in summary.reasons.items()])
    if not summary.changes:
        return [("Route", (summary.route if summary.verdict == "built" else "") or "the default")]
    width = max(len(name) + len(value) for name, value in summary.changes.items()) + 1
    texts = []
    for name, value in summary.changes.items():
        part = summary.contributions.get(name)
        share = f"  gives {'' if part.measured else 'about '}{part.speedup:.2f}×" if part else ""
        texts.append(f"{name + '=' + value:<{width}}{share}".rstrip())
    if len(texts) > _MAX_CHANGES:
        texts[_MAX_CHANGES:] = [f"and {len(texts) - _MAX_CHANGES} more, which --json lists"]
    return _labelled("Changes", texts)


def _figure_rows(summary: Summary) -> list[tuple[str, str]]:
    rows = []
    if summary.time_ms is not None:
        against = f", against {summary.default_time_ms:.4g} ms" if summary.changes and summary.default_time_ms else ""
        rows.append(("Time", f"{summary.time_ms:.4g} ms{against}" + (f" ({summary.method})" if summary.method else "")))
    if rival := summary.rival:
        low, high = rival.interval
        rows.append(("Closest", f"{shorten(rival.changes, 200)}: {rival.speedup:.3f}× ({low:.3f} to {high:.3f})"))
    if len(summary.shapes) > 1:
        rows += _labelled("Shapes", [f"{speedup:.2f}× at {shapes}" for shapes, speedup in summary.shapes.items()])
    if summary.loss:
        losses = [f"{name} {loss:.3g}" for name, loss in summary.loss.items()]
        more = f" and {len(losses) - _MAX_OUTPUTS} more" if len(losses) > _MAX_OUTPUTS else ""
        rows.append(("Loss", ", ".join(losses[:_MAX_OUTPUTS]) + more))
    if summary.reference:
        rows.append(("Rule", f"{summary.algorithm} ≤ {summary.epsilon:.3g}, with references from {summary.reference}"))
    return rows


def _file_rows(summary: Summary) -> list[tuple[str, str]]:
    counts = ", ".join(f"{count} {status}" for status, count in summary.trials.items() if count) or "none"
    rows = [("Trials", f"{counts}, on {summary.backend}"), ("Engine", summary.engine), ("Cache", summary.cache)]
    return [(label, text) for label, text in rows if text]


def _advice(summary: Summary) -> list[str]:
    if summary.cache is None:
        return [] if summary.engine or summary.verdict == "failed" else ["To keep the engine, give --saveEngine."]
    resume = shlex.join(["tuner", "run", "--continue", "--tuningCacheFile", summary.cache])
    if summary.rival and summary.verdict == "unconfirmed":
        return [f"To time it again, once the machine is quiet: {resume}"]
    if summary.verdict == "failed" and summary.trials["inaccurate"] == 0:
        return [f"To try again, once the cause is mended: {resume} --retryFailed"]
    if not summary.complete and summary.verdict not in ("unconfirmed", "failed"):
        return [f"A budget ended the search. To go on, with a larger --maxTrials if that was it: {resume}"]
    return []


def _usage(summary: Summary) -> list[str]:
    snippet = BACKENDS[summary.backend].usage if summary.backend in BACKENDS else None
    if snippet is None or summary.engine is None or summary.route is None:
        return []
    route = dict(token.partition("=")[::2] for token in summary.route.split())
    code = snippet(summary.engine, route).strip().split("\n")
    return ["Open the engine with tuner.load_engine, or without this package:", "", *(f"    {line}" for line in code)]
