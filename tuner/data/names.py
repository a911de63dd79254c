"""Tensor names with wildcards: matching them, and shortening the long lists of a model with a cache."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from tuner.core.shapes import Shapes, format_shapes
from tuner.core.text import shorten

T = TypeVar("T")
_MIN_GROUP, _MAX_LISTED, _MAX_SHAPES_WIDTH = 4, 4, 200


def matches(pattern: str, name: str) -> bool:
    """Only `*` is special, since tensor names hold brackets and question marks."""
    return pattern == name or ("*" in pattern and fnmatchcase(name, re.sub(r"[\[?]", r"[\g<0>]", pattern)))


def best_match(patterns: Collection[str], name: str) -> str | None:
    """The name itself, else the longest pattern that matches it."""
    if name in patterns:
        return name
    found = (pattern for pattern in patterns if matches(pattern, name))
    return max(found, key=lambda pattern: (len(pattern.replace("*", "")), pattern), default=None)


def grouped(values: Mapping[str, T], others: Iterable[str] = ()) -> dict[str, T]:
    """Numbered names that share a value, as one pattern. No pattern takes in any of `others`."""
    everything = {*values, *others}
    patterns: dict[str, str] = {}
    for with_tail in (False, True):
        groups = defaultdict(list)
        for name in values:
            if name not in patterns and len(parts := re.split(r"\d+", name)) > 1 and "*" not in name:
                groups[f"{parts[0]}*{parts[-1] if with_tail else ''}"].append(name)
        for pattern, names in groups.items():
            is_alike = len(names) >= _MIN_GROUP and all(values[name] == values[names[0]] for name in names)
            if is_alike and sum(matches(pattern, name) for name in everything) == len(names):
                patterns |= dict.fromkeys(names, pattern)
    return {patterns.get(name, name): value for name, value in values.items()}


def brief_names(names: Iterable[str], others: Iterable[str] = ()) -> str:
    shown = [repr(shorten(name, 60)) for name in grouped(dict.fromkeys(names), others)]
    more = len(shown) - _MAX_LISTED
    return ", ".join(shown[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")


def shapes_flag(shapes: Shapes, others: Iterable[str] = ()) -> str:
    """As --shapes takes them."""
    return format_shapes(grouped(shapes, others))


def brief_shapes(shapes: Shapes, others: Iterable[str] = ()) -> str:
    return shorten(shapes_flag(shapes, others), _MAX_SHAPES_WIDTH)
