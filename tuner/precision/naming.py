"""Names and descriptions for regions."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from tuner.core.text import printable, shorten
from tuner.precision.operators import Operator

Units = Sequence[Sequence[Operator]]
_MAX_WORDS, _LONGEST = 3, 40


def labels(roles: Sequence[Units]) -> list[str]:
    """One for each role: from the module path that its nodes share, such as attention.output.dense, or from shapes."""
    paths = [_shared_path(units) for units in roles]
    repeated = [path for path, units in zip(paths, roles, strict=True) if path and len(units) > 1]
    everywhere = set.intersection(*map(set, repeated)) if len(repeated) > 1 else set()
    spoken = [".".join([word for word in path if word not in everywhere][-_MAX_WORDS:]) for path in paths]
    plain = [_from_shapes(units) for units in roles]
    uses = Counter(label.lower() for label in (*spoken, *plain))
    chosen = [
        label if 0 < len(label) <= _LONGEST and uses[label.lower()] == 1 else fallback
        for label, fallback in zip(spoken, plain, strict=True)
    ]
    return [f"{label}.{index}" if chosen.count(label) > 1 else label for index, label in enumerate(chosen)]


def matrix_shape(product: Operator) -> tuple[int, int]:
    """Inputs by outputs."""
    shape = product.weight.shape
    return shape[1 - product.output_axis], shape[product.output_axis]


def summary(operators: Sequence[Operator]) -> str:
    kinds = Counter(operator.node.op_type for operator in operators)
    first, last = (shorten(printable(str(operator.node.name)), 90) for operator in (operators[0], operators[-1]))
    counts = " and ".join(f"{number} {kind}" for kind, number in kinds.items())
    weights = sum(operator.size for operator in operators)
    return f"{counts}, {weights:,} weights: {first}{f' to {last}' if len(operators) > 1 else ''}"


def _shared_path(units: Units) -> list[str]:
    if units[0][0].is_convolution:
        return []
    paths = [str(operator.node.name).split("/")[:-1] for unit in units for operator in unit]
    shared = [part for part in paths[0] if all(part in path for path in paths)]
    # PyTorch writes the first of a sequence as /head/head.0/.
    shared = [part for part, following in pairwise([*shared, ""]) if not following.startswith(f"{part}.")]
    words = [word for part in shared if (word := re.sub(r"[^A-Za-z0-9]+", "_", part).strip("_"))]
    return words if any(not word.isdigit() for word in words) else []


def _from_shapes(units: Units) -> str:
    if units[0][0].is_convolution:
        return "conv"
    shapes = {tuple(sorted(map(matrix_shape, unit))) for unit in units}
    if len(shapes) > 1:
        return "matmul"
    (unit,) = shapes
    return f"matmul_{unit[0][0]}x{sum(outputs for _, outputs in unit)}"
