"""Sinkhorn, and the sparse-plus-low-rank quasi-Newton method (SPLR) with cuRegOT's two additions."""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

from workloads.errors import WorkloadError
from workloads.protocol import Array, RunnerFactory
from workloads.transport.dual import Dual, Point
from workloads.transport.formulations import sums_graph
from workloads.transport.hessian import SparseHessian
from workloads.transport.instance import Instance
from workloads.transport.linesearch import line_search

_ENTRIES_A_LINE = 10
_FIRST_SHARE = 0.1
_CANDIDATE_STEPS = 7  # One for alpha, then three sweeps.
_SINKHORN_FOLD_EVERY = 50


@dataclass(frozen=True)
class Options:
    """How to solve. `reuse` iterations share one symbolic analysis."""

    method: str = "splr"
    tolerance: float = 1e-8
    max_iterations: int = 10_000
    reuse: int = 10
    candidates: bool = True

    def __post_init__(self) -> None:
        if not 0 < self.tolerance < 1:
            raise WorkloadError(f"The tolerance is {self.tolerance}. It must be above 0 and below 1.")


@dataclass(frozen=True)
class Solution:
    """`gradient_norm` is from float64, over every row and column. The plan sums to 1, and the cost is for `mass`."""

    plan: Array
    cost: float
    gradient_norm: float
    iterations: int
    converged: bool


def solve(instance: Instance, factory: RunnerFactory, route: Mapping[str, str], options: Options) -> Solution:
    rows, columns = instance.cost.shape
    dual = Dual(instance, factory(sums_graph(rows, columns, route)))
    points = _sinkhorn(dual, options) if options.method == "sinkhorn" else _splr(dual, options)
    # A trial step may overflow, and is then shortened.
    with np.errstate(over="ignore", invalid="ignore"):
        iterations, point = deque(enumerate(islice(points, options.max_iterations + 1)), maxlen=1)[0]
        norm, plan = dual.exactly_at(point.x).norm, dual.plan(point.x)
        cost = float(np.vdot(plan, instance.cost)) * instance.mass
    return Solution(plan, cost, norm, iterations, norm <= options.tolerance)


def _is_optimal(dual: Dual, point: Point, options: Options) -> bool:
    return point.norm <= options.tolerance and dual.exactly_at(point.x).norm <= options.tolerance


def _sinkhorn(dual: Dual, options: Options) -> Iterator[Point]:
    point = dual.start()
    for iteration in count(1):
        yield point
        if _is_optimal(dual, point, options):
            return
        if iteration % _SINKHORN_FOLD_EVERY == 0 or dual.has_drifted(point.x) or point.norm <= options.tolerance:
            point = dual.fold(point.x)
        point = dual.sinkhorn_step(dual.sinkhorn_step(point, 1), 0)


def _splr(dual: Dual, options: Options) -> Iterator[Point]:
    point, previous = dual.start(), None
    max_entries = _ENTRIES_A_LINE * max(dual.rows, dual.columns)
    shift_scale = 1 / max(float(np.ptp(dual.cost)), 1.0)
    share, first_norm, last_norm, length = _FIRST_SHARE, point.norm, point.norm, 1.0
    yield point
    with ThreadPoolExecutor(1) as analyst:
        while not _is_optimal(dual, point, options):
            point = dual.fold(point.x)
            share = min(max(share * (1.1 if last_norm < min(point.norm, first_norm) else 0.99), 0.01), 1.0)
            last_norm = point.norm
            hessian = SparseHessian(dual, max(1, int(share * max_entries)), shift_scale)
            analysis = analyst.submit(hessian.factorise, point)
            candidate = _candidate(dual, point) if options.candidates else None
            analysis.result()
            for age in range(options.reuse):
                if age:
                    hessian.factorise(point)
                found = line_search(dual, point, hessian.direction(point, previous), min(1.0, 1.5 * length))
                if found is None:  # Sinkhorn's steps always go downhill.
                    previous, point, length = None, _candidate(dual, point), 1.0
                else:
                    previous, (point, length) = point, found
                if age == 0 and candidate and candidate.norm < 10 * point.norm and dual.rise(point, candidate) < 0:
                    point = candidate
                yield point
                if found is None or point.norm <= options.tolerance:
                    break


def _candidate(dual: Dual, point: Point) -> Point:
    for step in range(_CANDIDATE_STEPS):
        point = dual.sinkhorn_step(point, step % 2)
    return point
