"""Grouping heavy operators that are alike.

Matrix products of one role (the same weight shape, as in every layer of a transformer) are alike in what they gain and
lose. Convolutions gain only where their neighbours are converted too, so they go in runs of whole blocks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import onnx_ir as ir

from tuner.graph.editor import reads
from tuner.precision.operators import Operator

MIN_REGIONS, MAX_REGIONS, MAX_OF_A_KIND = 4, 16, 12
# A smaller share of a model gains less than timing can tell, and each region costs builds.
_UNITS_PER_REGION, _ENOUGH_PRODUCT_REGIONS = 4, 7

Unit = list[Operator]
"""Operators that share the cost of converting their input, or that make up a block."""
Weigh = Callable[[Operator], float]


@dataclass(eq=False)
class Role:
    """Units that are alike, and the number of regions to cut them into."""

    units: list[Unit]
    shares: int = 1

    @property
    def operators(self) -> list[Operator]:
        return [operator for unit in self.units for operator in unit]

    def spans(self) -> Iterator[range]:
        edges = [len(self.units) * share // self.shares for share in range(self.shares + 1)]
        return (range(start, end) for start, end in pairwise(edges))

    def suffix(self, span: range) -> str:
        return "" if len(self.units) == 1 else numbers(span)

    def within(self, span: range) -> list[Operator]:
        return [operator for index in span for operator in self.units[index]]


def numbers(span: range) -> str:
    return f":{span[0]}" if len(span) == 1 else f":{span[0]}_{span[-1]}"


def product_roles(
    products: Sequence[Operator], source: Callable[[Operator], ir.Value], weigh: Weigh, most: int = MAX_OF_A_KIND
) -> list[Role]:
    # Products of one input, such as query, key and value, share the cost and the loss of converting it.
    by_input = defaultdict(list)
    for operator in products:
        by_input[source(operator)].append(operator)
    by_shape = defaultdict(list)
    for unit in by_input.values():
        by_shape[tuple(sorted(operator.channels for operator in unit))].append(unit)
    roles = [Role(units) for units in by_shape.values()]
    if len(roles) <= most:
        return roles
    small = set(sorted(roles, key=lambda role: -sum(map(weigh, role.operators)))[most - 1 :])
    rest = Role([unit for role in roles if role in small for unit in role.units])
    return [*(role for role in roles if role not in small), rest]


def part_if_few(roles: Sequence[Role]) -> None:
    if sum(len(role.units) for role in roles) < MIN_REGIONS:
        for role in roles:
            role.units = [[operator] for operator in role.operators]


def product_regions(roles: Sequence[Role]) -> int:
    """How many they are worth."""
    wanted = sum(len(role.units) for role in roles) // _UNITS_PER_REGION
    return min(max(wanted, _ENOUGH_PRODUCT_REGIONS), MAX_OF_A_KIND)


def share_out(roles: Sequence[Role], regions: int, weigh: Weigh) -> None:
    """Keep cutting the role whose regions weigh most."""
    weights = {role: sum(map(weigh, role.operators)) for role in roles}
    for _ in range(regions - len(roles)):
        if divisible := [role for role in roles if role.shares < len(role.units)]:
            max(divisible, key=lambda role: weights[role] / role.shares).shares += 1


def gaps(graph: ir.Graph, convolutions: Sequence[Operator]) -> list[int]:
    """The fewest tensors that cross between each two, which is least between a network's blocks."""
    sources = {operator.node for operator in convolutions}
    graphs = dict.fromkeys([graph, *(operator.node.graph for operator in convolutions)])
    crossing = {each: _crossing(each, sources) for each in graphs if each is not None}
    places = {node: place for each in crossing for place, node in enumerate(each)}
    return [
        min(crossing[a.graph][places[a] : places[b]]) if a.graph is b.graph and a.graph is not None else 0
        for a, b in pairwise(operator.node for operator in convolutions)
    ]


def block_gap(between: Sequence[int]) -> int:
    """The widest gap that still counts as lying between two blocks."""
    return sorted(between)[min(len(between), MAX_OF_A_KIND // 2) - 1] if between else 0


def _crossing(graph: ir.Graph, sources: set[ir.Node]) -> list[int]:
    """How many tensors that stem from the `sources` nodes are still needed after each node."""
    made: dict[ir.Value, int] = {}
    last_read: dict[ir.Value, int] = {}
    for place, node in enumerate(graph):
        used = [value for value in reads(node) if value in made]
        last_read.update(dict.fromkeys(used, place))
        if node in sources or (used and node.op_type != "Shape"):
            made.update(dict.fromkeys(node.outputs, place))
    changes = [0] * len(graph)
    for value, place in last_read.items():
        changes[made[value]] += 1
        changes[place] -= 1
    return list(accumulate(changes))
