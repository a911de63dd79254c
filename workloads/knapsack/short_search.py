"""A short search in plain Python, which settles an easy instance for less than the fixed cost of NumPy's calls."""

from workloads.knapsack.instance import Instance
from workloads.knapsack.search import Choice


def expanded(instance: Instance, order: list[int], known: list[int], max_states: int) -> Choice:
    """`known` or a better choice, by Pisinger's expanding core (1997). The items, in `order`, must not all fit.

    The base is the first items that fit. Those on each side of its edge are flipped in turn, and a partial choice is
    kept while no other dominates it and the next items' efficiency could still take it to the target.
    """
    values, weights = instance.values, instance.weights
    base, base_value, base_room = 0, 0, instance.capacity
    while weights[edge := order[base]] <= base_room:
        base, base_value, base_room = base + 1, base_value + values[edge], base_room - weights[edge]
    # Each state has its room, its gain over the base, and a bit for each flipped item.
    states = [(base_room, 0, 0)]
    target, best = sum(values[item] for item in known) - base_value + 1, None
    before, after = base - 1, base
    while states and max_states > 0 and (before >= 0 or after < len(order)):
        if before < 0 or (after < len(order) and after - base < base - before):
            item, after = order[after], after + 1
            weight, value = weights[item], values[item]
        else:
            item, before = order[before], before - 1
            weight, value = -weights[item], -values[item]
        if (base_room - weight) * values[edge] < (target - value) * weights[edge]:  # Dembo and Hammer's bound.
            continue
        max_states -= len(states)
        merged = states + [(room - weight, gain + value, flips | 1 << item) for room, gain, flips in states]
        merged.sort(reverse=True)
        add_value, add_weight = (values[order[after]], weights[order[after]]) if after < len(order) else (0, 1)
        drop_value, drop_weight = (values[order[before]], weights[order[before]]) if before >= 0 else (1, 0)
        states, highest = [], merged[0][1] - 1
        for state in merged:
            room, gain, flips = state
            if gain <= highest:
                continue
            highest = gain
            if room >= 0:
                if gain >= target:
                    target, best = gain + 1, flips
                if room * add_value >= (target - gain) * add_weight:
                    states.append(state)
            elif room * drop_value >= (target - gain) * drop_weight:
                states.append(state)
    if best is not None:
        known = [item for rank, item in enumerate(order) if (rank < base) != best >> item & 1]
    return Choice(known, not states or (before < 0 and after == len(order)))
