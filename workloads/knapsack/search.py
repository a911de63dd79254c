"""The exact search: improve a known choice over a growing core of items, until the bounds leave no item out."""

from typing import NamedTuple

import numpy as np

from workloads.knapsack.instance import Instance, exact_type
from workloads.knapsack.relaxation import Core, Relaxation, by_efficiency
from workloads.knapsack.rows import Rows
from workloads.knapsack.undominated import undominated
from workloads.protocol import Array

# A small core usually holds the optimum, or comes so near that the next slack fixes most items.
_FIRST_CORE, _CORE_GROWTH = 24, 8
# A table this small costs less than halving its items again.
_SMALL_TABLE_CELLS = 2**18


class Choice(NamedTuple):
    """The items taken, and whether it is proved that no choice is better."""

    items: list[int]
    optimal: bool


class Limits(NamedTuple):
    """The widest row, and the most partial choices that are listed in place of a wider one."""

    width: int
    states: int


_PROOF_LIMITS = Limits(2**20, 2_000_000)


def perfected(instance: Instance, known: list[int]) -> Choice:
    """The best choice, given one that fits. Where too many come close to that one, it is returned unproved."""
    useful, small = instance.reduced()
    if sum(small.weights) <= small.capacity:
        return Choice(useful, True)
    taken = set(known)
    start = [place for place, item in enumerate(useful) if item in taken]
    items, optimal = improved(small, Relaxation(small, by_efficiency(small)), start, Rows(), _PROOF_LIMITS)
    return Choice(sorted(useful[item] for item in items), optimal)


def improved(instance: Instance, relaxation: Relaxation, known: list[int], rows: Rows, limits: Limits) -> Choice:
    """The same for a reduced instance, with its items in any order."""
    size = _FIRST_CORE
    while (slack := relaxation.slack(sum(instance.values[item] for item in known))) >= 0:
        core = relaxation.core(slack, size)
        width = max(core.max_removed, core.max_added)
        if width < min(limits.width, max(2 ** (len(core.removable) + len(core.addable)), _SMALL_TABLE_CELLS)):
            # The engine is kept for the last core, which is the widest.
            flips = _flips_by_rows(relaxation, core, slack, rows if core.is_complete else Rows())
        elif (listed := _flips_by_lists(relaxation, core, limits.states)) is None:
            return Choice(known, False)
        else:
            flips = listed
        known = max(known, relaxation.flipped(flips), key=instance.value_of)
        if core.is_complete:
            break
        size *= _CORE_GROWTH
    return Choice(known, True)


def _flips_by_rows(relaxation: Relaxation, core: Core, slack: int, rows: Rows) -> list[int]:
    """One row for the weight that leaves the base, and one for the weight that joins it. No flips if none gain."""
    weights, price = relaxation.weights, relaxation.price
    losses = np.minimum(relaxation.losses, np.array(slack + 1, exact_type(slack + 1))).astype(exact_type(2 * slack + 2))
    out = rows.cheapest(weights[core.removable], losses[core.removable], slack, core.max_removed)
    into = rows.cheapest(weights[core.addable], losses[core.addable], slack, core.max_added)
    removed, added = np.flatnonzero(out > 0), np.flatnonzero(into > 0)  # Booleans are searched far faster.
    wide = exact_type(2 * slack + 2 + price * (len(out) + len(into) + relaxation.room), np.int64)
    gains = into[added].astype(wide) + added.astype(wide) * price
    fitting = np.searchsorted(added, removed + min(relaxation.room, core.max_added), side="right")
    totals = np.maximum.accumulate(gains)[fitting - 1] + out[removed].astype(wide) - removed.astype(wide) * price
    best = int(np.argmax(totals))
    if totals[best] - price * relaxation.room < slack + 2:
        return []
    leaving, joining = int(removed[best]), int(added[np.argmax(gains[: fitting[best]])])
    return [
        *_hirschberg(rows, weights, losses, core.removable, leaving, slack + 1 - int(out[leaving])),
        *_hirschberg(rows, weights, losses, core.addable, joining, slack + 1 - int(into[joining])),
    ]


def _hirschberg(rows: Rows, weights: Array, losses: Array, items: Array, weight: int, loss: int) -> list[int]:
    """Items with exactly this weight and loss. The last rows of their two halves show how those share the weight."""
    if not weight:
        return []
    items = items[(weights[items] <= weight) & (losses[items] <= loss)]
    if len(items) == 1 or len(items) * weight <= _SMALL_TABLE_CELLS:
        first = np.zeros(weight + 1, losses.dtype)
        first[0] = loss + 1
        table = Rows().table(first, weights[items], -losses[items])
        return [int(items[place]) for place in walk_back(table, weights[items])]
    halves = np.array_split(items, 2)
    left, right = (rows.cheapest(weights[half], losses[half], loss, weight) for half in halves)
    share = int(np.argmax(left + right[::-1]))
    spent = loss + 1 - int(left[share])
    del left, right
    return [
        *_hirschberg(rows, weights, losses, halves[0], share, spent),
        *_hirschberg(rows, weights, losses, halves[1], weight - share, loss - spent),
    ]


def walk_back(table: Array, weights: Array) -> list[int]:
    """The items behind the table's last entry."""
    taken, room = [], table.shape[1] - 1
    for item in reversed(range(len(weights))):
        if table[item + 1, room] != table[item, room]:
            taken.append(item)
            room -= int(weights[item])
    return taken


def _flips_by_lists(relaxation: Relaxation, core: Core, max_states: int) -> list[int] | None:
    ranks = np.sort(np.concatenate([core.removable, core.addable]))
    room = relaxation.room + int(relaxation.weights[core.removable].sum())
    places, small = Instance(relaxation.values[ranks].tolist(), relaxation.weights[ranks].tolist(), room).reduced()
    taken = undominated(small, max_states)
    if taken is None:
        return None
    return list({int(ranks[places[item]]) for item in taken}.symmetric_difference(core.removable.tolist()))
