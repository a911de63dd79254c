"""Arithmetic on sizes that are not known until a model runs."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Array
from tuner.graph.editor import attribute

_KEEP_ORDER = ("Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Size:
    """A positive factor times some unknowns, none of which is negative."""

    factor: int
    symbols: tuple[int, ...]


Dim = int | Size
Namer = Callable[[Hashable], Size]
"""Gives the same unknown for the same key."""


def product(dims: Iterable[Dim]) -> Dim:
    """Of sizes, and so of nothing negative."""
    factor = 1
    symbols: list[int] = []
    for dim in dims:
        if isinstance(dim, Size):
            factor *= dim.factor
            symbols += dim.symbols
        else:
            factor *= dim
    return Size(factor, tuple(sorted(symbols))) if factor and symbols else factor


def total(dims: Sequence[Dim], symbol: Namer) -> Size:
    """Of sizes that are not all fixed. The same ones in any order give the same unknown."""
    return symbol(frozenset(Counter(dims).items()))


def divided(whole: Dim, part: Dim) -> Dim | None:
    """None unless it divides exactly, whatever the unknowns are."""
    top, bottom = (dim if isinstance(dim, Size) else Size(dim, ()) for dim in (whole, part))
    if bottom.factor <= 0 or top.factor % bottom.factor or Counter(bottom.symbols) - Counter(top.symbols):
        return None
    left = Counter(top.symbols) - Counter(bottom.symbols)
    return product([Size(top.factor // bottom.factor, tuple(left.elements()))])


def shape_content(node: ir.Node, inputs: Sequence[Any], shape: tuple[Any, ...], symbol: Namer) -> Array | None:
    """What one of the operators that compute shapes gives for these arrays of `Dim`. Its `shape` is fixed and small."""
    kind = node.op_type
    first: Any = inputs[0] if inputs else None
    are_others_fixed = not any(isinstance(each, Size) for array in inputs[1:] for each in array.flat)
    result: Any = None
    if kind in _KEEP_ORDER or (kind == "Cast" and attribute(node, "to") == ir.DataType.INT64):
        result = first
    elif kind == "Concat":
        result = np.concatenate(inputs, attribute(node, "axis"))
    elif kind == "ConstantOfShape":
        result = np.full(shape, attribute(node, "value").numpy().item(), object)
    elif kind == "Gather" and are_others_fixed and _are_within(inputs[1], first):
        result = np.take(first, inputs[1].astype(int), attribute(node, "axis", 0))
    elif kind == "Slice" and are_others_fixed and len(inputs) > 2 and len(shape) == 1:
        step = inputs[4].item() if len(inputs) > 4 else 1
        result = inputs[0][inputs[1].item() : inputs[2].item() : step]
    elif kind in ("Abs", "Add", "Div", "Equal", "Mul", "Where"):
        result = np.frompyfunc(partial(_element, kind, symbol), len(inputs), 1)(*inputs)
    array = np.array(result, object)
    if array.size != product(shape) or any(each is None for each in array.flat):
        return None
    return array.reshape(shape)


def _are_within(indices: Array, data: Any) -> bool:
    return data.ndim == 1 and all(-len(data) <= index < len(data) for index in indices.flat)


def _element(kind: str, symbol: Namer, *operands: Any) -> Dim | None:
    first, *others = operands
    if kind == "Where":
        return others[0] if first else others[1]  # type: ignore[no-any-return]
    if kind == "Abs":
        return first if isinstance(first, Size) else abs(first)
    is_fixed = not any(isinstance(each, Size) for each in operands)
    has_negative = any(not isinstance(each, Size) and each < 0 for each in operands)
    if kind == "Equal":
        is_decided = is_fixed or has_negative or first == others[0]
        return bool(first == others[0]) if is_decided else None
    if is_fixed and kind != "Div":
        return int(first + others[0] if kind == "Add" else first * others[0])
    if has_negative:
        return None
    if kind == "Add":
        return total(operands, symbol)
    return product(operands) if kind == "Mul" else divided(first, others[0])
