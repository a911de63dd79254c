"""Runs of whole blocks of convolutions, since one gains only where its neighbours are converted too."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import onnx_ir as ir

from tuner.graph.editor import reads
from tuner.precision.operators import Operator
from tuner.precision.roles import Work

_MAX_UNCUT_SHARE = 0.2
"""A block that has more of the convolutions' work is cut inside, or one knob would decide too much of the time."""
_MIN_SIDE = 0.25
"""Of a run's work. Among cuts that leave each side this much, the cheapest edge matters more than the balance."""
_MIN_BLOCK_EDGES = 6
"""Gaps count as edges of blocks up to the width at which there are so many, which is half the most runs."""


def find_runs(convolutions: Sequence[Operator], work: Work, least: int, most: int) -> list[range]:
    """Keep cutting the run that has most work, near its middle and where the fewest tensors cross."""
    if not convolutions:
        return []
    chain = _Chain(convolutions, work)
    runs = [range(len(convolutions))]
    while len(runs) < most:
        is_forced = len(runs) < least
        for run in sorted(runs, key=chain.work, reverse=True):
            at = chain.best_cut(run, is_forced)
            if at is not None:
                index = runs.index(run)
                runs[index : index + 1] = [range(run.start, at), range(at, run.stop)]
                break
        else:
            break
    return runs


class _Chain:
    """The convolutions in order. A cut at an index lies before that convolution."""

    def __init__(self, convolutions: Sequence[Operator], work: Work) -> None:
        between = _gaps([operator.node for operator in convolutions])
        self._gaps = [0, *between]
        self._block_gap = max(sorted(between)[:_MIN_BLOCK_EDGES], default=0)
        self._work_before = [0.0, *accumulate(work[operator] for operator in convolutions)]

    def work(self, run: range) -> float:
        return self._work_before[run.stop] - self._work_before[run.start]

    def best_cut(self, run: range, is_forced: bool) -> int | None:
        may_cut_a_block = is_forced or self.work(run) > _MAX_UNCUT_SHARE * self._work_before[-1]
        smaller_side = {}
        for at in run[1:]:
            if may_cut_a_block or not self._is_inside_a_block(at):
                smaller_side[at] = min(self.work(range(run.start, at)), self.work(range(at, run.stop)))
        balanced = [at for at, side in smaller_side.items() if side >= _MIN_SIDE * self.work(run)]
        if balanced:
            return min(balanced, key=lambda at: (self._gaps[at], -smaller_side[at]))
        return min(smaller_side, key=lambda at: (self._is_inside_a_block(at), -smaller_side[at]), default=None)

    def _is_inside_a_block(self, at: int) -> bool:
        return self._gaps[at] > self._block_gap


def _gaps(convolutions: Sequence[ir.Node]) -> list[int]:
    """The fewest tensors that cross between each two, which is least between a network's blocks."""
    crossing: dict[ir.Graph | None, list[int]] = {}
    places = {}
    for node in convolutions:
        if node.graph is not None and node.graph not in crossing:
            crossing[node.graph] = _crossing(node.graph, set(convolutions))
            places.update({each: place for place, each in enumerate(node.graph)})
    gaps = []
    for first, second in pairwise(convolutions):
        if first.graph is second.graph:
            gaps.append(min(crossing[first.graph][places[first] : places[second]]))
        else:
            gaps.append(0)
    return gaps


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
