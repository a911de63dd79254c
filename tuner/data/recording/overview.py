"""What a recording holds, in a few sentences."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from tuner.data.recording.layout import PROBLEMS
from tuner.data.recording.reader import Input, RecordedModel, Request
from tuner.data.recording.writer import has_left_out_requests

_MAX_PROBLEMS = 5


def describe_calls(models: Sequence[RecordedModel], requests: Sequence[Request]) -> str:
    calls: Counter[str] = Counter()
    milliseconds: dict[str, float] = defaultdict(float)
    for request in requests:
        for call in request:
            calls[call.model] += 1
            milliseconds[call.model] += call.ms
    total_ms = sum(milliseconds.values()) or 1.0
    shares = []
    for model in models:
        if calls[model.key]:
            share = milliseconds[model.key] / total_ms
            shares.append(f"{model.name} ({_count(calls[model.key], 'call')}, {share:.0%} of the time)")
    return f"{_count(len(requests), 'request')} of {', '.join(shares)}"


def describe_links(requests: Sequence[Request]) -> str:
    floats: list[Input] = []
    for request in requests:
        for call in request:
            floats += [given for given in call.inputs.values() if given.dtype.startswith("float")]
    linked = [given for given in floats if given.link]
    if not linked:
        return "No input could be linked to an earlier output, so each call is a request of its own."
    share = _elements(linked) / max(1, _elements(floats))
    return (
        f"{len(linked):,} of {len(floats):,} floating-point inputs are linked to an earlier output, "
        f"and hold {share:.1%} of their values. The other inputs are replayed as recorded."
    )


def describe_gaps(folder: Path) -> list[str]:
    """Why the recording does not hold every call."""
    lines = []
    if has_left_out_requests(folder):
        lines.append("The program made more requests than the limit allows, so these are a random sample of them.")
    if (folder / PROBLEMS).is_file():
        for problem in (folder / PROBLEMS).read_text(errors="replace").splitlines()[:_MAX_PROBLEMS]:
            lines.append(f"Some calls could not be recorded. {problem}")
    return lines


def _elements(inputs: Sequence[Input]) -> int:
    return sum(math.prod(given.shape) for given in inputs)


def _count(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"
