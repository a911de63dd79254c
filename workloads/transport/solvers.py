"""Sinkhorn, and the sparse-plus-low-rank quasi-Newton method (SPLR) with cuRegOT's two additions.

Both run under eta-scaling (Schmitzer, 2019): rough solves at larger values of eta bring the duals close first.
"""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from workloads.errors import WorkloadError
from workloads.protocol import Array, RunnerFactory
from workloads.transport.dual import Dual, Point
from workloads.transport.formulations import matrix_name, sums_graph
from workloads.transport.hessian import Curvature, SparseHessian
from workloads.transport.instance import Instance
from workloads.transport.linesearch import line_search

_MAX_FIRST_RATIO = 100  # The costs' range over eta.
_ETA_FACTOR = 4
_SHORT_MOVE = 1.0  # A stage that moves the duals less than this lets the next one be skipped.
_ROUGH_TOLERANCE = 3e-3  # As a share of the marginals' norm.
_MAX_ROUGH_RATIO = 10_000
_MAX_ENTRIES_A_LINE, _ENTRY_GROWTH = 4, 1.25
_CANDIDATE_STEPS = 7  # One for alpha, then three sweeps.
_SINKHORN_CHECK_EVERY = 50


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
    dual = Dual(instance, factory(sums_graph(rows, columns, route)), matrix_name(route))
    plan = np.empty((rows, columns))
    # A trial step may overflow, and is then shortened.
    with np.errstate(over="ignore", invalid="ignore"):
        point, iterations = _approach(dual, instance, options)
        # Only a norm from float64 ends the solve.
        while True:
            point, iterations = _descend(dual, point, options.tolerance, iterations, options)
            norm = dual.exactly_at(dual.with_given_masses(point.x), plan).norm
            if norm <= options.tolerance or iterations == options.max_iterations:
                break
            point = dual.fold(point.x, exactly=True)._replace(norm=norm)
        cost = float(np.einsum("ij,ij->", plan, instance.cost)) * instance.mass
    return Solution(plan, cost, norm, iterations, norm <= options.tolerance)


def _approach(dual: Dual, instance: Instance, options: Options) -> tuple[Point, int]:
    """The starting point at the instance's eta, and the iterations spent on larger ones."""
    multiple, ratio = 1, (instance.cost_bounds[1] - instance.cost_bounds[0]) / instance.eta
    while ratio / multiple > _MAX_FIRST_RATIO:
        multiple *= _ETA_FACTOR
    before = beta = _centred(np.log(dual.marginals[dual.rows :]), instance)  # The optimum at an infinite eta.
    # A light cluster that a rough stage leaves out of place has that much further to go at each smaller eta.
    tolerance = max(options.tolerance, _ROUGH_TOLERANCE * dual.scale / max(1.0, ratio / _MAX_ROUGH_RATIO) ** 2)
    iterations, last_factor = 0, math.inf
    while multiple > 1:
        start = _sweep(dual, dual.start(multiple * instance.eta, beta))
        point, iterations = _descend(dual, start, tolerance, iterations, options)
        reached = _centred(point.x[dual.rows :], instance)
        factor = min(multiple, _ETA_FACTOR**2 if np.ptp(reached - beta) < _SHORT_MOVE else _ETA_FACTOR)
        # The duals come to be linear in 1 / eta.
        before, beta = reached, reached + (reached - before) * (factor - 1) / (1 - 1 / last_factor)
        multiple, last_factor = multiple // factor, factor
    return _sweep(dual, dual.start(instance.eta, beta)), iterations


def _centred(beta: Array, instance: Instance) -> Array:
    """A shift of beta that alpha makes up for changes no plan, but would grow from stage to stage and cost digits."""
    return np.asarray(beta - beta @ instance.b)


def _descend(dual: Dual, point: Point, tolerance: float, iterations: int, options: Options) -> tuple[Point, int]:
    points = _sinkhorn(dual, point) if options.method == "sinkhorn" else _splr(dual, point, options)
    while not point.norm <= tolerance and iterations < options.max_iterations:
        point, iterations = next(points), iterations + 1
    return point, iterations


def _sweep(dual: Dual, point: Point) -> Point:
    return dual.sinkhorn_step(dual.sinkhorn_step(point, 1), 0)


def _sinkhorn(dual: Dual, point: Point) -> Iterator[Point]:
    last_norm = math.inf
    while True:
        point = dual.refreshed(point, last_norm)
        last_norm = point.norm
        for _ in range(_SINKHORN_CHECK_EVERY):
            point = _sweep(dual, point)
            yield point


def _splr(dual: Dual, point: Point, options: Options) -> Iterator[Point]:
    curvature, entries = Curvature(), float(dual.rows + dual.columns)
    max_entries, last_norm = _MAX_ENTRIES_A_LINE * entries, math.inf
    with ThreadPoolExecutor(1) as analyst:
        while True:
            point = dual.refreshed(point, last_norm)
            last_norm = point.norm
            hessian = SparseHessian(dual, point, int(entries))
            analysis = analyst.submit(hessian.factorise, point)
            candidate = _candidate(dual, point) if options.candidates else None
            analysis.result()
            # More entries save iterations, until their fill-in makes a factorisation dearer than a gradient.
            is_cheap = hessian.work() < dual.cost.size
            entries = min(entries * _ENTRY_GROWTH, max_entries) if is_cheap else entries / _ENTRY_GROWTH
            for age in range(options.reuse):
                if age:
                    point = dual.refreshed(point)
                    hessian.factorise(point)
                found = line_search(dual, point, curvature.direction(hessian, point.gradient))
                if found is None:  # Sinkhorn's steps always go downhill.
                    curvature, point = Curvature(), _candidate(dual, point)
                else:
                    curvature.learn(point, found)
                    point = found
                if age == 0 and candidate and candidate.norm < 10 * point.norm and dual.rise(point, candidate) < 0:
                    point = candidate
                yield point
                if found is None:
                    break


def _candidate(dual: Dual, point: Point) -> Point:
    for step in range(_CANDIDATE_STEPS):
        point = dual.sinkhorn_step(point, step % 2)
    return point
