"""Ways to choose the items. None exceeds the capacity."""

from collections.abc import Mapping

import numpy as np

from workloads.errors import WorkloadError
from workloads.knapsack.instance import Instance
from workloads.knapsack.relaxation import Relaxation, by_efficiency
from workloads.knapsack.rows import MAX_WIDTH, Rows
from workloads.knapsack.search import Choice, Limits, improved, perfected, walk_back
from workloads.knapsack.short_search import expanded
from workloads.memory import require_memory
from workloads.protocol import Array, RunnerFactory

METHODS = ("hirschberg", "table", "greedy", "ilp")

_LIMITS = Limits(MAX_WIDTH, 20_000_000)
_MIN_ROW_LIMIT = 2**20
# Up to here, the fixed cost of NumPy's calls would be most of the time.
_MAX_EXPANDED_ITEMS = 256
_MAX_TABLED_ITEMS, _MAX_TABLED_CELLS = 40, 2**19
_EXACT_IN_FLOAT64 = 2**53
# SciPy's solver takes 1e-6 of an item for none, which from about 1e6 is a whole unit of value or weight.
_TRUSTED_IN_ILP = 10**5


def solve(instance: Instance, factory: RunnerFactory | None, route: Mapping[str, str], method: str) -> Choice:
    """The items to take, ascending. Without a factory, NumPy computes the rows."""
    if method not in METHODS:
        raise WorkloadError(f"There is no knapsack method {method!r}. Choose one of: {', '.join(METHODS)}.")
    useful, small = instance.reduced()
    if sum(small.weights) <= small.capacity:
        return Choice(useful, True)
    if method == "greedy":
        taken = _greedy(small, by_efficiency(small))
    elif method == "ilp":
        taken = _integer_programme(small)
    elif method == "table" and small.capacity < min(MAX_WIDTH, max(2 ** len(useful), _MIN_ROW_LIMIT)):
        needed = (len(useful) + 1) * (small.capacity + 1) * small.value_type().itemsize
        require_memory(needed, "The full table", "Use --method hirschberg.")
        taken = _full_table(small, Rows(factory, route))
    else:  # Also in place of a table whose rows would be too wide, or far longer than the list of all choices.
        taken = _search(small, Rows(factory, route))
    items = sorted(useful[item] for item in taken)
    if method == "ilp" and max(*small.values, *small.weights) > _TRUSTED_IN_ILP:
        return perfected(instance, items)
    return Choice(items, method != "greedy")


def _full_table(instance: Instance, rows: Rows) -> list[int]:
    weights, values = np.array(instance.weights), np.array(instance.values, instance.value_type())
    return walk_back(rows.table(np.zeros(instance.capacity + 1, values.dtype), weights, values), weights)


def _search(instance: Instance, rows: Rows) -> list[int]:
    order = by_efficiency(instance)
    taken, items = _greedy(instance, order), len(order)
    if items <= _MAX_EXPANDED_ITEMS:
        # One state for each item keeps a failed attempt cheap beside the rows that follow it.
        taken, optimal = expanded(instance, order.tolist(), taken, max_states=items)
        if optimal:
            return taken
        if items <= _MAX_TABLED_ITEMS and items * instance.capacity <= _MAX_TABLED_CELLS:
            return _full_table(instance, Rows())
    taken, optimal = improved(instance, Relaxation(instance, order), taken, rows, _LIMITS)
    if not optimal:
        raise WorkloadError(
            f"A capacity of {instance.capacity:,} units of weight is too fine for this many items. "
            "Round the weights, or use --method ilp."
        )
    return taken


def _greedy(instance: Instance, order: Array) -> list[int]:
    taken, room = [], instance.capacity
    for item in order.tolist():
        if instance.weights[item] <= room:
            taken.append(item)
            room -= instance.weights[item]
    return taken


def _integer_programme(instance: Instance) -> list[int]:
    from scipy.optimize import Bounds, LinearConstraint, milp

    if max(sum(instance.values), sum(instance.weights)) >= _EXACT_IN_FLOAT64:
        raise WorkloadError("These numbers are too large to stay exact in SciPy's solver. Use --method hirschberg.")
    result = milp(
        -np.array(instance.values, float),
        integrality=1,
        bounds=Bounds(0, 1),
        constraints=LinearConstraint(np.array([instance.weights], float), ub=instance.capacity),
        options={"mip_rel_gap": 0},
    )
    taken: list[int] = np.flatnonzero(result.x > 0.5).tolist() if result.success else []
    # The solver allows itself a tolerance, which large weights turn into whole units.
    if not result.success or sum(instance.weights[item] for item in taken) > instance.capacity:
        raise WorkloadError("SciPy's solver found no choice that is exactly within the capacity. Use another --method.")
    return taken
