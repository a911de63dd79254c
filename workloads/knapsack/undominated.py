"""Exact choices where the capacity is too fine for a row: lists of the partial choices that no other one beats."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from workloads.knapsack.instance import Instance, exact_type

_MAX_PROOF_STATES = 2_000_000


class Choice(NamedTuple):
    """The items taken, and whether it is proved that no choice is better."""

    items: list[int]
    optimal: bool


def by_efficiency(instance: Instance) -> list[int]:
    """The items of a reduced instance, from the most value for weight to the least."""
    return sorted(range(len(instance.values)), key=lambda item: Fraction(instance.weights[item], instance.values[item]))


def undominated(instance: Instance, max_states: int) -> list[int] | None:
    """Nemhauser and Ullmann's programme, which keeps only the steps of each row. None if those are too many."""
    weights, values = np.zeros(1, exact_type(2 * instance.capacity)), np.zeros(1, instance.value_type())
    history, stored = [], 0
    for weight, value in zip(instance.weights, instance.values, strict=True):
        without = len(weights)
        fitting = int(np.searchsorted(weights, instance.capacity - weight, side="right"))
        weights = np.concatenate([weights, weights[:fitting] + weight])
        values = np.concatenate([values, values[:fitting] + value])
        order = np.lexsort((-values, weights))
        best = np.maximum.accumulate(values[order])
        origins = order[np.concatenate([[True], best[1:] > best[:-1]])]
        weights, values = weights[origins], values[origins]
        history.append((origins.astype(np.int32), without))
        stored += len(origins)
        if stored > max_states:
            return None
    taken, place = [], len(weights) - 1
    for item, (origins, without) in reversed(list(enumerate(history))):
        place = int(origins[place])
        if place >= without:
            taken.append(item)
            place -= without
    return taken


def perfected(instance: Instance, known: list[int]) -> Choice:
    """The best choice, given one that fits. Where too many come close to that one, it is returned unproved."""
    useful, small = instance.reduced()
    if sum(small.weights) <= small.capacity:
        return Choice(useful, True)
    fixed, undecided = _core(small, int(instance.value_of(known) / small.value_unit))
    room = small.capacity - sum(small.weights[item] for item in fixed)
    values, weights = ([side[item] for item in undecided] for side in (small.values, small.weights))
    places, core = Instance(values, weights, room).reduced()
    taken = undominated(core, _MAX_PROOF_STATES)
    if taken is None:
        return Choice(known, False)
    found = sorted(useful[item] for item in fixed + [undecided[places[item]] for item in taken])
    return Choice(max(known, found, key=instance.value_of), True)


def _core(instance: Instance, to_beat: int) -> tuple[list[int], list[int]]:
    """The items that every better choice takes, and those that it may: Dembo and Hammer's reduction.

    Weight is priced at the first item that no longer fits in order of efficiency. To leave out an item that gains at
    that price, or take one that loses, lowers the fractional optimum by as much.
    """
    room = instance.capacity
    for marginal in by_efficiency(instance):
        room -= instance.weights[marginal]
        if room < 0:
            break
    price, scale = instance.values[marginal], instance.weights[marginal]
    gains = [value * scale - weight * price for value, weight in zip(instance.values, instance.weights, strict=True)]
    slack = instance.capacity * price + sum(gain for gain in gains if gain > 0) - (to_beat + 1) * scale
    fixed = [item for item, gain in enumerate(gains) if gain > max(slack, 0)]
    return fixed, [item for item, gain in enumerate(gains) if abs(gain) <= slack]
