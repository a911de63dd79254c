"""How the first release cut and named regions. This describes stored files, so it must never change.

A region was a role (matrix products of one shape, or all convolutions) over a range of layers. Its files hold only
the names, so the way to learn what one meant is to cut the model again. That reads the model, and so it is a job.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import onnx_ir as ir

from tuner.backends.families import PRECISION
from tuner.core.plain import Plain
from tuner.execution.worker import JobContext
from tuner.graph.editor import reads
from tuner.graph.ir_model import open_graph
from tuner.store.migrations.first_operators import Operator, Shape, heavy_operators

_MIN_REGIONS = 4
_MAX_REGIONS = 16
_MAX_OF_A_KIND = 12
_UNITS_PER_REGION = 4
_ENOUGH_PRODUCT_REGIONS = 7
_MAX_WORDS = 3
_MAX_LABEL = 40

Unit = list[Operator]
"""Operators that were always converted together."""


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

    @property
    def is_convolution(self) -> bool:
        return self.units[0][0].is_convolution


def run(request: Plain, context: JobContext) -> dict[str, list[str]]:
    context.begin("finding the regions that a stored route names")
    return first_regions(context.locate(request["model"]), request["on_cpu"])


def first_regions(model: Path, on_cpu: bool) -> dict[str, list[str]]:
    """The names of each region's nodes, by the name of its knob."""
    graph = open_graph(model).graph
    roles = _roles(graph, heavy_operators(graph, on_cpu))
    regions = {}
    for role, label in zip(roles, _labels(roles), strict=True):
        edges = [len(role.units) * share // role.shares for share in range(role.shares + 1)]
        for start, end in pairwise(edges):
            part = _Role(role.units[start:end])
            name = PRECISION + label + _span(role, start, end)
            regions[name] = [str(operator.node.name) for operator in part.operators]
    return regions


def _roles(graph: ir.Graph, operators: list[Operator]) -> list[_Role]:
    convolutions = [operator for operator in operators if operator.is_convolution]
    products = _product_roles([operator for operator in operators if not operator.is_convolution])
    blocks = []
    if convolutions:
        blocks.append(_Role(_blocks(graph, convolutions)))
    if _unit_count(blocks + products) < _MIN_REGIONS:
        for role in blocks + products:
            role.units = [[operator] for operator in role.operators]
    wanted = max(_unit_count(products) // _UNITS_PER_REGION, _ENOUGH_PRODUCT_REGIONS)
    _share_out(products, min(wanted, _MAX_OF_A_KIND))
    left = _MAX_REGIONS - sum(role.shares for role in products)
    _share_out(blocks, min(left, _MAX_OF_A_KIND))
    return blocks + products


def _unit_count(roles: list[_Role]) -> int:
    return sum(len(role.units) for role in roles)


def _share_out(roles: list[_Role], regions: int) -> None:
    """Keep cutting the role whose regions are largest."""
    for _ in range(regions - len(roles)):
        divisible = [role for role in roles if role.shares < len(role.units)]
        if divisible:
            max(divisible, key=lambda role: role.size / role.shares).shares += 1


def _product_roles(products: list[Operator]) -> list[_Role]:
    by_input = defaultdict(list)
    for operator in products:
        by_input[operator.node.inputs[0]].append(operator)
    by_shape = defaultdict(list)
    for unit in by_input.values():
        by_shape[_shapes(unit)].append(unit)
    roles = [_Role(units) for units in by_shape.values()]
    if len(roles) <= _MAX_OF_A_KIND:
        return roles
    small = sorted(roles, key=lambda role: -role.size)[_MAX_OF_A_KIND - 1 :]
    large = []
    rest = _Role([])
    for role in roles:
        if role in small:
            rest.units += role.units
        else:
            large.append(role)
    return [*large, rest]


def _shapes(unit: Unit) -> tuple[Shape, ...]:
    return tuple(sorted(operator.matrix_shape for operator in unit))


def _blocks(graph: ir.Graph, convolutions: list[Operator]) -> list[Unit]:
    """Cut where the fewest tensors cross, which is between a network's blocks."""
    places = {node: place for place, node in enumerate(graph)}
    crossing = _crossing(graph, {operator.node for operator in convolutions})
    gaps = [min(crossing[places[a.node] : places[b.node]]) for a, b in pairwise(convolutions)]
    widest = max(sorted(gaps)[: _MAX_OF_A_KIND // 2], default=0)
    units = [[convolutions[0]]]
    for gap, operator in zip(gaps, convolutions[1:], strict=True):
        if gap <= widest:
            units.append([])
        units[-1].append(operator)
    return units


def _crossing(graph: ir.Graph, sources: set[ir.Node]) -> list[int]:
    """How many tensors that stem from the `sources` are still needed after each node."""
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


def _span(role: _Role, start: int, end: int) -> str:
    if len(role.units) == 1:
        return ""
    if end == start + 1:
        return f":{start}"
    return f":{start}_{end - 1}"


def _labels(roles: list[_Role]) -> list[str]:
    """One for each role: from the module path that its nodes share, or else from their shapes."""
    from_paths = _path_labels(roles)
    from_shapes = [_shape_label(role) for role in roles]
    uses = Counter(label.lower() for label in from_paths + from_shapes)
    chosen = []
    for label, fallback in zip(from_paths, from_shapes, strict=True):
        if 0 < len(label) <= _MAX_LABEL and uses[label.lower()] == 1:
            chosen.append(label)
        else:
            chosen.append(fallback)
    labels = []
    for index, label in enumerate(chosen):
        if chosen.count(label) > 1:
            labels.append(f"{label}.{index}")
        else:
            labels.append(label)
    return labels


def _path_labels(roles: list[_Role]) -> list[str]:
    paths = {role: _shared_words(role) for role in roles}
    repeated = [set(path) for role, path in paths.items() if path and len(role.units) > 1]
    everywhere: set[str] = set()
    if len(repeated) > 1:
        everywhere = set.intersection(*repeated)
    labels = []
    for path in paths.values():
        own = [word for word in path if word not in everywhere]
        labels.append(".".join(own[-_MAX_WORDS:]))
    return labels


def _shared_words(role: _Role) -> list[str]:
    if role.is_convolution:
        return []
    paths = [str(operator.node.name).split("/")[:-1] for operator in role.operators]
    shared = [part for part in paths[0] if all(part in path for path in paths)]
    words = []
    for part, following in pairwise([*shared, ""]):
        word = re.sub(r"[^A-Za-z0-9]+", "_", part).strip("_")
        # PyTorch writes the first of a sequence as /head/head.0/.
        if word and not following.startswith(f"{part}."):
            words.append(word)
    if all(map(str.isdigit, words)):
        return []
    return words


def _shape_label(role: _Role) -> str:
    if role.is_convolution:
        return "conv"
    shapes = set(map(_shapes, role.units))
    if len(shapes) > 1:
        return "matmul"
    (unit,) = shapes
    return f"matmul_{unit[0][0]}x{sum(outputs for _, outputs in unit)}"
