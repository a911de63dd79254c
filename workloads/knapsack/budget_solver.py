"""Which activations to save within a memory budget, and which to compute again."""

from collections.abc import Mapping

from workloads.knapsack.budget import Budget
from workloads.knapsack.search import Choice, perfected
from workloads.knapsack.solvers import solve
from workloads.protocol import RunnerFactory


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
