"""Which activations to save within a memory budget, and which to compute again."""

from collections.abc import Mapping, Sequence

from workloads.knapsack.budget import Budget
from workloads.knapsack.search import Choice, perfected
from workloads.knapsack.solvers import solve
from workloads.protocol import RunnerFactory


def choose_saved(
    memory: Sequence[float],
    runtime: Sequence[float],
    max_memory: float,
    method: str = "hirschberg",
    factory: RunnerFactory | None = None,
    route: Mapping[str, str] | None = None,
) -> tuple[float, list[int], list[int]]:
    """`(runtime saved, saved indices ascending, recomputed indices descending)`, as PyTorch's solvers return."""
    budget = Budget(memory, runtime, max_memory)
    saved = solve_budget(budget, factory, route or {}, method).items
    return float(budget.value_of(saved)), saved, sorted(set(range(len(memory))).difference(saved), reverse=True)


def solve_budget(budget: Budget, factory: RunnerFactory | None, route: Mapping[str, str], method: str) -> Choice:
    rounded, exact = budget.instance(), budget.unrounded()
    greedy = solve(exact, None, route, "greedy")
    if method == "greedy" or greedy.optimal:
        return greedy
    choice = solve(rounded, factory, route, method)
    everything = range(len(budget.memory))
    if rounded.weight_of(everything) == budget.weight_of(everything):
        return choice
    # Rounding up has shut out the choices that only just fit, and the best may be among them.
    return perfected(exact, max(choice.items, greedy.items, key=exact.value_of))
