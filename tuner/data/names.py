"""Tensor names with wildcards: matching them, and shortening the long lists of a model with a cache."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from tuner.core.shapes import Shapes, format_shapes
from tuner.core.text import shorten

T = TypeVar("T")
_MIN_GROUP = 4
"""Fewer names are clearer written out than as a pattern."""
_MAX_LISTED = 4
_MAX_NAME_WIDTH = 60
_MAX_SHAPES_WIDTH = 200


def matches(pattern: str, name: str) -> bool:
    """Only `*` is special, since tensor names hold brackets and question marks."""
    if pattern == name:
        return True
    escaped = re.sub(r"[\[?]", r"[\g<0>]", pattern)
    return "*" in pattern and fnmatchcase(name, escaped)


def best_match(patterns: Collection[str], name: str) -> str | None:
    """The name itself, else the longest pattern that matches it."""
    if name in patterns:
        return name
    found = [pattern for pattern in patterns if matches(pattern, name)]
    return max(found, key=_specificity, default=None)


def _specificity(pattern: str) -> tuple[int, str]:
    return len(pattern.replace("*", "")), pattern


def grouped(values: Mapping[str, T], others: Iterable[str] = ()) -> dict[str, T]:
    """Numbered names that share a value, as one pattern. No pattern takes in any of `others`."""
    everything = {*values, *others}
    patterns: dict[str, str] = {}
    for with_tail in (False, True):
        ungrouped = [name for name in values if name not in patterns]
        for pattern, names in _by_pattern(ungrouped, with_tail).items():
            if len(names) < _MIN_GROUP or any(values[name] != values[names[0]] for name in names):
                continue
            matched = sum(matches(pattern, name) for name in everything)
            if matched == len(names):
                patterns.update(dict.fromkeys(names, pattern))
    return {patterns.get(name, name): value for name, value in values.items()}


def _by_pattern(names: Iterable[str], with_tail: bool) -> dict[str, list[str]]:
    """`past.0.key` falls under `past.*`, or with its tail under `past.*.key`."""
    groups = defaultdict(list)
    for name in names:
        parts = re.split(r"\d+", name)
        if len(parts) == 1 or "*" in name:
            continue
        tail = parts[-1] if with_tail else ""
        groups[f"{parts[0]}*{tail}"].append(name)
    return groups


def brief_names(names: Iterable[str], others: Iterable[str] = ()) -> str:
    shown = [repr(shorten(name, _MAX_NAME_WIDTH)) for name in grouped(dict.fromkeys(names), others)]
    text = ", ".join(shown[:_MAX_LISTED])
    if len(shown) > _MAX_LISTED:
        text += f" and {len(shown) - _MAX_LISTED} more"
    return text


def shapes_flag(shapes: Shapes, others: Iterable[str] = ()) -> str:
    """As --shapes takes them."""
    return format_shapes(grouped(shapes, others))


def brief_shapes(shapes: Shapes, others: Iterable[str] = ()) -> str:
    return shorten(shapes_flag(shapes, others), _MAX_SHAPES_WIDTH)
