"""Splitting a model's heavy operators into a few regions, from its structure alone.

Matrix products of one role (the same weight shape, as in every layer of a transformer) are alike in what they gain and
lose, so a region is one role over a range of layers. Convolutions gain only where their neighbours are converted too,
so a region is a run of whole blocks.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import onnx_ir as ir

from routes.knobs import Knob, Knobs
from tuner.backends.families import PRECISION
from tuner.backends.precision import PrecisionTraits
from tuner.graph.editing import reads
from tuner.graph.opening import open_graph
from tuner.precision import naming
from tuner.precision.formats import KEEP, offered
from tuner.precision.operators import Operator, heavy_operators

MIN_REGIONS, MAX_REGIONS = 4, 16
_MAX_OF_A_KIND = 12
# A smaller share of a model gains less than timing can tell, and each region costs builds.
_UNITS_PER_REGION, _ENOUGH_PRODUCT_REGIONS = 4, 7

Unit = list[Operator]
"""Operators that are always converted together."""


@dataclass(eq=False)
class _Role:
    """Units that are alike, and the number of regions to cut them into."""

    units: list[Unit]
    shares: int = 1

    @property
    def operators(self) -> list[Operator]:
        return [operator for unit in self.units for operator in unit]

    @property
    def size(self) -> int:
        return sum(operator.size for operator in self.operators)


def knobs(model: Path, traits: PrecisionTraits) -> Knobs:
    regions = split(open_graph(model), model.parent, traits)
    values = (KEEP, *offered(traits))
    return Knobs(Knob(name, values, KEEP, naming.summary(operators)) for name, operators in regions.items())


def split(model: ir.Model, folder: Path, traits: PrecisionTraits) -> dict[str, list[Operator]]:
    """The operators of each region, by the name of its knob."""
    rewrites = [rewrite for row in offered(traits).values() for rewrite in row]
    operators = [found for found in heavy_operators(model, folder) if any(way.takes(found) for way in rewrites)]
    roles = _roles(model.graph, operators)
    regions = {}
    for role, label in zip(roles, naming.labels([role.units for role in roles]), strict=True):
        edges = [len(role.units) * share // role.shares for share in range(role.shares + 1)]
        for start, end in pairwise(edges):
            span = "" if len(role.units) == 1 else f":{start}" if end == start + 1 else f":{start}_{end - 1}"
            regions[f"{PRECISION}{label}{span}"] = [operator for unit in role.units[start:end] for operator in unit]
    return regions


def _roles(graph: ir.Graph, operators: Sequence[Operator]) -> list[_Role]:
    convolutions = [operator for operator in operators if operator.is_convolution]
    blocks = [_Role(_blocks(graph, convolutions))] if convolutions else []
    products = _product_roles([operator for operator in operators if not operator.is_convolution])
    if sum(len(role.units) for role in blocks + products) < MIN_REGIONS:
        for role in blocks + products:
            role.units = [[operator] for operator in role.operators]
    wanted = sum(len(role.units) for role in products) // _UNITS_PER_REGION
    _share_out(products, min(max(wanted, _ENOUGH_PRODUCT_REGIONS), _MAX_OF_A_KIND))
    _share_out(blocks, min(MAX_REGIONS - sum(role.shares for role in products), _MAX_OF_A_KIND))
    return blocks + products


def _share_out(roles: Sequence[_Role], regions: int) -> None:
    """Keep cutting the role whose regions are largest."""
    for _ in range(regions - len(roles)):
        if divisible := [role for role in roles if role.shares < len(role.units)]:
            max(divisible, key=lambda role: role.size / role.shares).shares += 1


def _product_roles(products: Sequence[Operator]) -> list[_Role]:
    # Products of one input, such as query, key and value, share the cost and the loss of converting it.
    by_input = defaultdict(list)
    for operator in products:
        by_input[operator.data].append(operator)
    by_shape = defaultdict(list)
    for unit in by_input.values():
        by_shape[tuple(sorted(map(naming.matrix_shape, unit)))].append(unit)
    roles = [_Role(units) for units in by_shape.values()]
    if len(roles) <= _MAX_OF_A_KIND:
        return roles
    small = sorted(roles, key=lambda role: -role.size)[_MAX_OF_A_KIND - 1 :]
    rest = _Role([unit for role in roles if role in small for unit in role.units])
    return [*(role for role in roles if role not in small), rest]


def _blocks(graph: ir.Graph, convolutions: Sequence[Operator]) -> list[Unit]:
    """Cut where the fewest tensors cross, which is between a network's blocks."""
    places = {node: place for place, node in enumerate(graph)}
    crossing = _crossing(graph, {operator.node for operator in convolutions})
    gaps = [min(crossing[places[a.node] : places[b.node]]) for a, b in pairwise(convolutions)]
    widest = sorted(gaps)[min(len(gaps), _MAX_OF_A_KIND // 2) - 1] if gaps else 0
    units = [[convolutions[0]]]
    for gap, operator in zip(gaps, convolutions[1:], strict=True):
        if gap <= widest:
            units.append([])
        units[-1].append(operator)
    return units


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
