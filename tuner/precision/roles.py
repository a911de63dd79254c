"""Matrix products that are alike.

Products of one role (the same weight shape, as in every layer of a transformer) are alike in what they gain and lose.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import onnx_ir as ir

from tuner.graph.editor import operand
from tuner.precision.operators import Operator

_MOVES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")

Unit = list[Operator]
"""Products of one input, such as query, key and value. They share the cost and the loss of converting it."""
Work = Mapping[Operator, float]


@dataclass(eq=False)
class Role:
    """Units that are alike, in the order in which they run."""

    units: list[Unit]
    region_count: int = 1

    @property
    def operators(self) -> list[Operator]:
        return self.within(range(len(self.units)))

    def within(self, span: range) -> list[Operator]:
        operators = []
        for index in span:
            operators += self.units[index]
        return operators

    def spans(self) -> list[range]:
        """The units of each of its regions."""
        edges = [len(self.units) * index // self.region_count for index in range(self.region_count + 1)]
        return [range(start, end) for start, end in pairwise(edges)]

    def total(self, work: Work) -> float:
        return sum(work[operator] for operator in self.operators)


def find_roles(products: Sequence[Operator], work: Work, most: int) -> list[Role]:
    """Where there are more than `most`, those with least work become one."""
    by_input = defaultdict(list)
    for operator in products:
        by_input[_source(operator)].append(operator)
    by_shapes = defaultdict(list)
    for unit in by_input.values():
        by_shapes[shapes(unit)].append(unit)
    roles = [Role(units) for units in by_shapes.values()]
    if len(roles) <= most:
        return roles
    largest = sorted(roles, key=lambda role: -role.total(work))[: most - 1]
    kept = []
    rest = Role([])
    for role in roles:
        if role in largest:
            kept.append(role)
        else:
            rest.units += role.units
    return [*kept, rest]


def shapes(unit: Unit) -> tuple[tuple[int, int], ...]:
    return tuple(sorted(operator.channels for operator in unit))


def share_out(roles: Sequence[Role], region_count: int, work: Work) -> None:
    """Keep giving one more region to the role whose regions have most work."""
    totals = {role: role.total(work) for role in roles}
    for _ in range(region_count - len(roles)):
        divisible = [role for role in roles if role.region_count < len(role.units)]
        if not divisible:
            return
        heaviest = max(divisible, key=lambda role: totals[role] / role.region_count)
        heaviest.region_count += 1


def _source(operator: Operator) -> ir.Value:
    """An exporter that writes Gemm reshapes the input of each product anew."""
    value = operator.data
    node = value.producer()
    while node and node.op_type in _MOVES:
        value = operand(node, 0)
        node = value.producer()
    return value
