"""The summary in words."""

import math
import textwrap
from collections.abc import Mapping

from tuner.backends import traits_of
from tuner.backends.families import PRECISION
from tuner.backends.reference import REFERENCE_BACKEND
from tuner.core.lists import split_pairs
from tuner.core.text import duration, megabytes, printable, shell_command, shorten
from tuner.measure.layers import LayerChange
from tuner.measure.objectives import OBJECTIVES
from tuner.reports.alternatives import Alternative
from tuner.reports.recipes import BuiltRecipe
from tuner.reports.summary import Credit, Summary
from tuner.subject.recorded.manifest import MANIFEST

_MAX_OUTPUTS, _MAX_LAYERS, _MAX_SHAPES = 4, 3, 3
_MAX_CHANGE_LINES = 16
_WIDTH = 100
"""Of a list of changes, so that it fits a terminal of 120 columns beside its label."""
_MAX_ALTERNATIVE = 60
"""Characters of another route's changes. The start of a longer list tells nothing, so its trial stands for it."""
_REFERENCES = {
    REFERENCE_BACKEND: "the unchanged model's outputs",
    "files": "the outputs that you gave",
    "default-route": "the default's outputs",
}
_CREDIT_REMARKS = {"noise": ", which cannot be told from noise", "needed": "; the route fails without"}


def headline(summary: Summary) -> str:
    """One sentence for the verdict."""
    if summary.speedup and summary.interval:
        low, high = summary.interval
        speed = OBJECTIVES[summary.objective].speed_label
        figure = f"{summary.speedup:.3f}× the default's {speed} (95% interval {low:.3f} to {high:.3f})."
        if summary.verdict == "smaller" and summary.gain:
            return f"Smaller: {1 / summary.gain:.1%} of the default's size, at {figure}"
        return f"Faster: {figure}"
    better, best = ("smaller", "smallest") if OBJECTIVES[summary.objective].of_size else ("faster", "fastest")
    if summary.tried_nothing:
        return f"Unconfirmed: nothing but the default was tried, so it is not known whether a route is {better}."
    if summary.verdict == "unconfirmed" and summary.changes:
        estimate = f", about {summary.estimate:.2f}× in the search," if summary.estimate else ""
        return f"Unconfirmed: the best route so far{estimate} has not been timed afresh."
    return {
        "keep-default": f"Keep the default: no route is confirmed {better}.",
        "no-baseline": f"No baseline: the default fails or misses a limit. This is the {best} route that passes.",
        "unconfirmed": "Unconfirmed: no speed-up is claimed, so the default stands for now.",
        "built": "Built the route that was asked for.",
        "loaded": "The engine runs" + (", and its outputs pass." if summary.reference else "."),
        "failed": "Failed: no route passes, so no engine was written.",
    }.get(summary.verdict, summary.verdict)


def shortfall_text(summary: Summary) -> str | None:
    """Which budget ended the sweep early, and what more it would take."""
    shortfall = summary.shortfall
    if shortfall is None:
        return None
    if shortfall.seconds_for_answer:
        needed = math.ceil(shortfall.seconds_for_answer)
        return f"--tuningTimeOut was too short. A confirmed answer needs about {needed} s, at this run's pace."
    if not shortfall.routes:
        return f"--{shortfall.flag} ended the sweep before its last steps."
    built = sum(summary.trials.values())
    return (
        f"--{shortfall.flag} ended the search after {built:,} route{'s' * (built != 1)}, so a better one may remain. "
        f"Up to {shortfall.routes:,} more would take about {duration(shortfall.seconds)}."
    )


def recipe_text(recipe: BuiltRecipe, summary: Summary) -> str:
    """What it gives, and how the winner stands to it."""
    if recipe.speedup is None:
        return f"{recipe.name}: {recipe.status}"
    text = f"{recipe.name}: {'' if recipe.is_confirmed else 'about '}{recipe.speedup:.2f}×"
    is_of_size = OBJECTIVES[summary.objective].of_size
    if is_of_size and recipe.engine_bytes:
        text += f", {megabytes(recipe.engine_bytes)}"
    if recipe.is_winner:
        return f"{text}, which is the winner"
    if not recipe.passes:
        return f"{text}, but {'too large' if recipe.status == 'too-large' else 'misses ε'}"
    if summary.verdict == "faster" and summary.speedup:
        lead = f"{summary.speedup / recipe.speedup:.2f}"
        if lead == "1.00":
            return f"{text}, as fast as the winner"
        return f"{text}; the winner is {lead}× as fast"
    return text


def summary_text(summary: Summary) -> str:
    rows = _route_rows(summary) + _figure_rows(summary) + _detail_rows(summary) + _file_rows(summary)
    notes = [f"note: {note}" for note in summary.notes]
    lines = [*filter(None, [headline(summary), shortfall_text(summary)]), ""]
    lines += [f"  {label:<10}{text}" for label, text in rows]
    for block in (notes, _advice(summary), _usage(summary)):
        lines += ["", *block] if block else []
    return "\n".join(map(printable, lines))


def _labelled(label: str, texts: list[str]) -> list[tuple[str, str]]:
    return [("" if at else label, text) for at, text in enumerate(texts)]


def _route_rows(summary: Summary) -> list[tuple[str, str]]:
    if summary.route is None:
        return _labelled("Reasons", [f"{count} × {shorten(reason, 400)}" for reason, count in summary.reasons.items()])
    if summary.verdict == "loaded":
        return []
    if not summary.changes:
        return [("Route", (summary.route if summary.verdict == "built" else "") or "the default")]
    texts = [] if summary.credits else _change_lines(summary.changes)
    for credit in summary.credits:
        texts += _credit_lines(credit)
    if len(texts) > _MAX_CHANGE_LINES:
        texts[_MAX_CHANGE_LINES:] = [f"and more: --json lists all {len(summary.changes)}"]
    return _labelled("Changes", texts)


def _credit_lines(credit: Credit) -> list[str]:
    low, high = credit.interval
    gain = f"{credit.speedup:.2f}× ({low:.2f} to {high:.2f}){_CREDIT_REMARKS.get(credit.status, '')}"
    lines = _change_lines(credit.changes)
    if len(credit.changes) == 1:
        return [f"{lines[0]} gives {gain}"]
    return [f"These {len(credit.changes)} together give {gain}:", *(f"  {line}" for line in lines)]


def _change_lines(changes: Mapping[str, str]) -> list[str]:
    """Regions that have the same precision are listed together."""
    regions: dict[str, list[str]] = {}
    for name, value in changes.items():
        if name.startswith(PRECISION):
            regions.setdefault(value, []).append(name.removeprefix(PRECISION))
    shared = {value: names for value, names in regions.items() if len(names) > 1}
    lines = []
    for value, names in shared.items():
        listed = f"{value} in {', '.join(names)}"
        lines += textwrap.wrap(listed, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    for name, value in changes.items():
        if not (name.startswith(PRECISION) and value in shared):
            lines.append(f"{name}={value}")
    return lines


def _figure_rows(summary: Summary) -> list[tuple[str, str]]:
    rows = []
    if summary.time_ms is not None:
        against = f", against {summary.default_time_ms:.4g} ms" if summary.changes and summary.default_time_ms else ""
        time = f"{summary.time_ms:.4g} ms {OBJECTIVES[summary.objective].time_label}".rstrip()
        rows.append(("Time", f"{time}{against}" + (f" ({summary.method})" if summary.method else "")))
    if summary.pace:
        rows += _labelled("Tokens", pace_texts(summary))
    if summary.sustained_speedup:
        rows.append(("Sustained", f"{summary.sustained_speedup:.3f}× with each engine running without a pause"))
    if summary.conditions:
        rows.append(("GPU", summary.conditions.describe()))
    if summary.engine_bytes:
        other = summary.default_engine_bytes if summary.changes else None
        rows.append(("Size", megabytes(summary.engine_bytes) + (f", against {megabytes(other)}" if other else "")))
    if rival := summary.rival:
        low, high = rival.interval
        rows.append(("Closest", f"{shorten(rival.changes, 200)}: {rival.speedup:.3f}× ({low:.3f} to {high:.3f})"))
    if len(summary.shapes) > 1:
        rows += _labelled("Shapes", _shape_texts(summary.shapes))
    if summary.loss:
        losses = [f"{shorten(name, 40)} {loss:.3g}" for name, loss in summary.loss.items()]
        more = f" and {len(losses) - _MAX_OUTPUTS} more" if len(losses) > _MAX_OUTPUTS else ""
        rows.append(("Loss", ", ".join(losses[:_MAX_OUTPUTS]) + more))
    if summary.answers:
        rows.append(("Top-1", summary.answers))
    if summary.reference:
        rule = f"{summary.over or ''} {summary.algorithm} ≤ {summary.epsilon:.3g}".lstrip()
        rows.append(("Rule", f"{rule}, against {_references(summary.reference)}"))
    if summary.promise:
        rows.append(("Bound", summary.promise))
    return rows


def _shape_texts(by_shapes: Mapping[str, float]) -> list[str]:
    """Of many shapes, only those with the least and the most gain."""
    gains = brief_shapes(by_shapes)
    if len(gains) <= _MAX_SHAPES:
        return [f"{gain:.2f}× at {shapes}" for shapes, gain in gains]
    gains.sort(key=lambda each: each[1])
    (worst, least), (best, most) = gains[0], gains[-1]
    return [f"{least:.2f}× at {worst}, the least of {len(gains)} shapes", f"{most:.2f}× at {best}, the most"]


def _references(source: str) -> str:
    return _REFERENCES.get(source, f"references from {source}")


def pace_texts(summary: Summary) -> list[str]:
    pace, default = summary.pace, summary.default_pace
    if pace is None:
        return []
    first, later = f"{pace.first_token_ms:.4g} ms to the first", f"{pace.tokens_per_second:,.1f} tokens a second"
    if default is None:
        return [first, later]
    return [f"{first}, against {default.first_token_ms:.4g} ms", f"{later}, against {default.tokens_per_second:,.1f}"]


def brief_shapes(by_shapes: Mapping[str, float]) -> list[tuple[str, float]]:
    """Each list of shapes cut down to the inputs that tell the lists apart, less those that only follow another."""
    parsed = [dict(split_pairs(shapes)) for shapes in by_shapes]
    columns: dict[tuple[str | None, ...], str | None] = {}
    for name in parsed[0] if parsed else ():
        if len(set(column := tuple(each.get(name) for each in parsed))) > 1:
            columns.setdefault(column, name)
    names = list(columns.values())[:_MAX_OUTPUTS]
    texts = (",".join(f"{name}:{each.get(name)}" for name in names) for each in parsed)
    return [(text or shapes, figure) for text, (shapes, figure) in zip(texts, by_shapes.items(), strict=True)]


def _detail_rows(summary: Summary) -> list[tuple[str, str]]:
    layers = [shorten(layer_text(change), 160) for change in summary.layers[:_MAX_LAYERS]]
    others = [f"{each.epsilon:g} would give {alternative_text(each)}" for each in summary.alternatives]
    recipes = [recipe_text(recipe, summary) for recipe in summary.recipes]
    return _labelled("Recipes", recipes) + _labelled("Layers", layers) + _labelled("Other ε", others)


def layer_text(change: LayerChange) -> str:
    is_timed = change.before_ms is not None and change.after_ms is not None
    times = f"{change.before_ms:.3g} → {change.after_ms:.3g} ms: " if is_timed else ""
    places = f" in {change.places} places" if change.places > 1 else ""
    where = f", {'such as ' * (change.places > 1)}at {change.nodes[0]}" if change.nodes else ""
    return f"{times}{shorten(change.before, 50)} → {shorten(change.after, 50)}{places}{where}"


def alternative_text(each: Alternative) -> str:
    gain = f"about {each.estimate:.2f}×" if each.estimate else f"about {each.time_ms or 0:.4g} ms"
    size = f", at {megabytes(each.engine_bytes)}" if each.engine_bytes else ""
    rough = " (its check was stopped early, so it may need a larger ε)" if each.is_rough else ""
    changes = f", {each.changes}" if len(each.changes) <= _MAX_ALTERNATIVE else ""
    return f"{gain}{size}: trial {each.iter}{changes}{rough}"


def _file_rows(summary: Summary) -> list[tuple[str, str]]:
    counts = ", ".join(f"{count} {status}" for status, count in summary.trials.items() if count) or "none"
    rows = [("Trials", f"{counts}, on {summary.backend}"), ("Engine", summary.engine), ("Cache", summary.cache)]
    return [(label, text) for label, text in rows if text]


def _advice(summary: Summary) -> list[str]:
    if summary.cache is None:
        return (
            []
            if summary.engine or summary.verdict in ("failed", "loaded")
            else ["To keep the engine, give --saveEngine."]
        )
    resume = _resume_command(summary.cache)
    if summary.shortfall and summary.shortfall.flag == "maxTrials" and summary.verdict != "failed":
        limit = sum(summary.trials.values()) + summary.shortfall.routes
        return [f"To go on: {_resume_command(summary.cache, f'--maxTrials={limit}')}"]
    if summary.shortfall and summary.shortfall.seconds_for_answer:
        limit = math.ceil(summary.shortfall.seconds_for_answer)
        return [f"To go on: {_resume_command(summary.cache, f'--tuningTimeOut={limit}')}"]
    if summary.verdict == "unconfirmed" and summary.estimate is None and summary.route is not None:
        return [f"To time it again, once the machine is quiet: {resume}"]
    if summary.verdict == "failed" and summary.trials["inaccurate"] == 0:
        return [f"To try again, once the cause is mended: {resume} --retryFailed"]
    if summary.shortfall:
        return [f"To go on: {resume}"]
    if summary.confirmed_earlier and not summary.complete:
        return [f"The sweep has not ended. To go on, with a larger --maxTrials if that stopped it: {resume}"]
    if not summary.complete and summary.verdict not in ("unconfirmed", "failed"):
        return [f"A budget ended the search. To go on, with a larger --maxTrials if that was it: {resume}"]
    return []


def _resume_command(cache: str, *budget: str) -> str:
    return shell_command(["tuner", "run", "--continue", *budget, "--tuningCacheFile", cache])


def _folder_usage(summary: Summary) -> list[str]:
    if summary.engine is None:
        return []
    if summary.engine.endswith(MANIFEST):
        return ["To get the models as a folder, add --continue --saveEngine FOLDER."]
    if traits_of(summary.backend).usage is None:
        return []
    return [f"Point the program at the models in {summary.engine}."]


def _usage(summary: Summary) -> list[str]:
    if summary.recording:
        return _folder_usage(summary)
    snippet = traits_of(summary.backend).usage
    if snippet is None or summary.engine is None or summary.route is None:
        return []
    route = dict(token.partition("=")[::2] for token in summary.route.split())
    code = snippet(summary.engine, route).strip().split("\n")
    return ["Open the engine with tuner.load_engine, or without this package:", "", *(f"    {line}" for line in code)]
