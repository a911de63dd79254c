"""Each model's profiles, from the shapes of all its recorded calls and from any shape flags."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tuner.core.lists import split_pairs
from tuner.core.shape_flags import ProfileText
from tuner.core.shapes import Shapes, unknown_name
from tuner.core.tensors import TensorSpec
from tuner.data.names import matches
from tuner.data.options import DataOptions
from tuner.data.samples.profiles import Resolved, ShapeFlags


def resolve_shapes(settings: DataOptions, inputs: Sequence[TensorSpec], calls: Sequence[Shapes]) -> Resolved:
    """A flag's entry is for each model that has that input."""
    names = [spec.name for spec in inputs]
    profiles = []
    for given in settings.all_profiles:
        profiles.append(ProfileText(*(_entries_for(text, names) for text in (given.min, given.opt, given.max))))
    return ShapeFlags(replace(settings, profiles=tuple(profiles)), inputs).resolve(calls)


def check_input_names(settings: DataOptions, names: Sequence[str]) -> None:
    """`names` are the inputs of all the models."""
    for given in settings.all_profiles:
        for flag, text in {"--minShapes": given.min, "--optShapes": given.opt, "--maxShapes": given.max}.items():
            for pattern, _ in split_pairs(text) if text else ():
                if pattern is not None and not any(matches(pattern, name) for name in names):
                    raise unknown_name(flag, pattern, "input", names)


def mean_rows(calls: Sequence[Shapes]) -> float:
    """Of the mean call, as a share of the largest's. A cache grows while rows do not, so the least input counts."""
    sizes = [{name: abs(math.prod(shape)) for name, shape in shapes.items()} for shapes in calls]
    largest = {name: max(each[name] for each in sizes) for name in sizes[0]}
    rows = 0.0
    for each in sizes:
        rows += min((size / largest[name] for name, size in each.items() if size), default=1.0)
    return rows / len(calls)


def _entries_for(text: str | None, names: Sequence[str]) -> str | None:
    entries = []
    for pattern, shape in split_pairs(text) if text else ():
        if pattern is None:
            entries.append(shape)
        elif any(matches(pattern, name) for name in names):
            entries.append(f"'{pattern}':{shape}")
    return ",".join(entries) or None
