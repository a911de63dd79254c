"""Our knapsack solver beside Hirschberg's method in NumPy and OR-Tools: the solve alone, then the whole command.

python scripts/bench/knapsack.py [FILE...]        (needs `ortools`)

The files are in Pisinger's or kplib's format. Generated instances follow them. Every answer is checked against ours.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import knapsack_hirschberg
import numpy as np
from ortools.algorithms.python import knapsack_solver
from whole_command import SOLVE, in_turns

from workloads.knapsack.instance import Instance, read
from workloads.knapsack.solvers import solve

RANGE = 1000
# Values and weights from uniform draws `w`: Pisinger's classes (2005), and one that no bound helps.
CLASSES = {
    "uncorrelated": lambda w, draw: (draw(1, RANGE), w),
    "weakly correlated": lambda w, draw: (np.maximum(1, w + draw(-100, 100)), w),
    "strongly correlated": lambda w, draw: (w + 100, w),
    "inverse strongly correlated": lambda w, draw: (w, w + 100),
    "almost strongly correlated": lambda w, draw: (w + draw(98, 102), w),
    "subset sum": lambda w, draw: (w, w),
    "profit ceiling": lambda w, draw: (3 * -(-w // 3), w),
    "circle": lambda w, draw: ((2 / 3 * np.sqrt(4 * RANGE**2 - (w - 2 * RANGE) ** 2)).astype(int), w),
    "even subset sum, one odd item": lambda w, draw: (np.append(2 * w[1:], 1), np.append(2 * w[1:], 999)),
}
FEW_ITEMS = 50
MAX_RUNS, ENOUGH_SECONDS = 51, 0.3


def generated(kind, items, capacity=None):
    """Without a capacity, half of the total weight fits."""
    random = np.random.default_rng(2005)

    def draw(low, high):
        return random.integers(low, high + 1, items)

    values, weights = CLASSES[kind](draw(1, RANGE), draw)
    capacity = capacity or int(weights.sum()) // 2
    return Instance(values.tolist(), weights.tolist(), capacity | kind.startswith("even"))


def or_tools(instance, cap):
    """The value, or None if it is not proved within the cap."""
    kind = knapsack_solver.SolverType.KNAPSACK_MULTIDIMENSION_BRANCH_AND_BOUND_SOLVER
    solver = knapsack_solver.KnapsackSolver(kind, "peer")
    solver.set_time_limit(cap)
    solver.init(instance.values, [instance.weights], [instance.capacity])
    value = solver.solve()
    return value if solver.is_solution_optimal() else None


def timed(function):
    seconds = []
    while len(seconds) < MAX_RUNS and sum(seconds) < ENOUGH_SECONDS:
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return result, 1000 * statistics.median(seconds)


def compare(name, instance, cap):
    def total(items):
        assert sum(instance.weights[item] for item in items) <= instance.capacity
        return sum(instance.values[item] for item in items)

    choice, ours = timed(lambda: solve(instance, None, {}, "hirschberg"))
    items, numpy = timed(lambda: knapsack_hirschberg.hirschberg(instance.values, instance.weights, instance.capacity))
    value, branching = timed(lambda: or_tools(instance, cap))
    assert choice.optimal and total(choice.items) == total(items) and value in (None, total(items)), name
    third = f"over {1000 * cap:,.0f}" if value is None else f"{branching:,.2f}"
    size = f"{len(instance.values):,} × {instance.capacity:,}"
    print(f"| {name} | {size} | {ours:,.2f} | {numpy:,.2f} | {numpy / ours:.1f}× | {third} |", flush=True)


def whole_commands(instance, rounds):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "instance.txt")
        lines = [(len(instance.values), instance.capacity), *zip(instance.values, instance.weights, strict=True)]
        np.savetxt(path, lines, "%d")
        ours = [*SOLVE, "knapsack", path, "--json"]
        runs = in_turns([ours, [sys.executable, knapsack_hirschberg.__file__, path]], rounds)
        runs += in_turns([[*ours, "--method=table"]], 1)
    assert json.loads(runs[0].output)["value"] == int(runs[1].output) == json.loads(runs[2].output)["value"]
    print("\n| Whole command | Seconds | Peak MB |\n|---|---|---|")
    for name, run in zip(("Ours", "NumPy's Hirschberg", "Ours, `--method table`"), runs, strict=True):
        print(f"| {name} | {run.seconds:.2f} | {run.megabytes:,.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--items", type=int, default=10_000)
    parser.add_argument("--capacity", type=int, default=100_000)
    parser.add_argument("--cap", type=float, default=1, help="seconds for OR-Tools")
    parser.add_argument("--rounds", type=int, default=5, help="of the whole commands")
    parser.add_argument("--quick", action="store_true", help=f"only the files, and instances of {FEW_ITEMS} items")
    arguments = parser.parse_args()
    instances = [(path.stem, read(path)) for path in arguments.files]
    large = [(arguments.items, arguments.capacity), (arguments.items // 10, None)]
    for items, capacity in [*([] if arguments.quick else large), (FEW_ITEMS, None)]:
        instances += [(kind, generated(kind, items, capacity)) for kind in CLASSES]
    print("| Instance | Items × capacity | Ours, ms | NumPy, ms | Ratio | OR-Tools, ms |\n|---|---|---|---|---|---|")
    for name, instance in instances:
        compare(name, instance, arguments.cap)
    if not arguments.quick:
        whole_commands(generated("weakly correlated", arguments.items, arguments.capacity), arguments.rounds)


if __name__ == "__main__":
    main()
