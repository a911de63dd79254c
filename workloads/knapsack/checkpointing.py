"""Which activations to save within a memory budget, and which to compute again."""

import math
from collections.abc import Mapping, Sequence

from workloads.knapsack.budget import Budget
from workloads.knapsack.solvers import solve
from workloads.protocol import EngineFactory


def choose_saved(
    memory: Sequence[float],
    runtime: Sequence[float],
    max_memory: float,
    method: str = "hirschberg",
    factory: EngineFactory | None = None,
    route: Mapping[str, str] | None = None,
) -> tuple[float, list[int], list[int]]:
    """`(runtime saved, saved indices ascending, recomputed indices descending)`, as PyTorch's solvers return."""
    budget = Budget(memory, runtime, max_memory)
    saved = solve_budget(budget, factory, route or {}, method)
    return float(budget.value_of(saved)), saved, sorted(set(range(len(memory))).difference(saved), reverse=True)


def solve_budget(budget: Budget, factory: EngineFactory | None, route: Mapping[str, str], method: str) -> list[int]:
    saved = solve(budget.instance(), factory, route, method)
    if budget.weight_of(saved) > budget.max_memory:
        # Many sizes that were rounded down can add up to more than the budget; sizes rounded up cannot.
        saved = solve(budget.instance(math.ceil), factory, route, method)
    return saved
