"""Knapsack instances in whole numbers, so that every sum is exact: read from a file, or generated."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from workloads.errors import WorkloadError
from workloads.files import Line, read_lines

MAX_ITEMS = 10**7
_NUMBER = re.compile(r"[+-]?(\d{1,100}\.?\d{0,100}|\.\d{1,100})([eE][+-]?\d{1,2})?")
_HEADER = "the file must start with the number of items and the capacity."

Exact = int | Fraction


@dataclass(frozen=True)
class Instance:
    """Values and weights count units, whose sizes in the user's terms are `value_unit` and `weight_unit`."""

    values: Sequence[int]
    weights: Sequence[int]
    capacity: int
    value_unit: Fraction = Fraction(1)
    weight_unit: Fraction = Fraction(1)

    def value_of(self, items: Iterable[int]) -> Fraction:
        return sum(self.values[item] for item in items) * self.value_unit

    def weight_of(self, items: Iterable[int]) -> Fraction:
        return sum(self.weights[item] for item in items) * self.weight_unit

    def reduced(self) -> tuple[list[int], Instance]:
        """The items that could be worth taking, and the smallest equivalent instance over just those."""
        useful = [item for item, value in enumerate(self.values) if value > 0 and self.weights[item] <= self.capacity]
        values, weights = [self.values[item] for item in useful], [self.weights[item] for item in useful]
        value_step, weight_step = math.gcd(*values) or 1, math.gcd(*weights) or 1
        return useful, Instance(
            [value // value_step for value in values],
            [weight // weight_step for weight in weights],
            min(self.capacity, sum(weights)) // weight_step,
            self.value_unit * value_step,
            self.weight_unit * weight_step,
        )

    def value_type(self) -> np.dtype[np.generic]:
        return exact_type(sum(self.values))


def exact_type(largest: int, narrowest: DTypeLike = np.int32) -> np.dtype[np.generic]:
    """The narrowest type that holds `largest`: Python's own integers where no engine's type does."""
    return np.dtype(narrowest if largest < 2**31 else np.int64 if largest < 2**63 else object)


def generate(items: int, capacity: int, seed: int) -> Instance:
    """Pisinger's uncorrelated class: values and weights drawn from 1 to 1,000."""
    values, weights = np.random.default_rng(seed).integers(1, 1001, (2, items))
    return Instance(values.tolist(), weights.tolist(), capacity)


def read(path: Path) -> Instance:
    """Pisinger's format (`n capacity`, items, perhaps a 0/1 solution) or kplib's (`n`, `capacity`, items)."""
    lines = read_lines(path)
    first = next(lines, None)
    if first is None:
        raise WorkloadError(f"{path} is empty: {_HEADER}")
    header = [(line, field) for line in (first, *islice(lines, len(first.fields) == 1)) for field in line.fields]
    if len(header) != 2:
        raise header[-1][0].error(_HEADER)
    count, capacity = _number(*header[0], "number of items"), _number(*header[1], "capacity")
    if count.denominator != 1:
        raise first.error("the number of items must be a whole number.")
    if count > MAX_ITEMS:
        raise first.error(f"the number of items, which comes first, is over the limit of {MAX_ITEMS:,}.")
    values, weights = _items(first, lines, int(count))
    value_scale, weight_scale = (math.lcm(*(number.denominator for number in side)) for side in (values, weights))
    return Instance(
        [int(value * value_scale) for value in values],
        [int(weight * weight_scale) for weight in weights],
        math.floor(capacity * weight_scale),
        Fraction(1, value_scale),
        Fraction(1, weight_scale),
    )


def _items(first: Line, lines: Iterator[Line], count: int) -> tuple[list[Exact], list[Exact]]:
    values, weights = [], []
    for line in islice(lines, count):
        if len(line.fields) != 2:
            raise line.error(f"each of the {count} items is two numbers, `value weight`, with a point for decimals.")
        values.append(_number(line, line.fields[0], "value"))
        weights.append(_number(line, line.fields[1], "weight"))
    if len(values) < count:
        raise first.error(f"{count} items are announced, but {len(values)} follow. Correct the count.")
    rest = list(islice(lines, 2))
    if rest and len(rest[0].fields) == count and set(rest[0].fields) <= {"0", "1"}:
        rest = rest[1:]
    if rest:
        raise rest[0].error(f"this comes after the {count} items that were announced. Correct the count.")
    return values, weights


def _number(line: Line, field: str, role: str) -> Exact:
    if not _NUMBER.fullmatch(field):
        raise line.error(f"the {role} must be a number.")
    number = int(field) if field.isdecimal() else Fraction(field)  # Fractions are many times slower.
    if number < 0:
        raise line.error(f"the {role} must not be negative.")
    return number
