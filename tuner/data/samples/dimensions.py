"""How the dynamic axes of a model's inputs depend on each other, by their names and by what the samples show."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from tuner.core.shapes import Shapes, is_batch
from tuner.core.tensors import Interface, Shape, TensorSpec

_SEQUENCE = re.compile(r"(sequence|seq)(_?len(gth)?)?")
_TOTAL = re.compile(r"total_?(seq|len)")
_MAX_COMPARED_AXES = 24
"""Each is compared with every pair of the others, so the work grows with the cube of this."""


class _Rule(NamedTuple):
    """One size is the sum or the product of others."""

    whole: Hashable
    parts: tuple[Hashable, Hashable]
    is_product: bool = False

    def combine(self, left: int, right: int) -> int:
        if self.is_product:
            return left * right
        return left + right


def _named_sums(symbols: Iterable[str]) -> Iterator[tuple[str, str, str]]:
    """Symbols such as `a + b`, and a decoder's total length, which exporters also write as `past + 1`."""
    known = dict.fromkeys(symbols)
    pasts = [symbol for symbol in known if symbol.startswith("past") and "+" not in symbol]
    news = [symbol for symbol in known if _SEQUENCE.fullmatch(symbol)]
    is_decoder = len(pasts) == len(news) == 1
    for symbol in known:
        terms = [term.strip() for term in symbol.split("+")]
        if len(terms) == 2 and known.keys() >= set(terms):
            yield symbol, terms[0], terms[1]
        elif is_decoder and (_TOTAL.match(symbol) or terms == [pasts[0], "1"]):
            yield symbol, pasts[0], news[0]


def _solve(sizes: dict[Hashable, int], rules: Iterable[_Rule]) -> None:
    """Add each size that follows from two that are known."""
    for rule in rules:
        left, right = rule.parts
        if left in sizes and right in sizes:
            sizes.setdefault(rule.whole, rule.combine(sizes[left], sizes[right]))
        if rule.is_product or rule.whole not in sizes:
            continue
        for known, unknown in ((left, right), (right, left)):
            if known in sizes and sizes[rule.whole] >= sizes[known]:
                sizes.setdefault(unknown, sizes[rule.whole] - sizes[known])


def _where_they_agree(found: Mapping[Hashable, set[int]]) -> dict[Hashable, int]:
    return {key: min(sizes) for key, sizes in found.items() if len(sizes) == 1}


def symbol_sizes(specs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> dict[str, int]:
    """The size that these shapes give to each named dimension, where they agree."""
    symbols = []
    found: dict[Hashable, set[int]] = defaultdict(set)
    for spec in specs:
        shape = () if spec.is_shape else shapes.get(spec.name, ())
        for axis, dim in enumerate(spec.dims or ()):
            if not isinstance(dim, str):
                continue
            symbols.append(dim)
            if axis < len(shape):
                found[dim].add(shape[axis])
    sizes = _where_they_agree(found)
    _solve(sizes, [_Rule(whole, (left, right)) for whole, left, right in _named_sums(symbols)])
    return {str(symbol): size for symbol, size in sizes.items()}


def shape_from_symbols(spec: TensorSpec, sizes: Mapping[str, int], batch: int | None = None) -> Shape | None:
    """`batch` is the size of a batch axis that `sizes` omits."""
    if spec.dims is None or spec.is_shape:
        return None
    shape = []
    for axis, dim in enumerate(spec.dims):
        if isinstance(dim, int):
            shape.append(dim)
        elif dim is not None and dim in sizes:
            shape.append(sizes[dim])
        elif batch is not None and is_batch(spec, axis):
            shape.append(batch)
        else:
            return None
    return tuple(shape)


def output_shapes(interface: Interface, inputs: Mapping[str, Shape]) -> dict[str, Shape | None]:
    """As declared, which may be wrong."""
    sizes = symbol_sizes((*interface.inputs, *interface.outputs), inputs)
    return {spec.name: shape_from_symbols(spec, sizes) for spec in interface.outputs}


def _open_axes(specs: Sequence[TensorSpec]) -> Iterator[tuple[TensorSpec, int, str | None]]:
    for spec in specs:
        if spec.is_shape:
            continue
        for axis, dim in enumerate(spec.dims or ()):
            if not isinstance(dim, int):
                yield spec, axis, dim


class Dimensions:
    """Groups the axes that are always equal, and finds those that are the sum or product of two others."""

    def __init__(self, specs: Sequence[TensorSpec], samples: Sequence[Shapes]) -> None:
        self._groups: dict[tuple[str, int], Hashable] = {}
        """Of each open axis of each input."""
        self._seen: dict[Hashable, tuple[int, ...]] = {}
        """Each group's size in each sample."""
        by_symbol: dict[str, Hashable] = {}
        batches = set()
        for spec, axis, symbol in _open_axes(specs):
            sizes = tuple(shapes[spec.name][axis] for shapes in samples)
            group: Hashable = sizes
            if len(set(sizes)) < 2:
                # Sizes that never vary may be equal by chance, so only their names can join them.
                group = (symbol or (spec.name, axis), sizes)
            self._groups[spec.name, axis] = group
            self._seen[group] = sizes
            by_symbol[symbol or ""] = group
            if is_batch(spec, axis):
                batches.add(group)
        self._rules: list[_Rule] = []
        for rule in self._candidate_rules(by_symbol, batches):
            is_explained = any(rule.whole == earlier.whole for earlier in self._rules)
            if rule.whole not in rule.parts and not is_explained and self._holds(rule):
                self._rules.append(rule)

    def _candidate_rules(self, by_symbol: Mapping[str, Hashable], batches: set[Hashable]) -> Iterator[_Rule]:
        """The likeliest first. Nothing is ever added to a batch size."""
        for symbol, left, right in _named_sums(by_symbol):
            yield _Rule(by_symbol[symbol], (by_symbol[left], by_symbol[right]))
        groups = list(self._seen)[:_MAX_COMPARED_AXES]
        for whole in groups:
            if len(set(self._seen[whole])) < 2:
                continue
            others = [group for group in groups if group != whole]
            for pair in combinations(others, 2):
                if batches.isdisjoint(pair):
                    yield _Rule(whole, pair)
            for pair in combinations(others, 2):
                yield _Rule(whole, pair, is_product=True)

    def _holds(self, rule: _Rule) -> bool:
        left, right = rule.parts
        return self._seen[rule.whole] == tuple(map(rule.combine, self._seen[left], self._seen[right]))

    def complete(self, stated: Shapes, rest: Shapes) -> Shapes:
        """The shapes of one call: those stated, and for the other inputs what follows from them, else `rest`."""
        sizes = self._sizes(stated)
        _solve(sizes, self._rules)
        wholes = {rule.whole for rule in self._rules}
        fallback = self._sizes(rest)
        # Parts come first, so that each whole can follow from them.
        for group in sorted(fallback, key=wholes.__contains__):
            sizes.setdefault(group, fallback[group])
            _solve(sizes, self._rules)
        completed = {}
        for name, shape in rest.items():
            groups = [self._groups.get((name, axis)) for axis in range(len(shape))]
            completed[name] = tuple(map(sizes.get, groups, shape))
        return completed | stated

    def _sizes(self, shapes: Shapes) -> dict[Hashable, int]:
        """A group is left out where these shapes set its axes apart."""
        found: dict[Hashable, set[int]] = defaultdict(set)
        for (name, axis), group in self._groups.items():
            if name in shapes:
                found[group].add(shapes[name][axis])
        return _where_they_agree(found)
