"""Exact choices where the capacity is too fine for a row: lists of the partial choices that no other one beats."""

import numpy as np

from workloads.knapsack.instance import Instance, exact_type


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
