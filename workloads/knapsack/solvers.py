"""Ways to choose the items. None exceeds the capacity."""

from collections.abc import Mapping

import numpy as np

from workloads.errors import WorkloadError
from workloads.knapsack.instance import Instance
from workloads.knapsack.problem import MAX_WIDTH
from workloads.knapsack.rows import EngineRows, HostRows
from workloads.knapsack.undominated import Choice, by_efficiency, perfected, undominated
from workloads.memory import require_memory
from workloads.protocol import Array, RunnerFactory

METHODS = ("hirschberg", "table", "greedy", "ilp")

# A segment with a table this small is finished on the host, which saves many short engine calls.
_SMALL_TABLE_CELLS = 2**20
_MAX_STATES = 20_000_000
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
        taken = _greedy(small)
    elif method == "ilp":
        taken = _integer_programme(small)
    elif small.capacity >= min(MAX_WIDTH, max(2 ** len(useful), _SMALL_TABLE_CELLS)):
        # A row would be too wide, or far longer than the list of all choices.
        taken = _undominated(small)
    else:
        weights, values = np.array(small.weights), np.array(small.values, small.value_type())
        rows = HostRows() if factory is None or values.dtype.hasobject else EngineRows(factory, route, small.capacity)
        taken = (_full_table if method == "table" else _hirschberg)(rows, weights, values, small.capacity)
    items = sorted(useful[item] for item in taken)
    if method == "ilp" and max(*small.values, *small.weights) > _TRUSTED_IN_ILP:
        return perfected(instance, items)
    return Choice(items, method != "greedy")


def _full_table(rows: HostRows | EngineRows, weights: Array, values: Array, capacity: int) -> list[int]:
    needed = (len(weights) + 1) * (capacity + 1) * values.itemsize
    require_memory(needed, "The full table", "Use --method hirschberg.")
    return _walk_back(rows.table(weights, values, capacity), weights)


def _walk_back(table: Array, weights: Array) -> list[int]:
    taken, room = [], table.shape[1] - 1
    for item in reversed(range(len(weights))):
        if table[item + 1, room] != table[item, room]:
            taken.append(item)
            room -= int(weights[item])
    return taken


def _hirschberg(rows: HostRows | EngineRows, weights: Array, values: Array, capacity: int) -> list[int]:
    """Halve the items, and find from the halves' last rows how the best choice shares the capacity between them."""
    taken: list[int] = []
    segments = [(np.arange(len(weights)), capacity)]
    while segments:
        items, room = segments.pop()
        items = items[weights[items] <= room]
        whole = len(items) == len(weights)
        if weights[items].sum() <= room:
            taken += items.tolist()
        elif not whole and len(items) * room <= _SMALL_TABLE_CELLS:
            table = HostRows().table(weights[items], values[items], room)
            taken += items[_walk_back(table, weights[items])].tolist()
        else:
            halves = np.array_split(items, 2)
            left, right = (rows.last(weights[half], values[half], room) for half in halves)
            share = int(np.argmax(left + right[::-1]))
            segments += [(halves[0], share), (halves[1], room - share)]
    return taken


def _undominated(instance: Instance) -> list[int]:
    taken = undominated(instance, _MAX_STATES)
    if taken is None:
        raise WorkloadError(
            f"A capacity of {instance.capacity:,} units of weight is too fine for this many items. "
            "Round the weights, or use --method ilp."
        )
    return taken


def _greedy(instance: Instance) -> list[int]:
    taken, room = [], instance.capacity
    for item in by_efficiency(instance):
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
