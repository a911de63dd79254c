"""Cutting a model's heavy operators into a few regions of about equal work, from its structure alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import onnx_ir as ir

from tuner.graph.editor import operand
from tuner.precision import names as naming
from tuner.precision import roles
from tuner.precision.operators import Operator
from tuner.precision.roles import MAX_OF_A_KIND, MAX_REGIONS, Role

_MOVES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_MAX_UNCUT_SHARE = 0.2
"""A block that has more of the convolutions' work is cut inside."""
_MIN_SIDE = 0.25
"""Of the work of a run that is cut in two, where some cut leaves each side that much."""


@dataclass
class Cut:
    """A region and its parts."""

    label: str
    operators: list[Operator]
    parts: "list[Cut]" = field(default_factory=list)
    is_named: bool = True
    """Whether the label says more than which operators these are."""


def cut(graph: ir.Graph, work: Mapping[Operator, float]) -> list[Cut]:
    convolutions = [operator for operator in work if operator.is_convolution]
    products = [operator for operator in work if not operator.is_convolution]
    share = sum(work[operator] for operator in products) / (sum(work.values()) or 1)
    most = min(max(round(MAX_REGIONS * share), MAX_REGIONS - MAX_OF_A_KIND), MAX_OF_A_KIND)
    found = roles.product_roles(products, _source, work.__getitem__, most)
    roles.part_if_few([*found, Role([[operator] for operator in convolutions])])
    roles.share_out(found, min(roles.product_regions(found), most), work.__getitem__)
    labels = naming.labels(found, naming.module_path)
    cuts = [_layers(role, label, span) for role, label in zip(found, labels, strict=True) for span in role.spans()]
    runs = _runs(graph, convolutions, work, min(MAX_REGIONS - len(cuts), MAX_OF_A_KIND), len(cuts))
    paths = list(map(naming.module_path, convolutions))
    return [*(_run(convolutions, paths, span) for span in runs), *cuts]


def _source(operator: Operator) -> ir.Value:
    """An exporter that writes Gemm reshapes the input of each product anew."""
    value = operator.data
    while (node := value.producer()) and node.op_type in _MOVES:
        value = operand(node, 0)
    return value


def _layers(role: Role, label: str, span: range) -> Cut:
    name, operators = f"{label}{role.suffix(span)}", role.within(span)
    if len(span) > 1:
        return Cut(name, operators, [_layers(role, label, range(index, index + 1)) for index in span])
    parts = [Cut(f"{name}.{index}", [operator]) for index, operator in enumerate(operators)]
    return Cut(name, operators, parts if len(parts) > 1 else [])


def _run(convolutions: Sequence[Operator], paths: Sequence[naming.Path], span: range) -> Cut:
    module = naming.enclosing_module(paths[span.start : span.stop])
    parts = [_run(convolutions, paths, range(index, index + 1)) for index in span] if len(span) > 1 else []
    operators = list(convolutions[span.start : span.stop])
    return Cut(f"{module or 'convs'}{roles.numbers(span)}", operators, parts, bool(module))


def _runs(
    graph: ir.Graph, convolutions: Sequence[Operator], work: Mapping[Operator, float], most: int, others: int
) -> list[range]:
    """Keep cutting the run that has most work, near its middle and where the fewest tensors cross."""
    gaps = [0, *roles.gaps(graph, convolutions)]
    block_gap = roles.block_gap(gaps[1:])
    before = [0.0, *accumulate(work[operator] for operator in convolutions)]

    def weight(run: range) -> float:
        return before[run.stop] - before[run.start]

    def best_cut(run: range, is_forced: bool) -> int | None:
        may_cut_inside = is_forced or weight(run) > _MAX_UNCUT_SHARE * before[-1]
        sides = {at: min(weight(range(run.start, at)), weight(range(at, run.stop))) for at in run[1:]}
        places = [at for at in sides if may_cut_inside or gaps[at] <= block_gap]
        even = [at for at in places if sides[at] >= _MIN_SIDE * weight(run)]
        if even:
            return min(even, key=lambda at: (gaps[at], -sides[at]))
        return min(places, key=lambda at: (gaps[at] > block_gap, -sides[at]), default=None)

    runs = [range(len(convolutions))] if convolutions else []
    while len(runs) < most:
        is_forced = len(runs) + others < roles.MIN_REGIONS
        options = ((run, best_cut(run, is_forced)) for run in sorted(runs, key=weight, reverse=True))
        run, at = next(((run, at) for run, at in options if at), (None, None))
        if not (run and at):
            break
        runs[runs.index(run) : runs.index(run) + 1] = range(run.start, at), range(at, run.stop)
    return runs
