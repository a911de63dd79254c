"""An instance seen from its fractional optimum, which bounds what any better choice can look like.

Weight is priced at the first item that no longer fits in order of efficiency. The base choice takes the items that gain
at that price. To flip an item, out of the base or into it, loses its reduced cost, and unused capacity loses its price
(Dembo and Hammer, 1980). A choice beats a known one only if its losses stay within a slack.
"""

import math
from typing import NamedTuple

import numpy as np

from workloads.knapsack.instance import Instance, exact_type
from workloads.protocol import Array

# A slack stays near the price, and twice a slack must fit in int64.
_MAX_PRICE = 2**56


class Core(NamedTuple):
    """The items that may flip, as ranks by efficiency, and the most weight that can leave the base or join it."""

    removable: Array
    addable: Array
    max_removed: int
    max_added: int
    is_complete: bool


def by_efficiency(instance: Instance) -> Array:
    """The items of a reduced instance, from the most value for weight to the least."""
    # Ratios that differ do so by at least 1 / resolution, so these whole numbers keep their exact order.
    resolution = max(instance.values) ** 2
    weights = np.array(instance.weights, exact_type(resolution * max(1, *instance.weights)))
    return np.argsort(weights * resolution // np.array(instance.values, weights.dtype), kind="stable")


class Relaxation:
    """Of a reduced instance whose items do not all fit. Items go by their rank in `order`; the base is the first ones.

    Losses and slacks count in units of `1 / scale` of a value, and a unit of weight costs `price` of them.
    """

    def __init__(self, instance: Instance, order: Array) -> None:
        self.order = order
        self.weights = np.array(instance.weights, exact_type(sum(instance.weights), np.int64))[self.order]
        self.values = np.array(instance.values, exact_type(sum(instance.values), np.int64))[self.order]
        split = int(np.searchsorted(np.cumsum(self.weights), instance.capacity, side="right"))
        value, weight = int(self.values[split]), int(self.weights[split])
        # Any price gives true bounds, so one with too many digits is rounded up.
        self.scale = min(weight // math.gcd(value, weight), max(1, _MAX_PRICE * weight // value))
        self.price = -(-value * self.scale // weight)
        wide = exact_type(sum(instance.values) * self.scale + sum(instance.weights) * self.price, np.int64)
        gains = self.values.astype(wide) * self.scale - self.weights.astype(wide) * self.price
        self.losses = np.abs(gains)
        self.base = min(split, int(np.count_nonzero(gains >= 0)))
        self.room = instance.capacity - int(self.weights[: self.base].sum())
        self._bound = int(self.values[: self.base].sum()) * self.scale + self.room * self.price

    def slack(self, known_value: int) -> int:
        """Below 0, the known value is the optimum."""
        return self._bound - (known_value + 1) * self.scale

    def core(self, slack: int, size: int) -> Core:
        """About `size` flips on each side, cheapest first. It is complete if no other is within the slack."""
        undecided = np.flatnonzero(self.losses <= slack)
        sides = undecided[undecided < self.base][::-1], undecided[undecided >= self.base]
        if max(map(len, sides)) <= 2 * size:  # So few more are not worth another round.
            size *= 2
        removable, addable = (side[np.argsort(self.losses[side], kind="stable")[:size]] for side in sides)
        added = self._max_weight(np.sort(addable), slack)
        removed = min(self._max_weight(np.sort(removable)[::-1], slack), added + slack // self.price - self.room)
        removed = max(removed, 0)
        return Core(removable, addable, removed, min(added, self.room + removed), max(map(len, sides)) <= size)

    def flipped(self, flips: list[int]) -> list[int]:
        """The items of the base with these ranks flipped."""
        taken = np.arange(len(self.order)) < self.base
        taken[flips] ^= True
        items: list[int] = self.order[taken].tolist()
        return items

    def _max_weight(self, ranks: Array, slack: int) -> int:
        """Dantzig's bound on the weight that the slack pays for. `ranks` run away from the base's edge."""
        paid = int(np.searchsorted(np.cumsum(self.losses[ranks]), slack, side="right"))
        return int(self.weights[ranks[: paid + 1]].sum())
