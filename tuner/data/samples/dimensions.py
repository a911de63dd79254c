"""How the dynamic axes of a model's inputs depend on each other, by their names and by what the samples show."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from tuner.core.shapes import Shapes, is_batch
from tuner.core.tensors import Interface, Shape, TensorSpec

_SEQUENCE = re.compile(r"(sequence|seq)(_?len(gth)?)?")
_MAX_COMPARED_AXES = 24


class _Rule(NamedTuple):
    """One size is the sum or the product of others."""

    whole: Hashable
    parts: tuple[Hashable, Hashable]
    is_product: bool = False


def _named_sums(symbols: Iterable[str]) -> Iterator[tuple[str, str, str]]:
    """Symbols such as `a + b`, and a decoder's total length, which exporters also write as `past + 1`."""
    known = dict.fromkeys(symbols)
    pasts = [symbol for symbol in known if symbol.startswith("past") and "+" not in symbol]
    news = [symbol for symbol in known if _SEQUENCE.fullmatch(symbol)]
    for symbol in known:
        terms = [term.strip() for term in symbol.split("+")]
        if len(terms) == 2 and all(term in known for term in terms):
            yield symbol, terms[0], terms[1]
        elif len(pasts) == len(news) == 1 and (re.match("total_?(seq|len)", symbol) or terms == [pasts[0], "1"]):
            yield symbol, pasts[0], news[0]


def _solve(sizes: dict[Hashable, int], rules: Iterable[_Rule]) -> None:
    """Add each size that follows from two that are known."""
    for whole, (left, right), is_product in rules:
        if left in sizes and right in sizes:
            sizes.setdefault(whole, sizes[left] * sizes[right] if is_product else sizes[left] + sizes[right])
        for known, unknown in ((left, right), (right, left)):
            if not is_product and whole in sizes and known in sizes and sizes[whole] >= sizes[known]:
                sizes.setdefault(unknown, sizes[whole] - sizes[known])


def symbol_sizes(specs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> dict[str, int]:
    """The size that these shapes give to each named dimension, where they agree."""
    found: dict[str, set[int]] = {}
    for spec in specs:
        if spec.name in shapes and not spec.is_shape:
            for dim, size in zip(spec.dims or (), shapes[spec.name], strict=False):
                if isinstance(dim, str):
                    found.setdefault(dim, set()).add(size)
    sizes: dict[Hashable, int] = {symbol: each.pop() for symbol, each in found.items() if len(each) == 1}
    symbols = (dim for spec in specs for dim in spec.dims or () if isinstance(dim, str))
    _solve(sizes, [_Rule(whole, (left, right)) for whole, left, right in _named_sums(symbols)])
    return {str(symbol): size for symbol, size in sizes.items()}


def shape_from_symbols(spec: TensorSpec, sizes: Mapping[str, int], batch: int | None = None) -> Shape | None:
    if spec.dims is None or spec.is_shape:
        return None
    shape = []
    for axis, dim in enumerate(spec.dims):
        size = dim if isinstance(dim, int) else sizes.get(dim or "", batch if is_batch(spec, axis) else None)
        if size is None:
            return None
        shape.append(size)
    return tuple(shape)


def output_shapes(interface: Interface, inputs: Mapping[str, Shape]) -> dict[str, Shape | None]:
    """As declared, which may be wrong."""
    sizes = symbol_sizes((*interface.inputs, *interface.outputs), inputs)
    return {spec.name: shape_from_symbols(spec, sizes) for spec in interface.outputs}


class Dimensions:
    """Groups the axes that are always equal, and finds those that are the sum or product of two others."""

    def __init__(self, specs: Sequence[TensorSpec], samples: Sequence[Shapes]) -> None:
        self._groups: dict[tuple[str, int], Hashable] = {}
        seen: dict[Hashable, tuple[int, ...]] = {}
        by_symbol: dict[str, Hashable] = {}
        batches = set()
        for spec in specs:
            for axis, dim in enumerate(() if spec.is_shape else spec.dims or ()):
                if not isinstance(dim, int):
                    sizes = tuple(shapes[spec.name][axis] for shapes in samples)
                    group = sizes if len(set(sizes)) > 1 else (dim or (spec.name, axis), sizes)
                    self._groups[spec.name, axis], seen[group] = group, sizes
                    by_symbol[dim or ""] = group
                    batches |= {group} if is_batch(spec, axis) else set()
        rules = [_Rule(by_symbol[whole], (by_symbol[a], by_symbol[b])) for whole, a, b in _named_sums(by_symbol)]
        groups = list(seen)[:_MAX_COMPARED_AXES]
        for whole in (group for group in groups if len(set(seen[group])) > 1):
            pairs = list(combinations((group for group in groups if group != whole), 2))
            rules += [_Rule(whole, pair) for pair in pairs if not batches & set(pair)]
            rules += [_Rule(whole, pair, is_product=True) for pair in pairs]
        self._rules: list[_Rule] = []
        for rule in rules:
            rows = zip(seen[rule.whole], *(seen[part] for part in rule.parts), strict=True)
            holds = all(whole == (a * b if rule.is_product else a + b) for whole, a, b in rows)
            if holds and rule.whole not in (*rule.parts, *(each.whole for each in self._rules)):
                self._rules.append(rule)

    def complete(self, stated: Shapes, rest: Shapes) -> Shapes:
        """The shapes of one call: those stated, and for the other inputs what follows from them, else `rest`."""
        sizes = self._sizes(stated)
        _solve(sizes, self._rules)
        wholes, fallback = {rule.whole for rule in self._rules}, self._sizes(rest)
        for group in sorted(fallback, key=lambda group: group in wholes):
            sizes.setdefault(group, fallback[group])
            _solve(sizes, self._rules)
        return {
            name: tuple(sizes.get(self._groups.get((name, axis)), size) for axis, size in enumerate(shape))
            for name, shape in rest.items()
        } | stated

    def _sizes(self, shapes: Shapes) -> dict[Hashable, int]:
        """A group is left out where these shapes set its axes apart."""
        found: dict[Hashable, set[int]] = {}
        for (name, axis), group in self._groups.items():
            if name in shapes:
                found.setdefault(group, set()).add(shapes[name][axis])
        return {group: sizes.pop() for group, sizes in found.items() if len(sizes) == 1}
