"""Spaces with a known optimum, on which searches are compared without building anything.

All but `landscape` are simulated. Each maker takes a seed and gives a `Problem`.
"""

import csv
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from routes import Knobs, parse
from routes.knobs import Knob
from routes.space import Space


@dataclass(frozen=True)
class Problem:
    """`truth(route)` is (time or None, loss) without noise. Gain is counted from the time `start` down to `optimum`."""

    space: Space
    truth: Callable
    optimum: float
    noise: float
    seed: int
    start: float = 1.0

    def measure(self, route):
        """(time or None, loss), with noise that depends only on the seed and the route."""
        time, loss = self.truth(route)
        jitter = random.Random(f"{self.seed} {sorted(route.changes.items())}").gauss(0, self.noise)
        return (None if time is None else time * math.exp(jitter)), loss

    def gain_share(self, route):
        """log(true speed-up) / log(the optimum's): 0 for the default or no route, 1 for the optimum."""
        return (
            0.0 if route is None else math.log(self.start / self.truth(route)[0]) / math.log(self.start / self.optimum)
        )


def _space(sizes):
    return parse("-.*=*", Knobs(Knob(name, tuple(map(str, range(size))), "0") for name, size in sizes.items()))


def _compiler_space(rng, name=lambda index: f"-k{index}", knobs=209):
    return _space({name(index): 2 if rng.random() < 0.88 else rng.choice((3, 4)) for index in range(knobs)})


def _settings(rng, space, names):
    return [(name, rng.choice(space.choices[name][1:])) for name in names]


def _log_uniform(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _split(rng, total, parts, evenness):
    shares = [rng.gammavariate(evenness, 1) for _ in range(parts)]
    return [total * share / sum(shares) for share in shares]


def _subsets(items):
    return (set(itertools.compress(items, mask)) for mask in itertools.product((0, 1), repeat=len(items)))


def sparse(seed, noise=0.01, active=1, knobs=209):
    """209 knobs. In log time 6 values help, 16 hurt and 4 pairs of those interact (each times `active`); 4 fail."""
    rng = random.Random(f"sparse {seed}")
    space = _compiler_space(rng, knobs=knobs)
    chosen = _settings(rng, space, rng.sample(list(space.choices), 22 * active + 4))
    failing, live = set(chosen[:4]), chosen[4:]
    gains = _split(rng, -math.log(rng.uniform(1.14, 1.63)), 6 * active, evenness=2)
    effects = dict(
        zip(live, gains + [math.log1p(_log_uniform(rng, 0.01, 0.5)) for _ in range(16 * active)], strict=True)
    )
    pairs = [(set(rng.sample(live, 2)), rng.gauss(0, 0.03)) for _ in range(4 * active)]

    def log_time(held):
        return math.fsum(effects.get(one, 0) for one in held) + sum(size for pair, size in pairs if pair <= held)

    def truth(route):
        held = set(route.changes.items())
        return (None if held & failing else math.exp(log_time(held))), 0.0

    # A value is in doubt only where its pairs could outweigh it.
    doubtful = [one for one in live if abs(effects[one]) < sum(abs(size) for pair, size in pairs if one in pair)]
    sure = {one for one in live if effects[one] < 0 and one not in doubtful}
    return Problem(space, truth, math.exp(min(log_time(sure | some) for some in _subsets(doubtful))), noise, seed)


def layered(seed, broken_default=False):
    """209 knobs in 12 families. Four families each govern a part of the time, and the parts add up.

    In each, 2 values help, 4 hurt, and one switches the others off. 2 values and 2 pairs fail, 2 values are fast but
    wrong, and the noise is 1.5%. With `broken_default`, every route fails unless it changes one particular knob.
    """
    rng = random.Random(f"layered {seed}")
    space = _compiler_space(rng, lambda index: f"-f{index % 12}:k{index}")
    parts = []
    for family, share in enumerate(_split(rng, 0.9, 4, evenness=4)):
        switch, *live = _settings(rng, space, rng.sample([name for name in space.choices if f"-f{family}:" in name], 7))
        factors = [rng.uniform(0.65, 0.95) for _ in range(2)] + [1 + _log_uniform(rng, 0.05, 2) for _ in range(4)]
        parts.append((share, switch, dict(zip(live, factors, strict=True))))
    taken = {name for _, switch, factors in parts for name, _ in [switch, *factors]}
    repair, *odd = _settings(rng, space, rng.sample([name for name in space.choices if name not in taken], 9))
    failing, wrong = [{odd[0]}, {odd[1]}, set(odd[2:4]), set(odd[4:6])], set(odd[6:])

    def truth(route):
        held = set(route.changes.items())
        if any(cause <= held for cause in failing) or (broken_default and repair[0] not in route.changes):
            return None, 0.0
        time = 0.1 + sum(
            share * (1.5 if switch in held else math.prod(factor for one, factor in factors.items() if one in held))
            for share, switch, factors in parts
        )
        return (0.9 * time, 20.0) if held & wrong else (time, 0.5)

    optimum = 0.1 + sum(share * math.prod(min(factor, 1) for factor in factors.values()) for share, _, factors in parts)
    return Problem(space, truth, optimum, 0.015, seed)


def precision(seed, broken_default=False):
    """8 to 16 regions that each save time and cost accuracy, beside 15 knobs of which 1 helps and 5 hurt; 2% noise.

    All regions together lose 1.5 to 6 epsilons, give or take 5% a route. Odd seeds add losses as squares. With
    `broken_default`, every route fails unless it changes one particular knob.
    """
    rng = random.Random(f"precision {seed}")
    regions = [f"-precision:r{index}" for index in range(rng.randint(8, 16))]
    others = {f"-runtime:k{index}": 2 if index < 12 else 3 for index in range(15)}
    space = _space(dict.fromkeys(regions, 2) | others)
    savings = dict(zip(regions, _split(rng, rng.uniform(0.4, 0.65), len(regions), evenness=2), strict=True))
    power = 1 + seed % 2
    weights = [rng.lognormvariate(0, 1.2) for _ in regions]
    scale = rng.uniform(1.5, 6 if power == 1 else 3) ** power / sum(weights)
    costs = {name: weight * scale for name, weight in zip(regions, weights, strict=True)}
    factors = [rng.uniform(0.93, 0.98)] + [1 + _log_uniform(rng, 0.02, 0.8) for _ in range(5)]
    runtime = dict(zip(_settings(rng, space, rng.sample(list(others), 6)), factors, strict=True))
    repair = rng.choice([name for name in others if name not in dict(list(runtime))])

    def loss(chosen):
        quirk = random.Random(f"{seed} {chosen}").uniform(0.95, 1.05)
        return sum(costs[name] for name in chosen) ** (1 / power) * quirk

    def truth(route):
        if broken_default and repair not in route.changes:
            return None, 0.0
        chosen = [name for name in regions if name in route.changes]
        factor = math.prod(runtime.get(one, 1) for one in route.changes.items())
        return (1 - sum(savings[name] for name in chosen)) * factor, loss(chosen)

    sets = [(0.0, 0.0, [])]
    for name in regions:
        sets += [
            (saved + savings[name], cost + costs[name], [*chosen, name]) for saved, cost, chosen in sets if cost < 1.2
        ]
    most = next(saved for saved, cost, chosen in sorted(sets, reverse=True) if cost < 1.2 and loss(chosen) <= 1)
    return Problem(space, truth, (1 - most) * factors[0], 0.02, seed)


def chain(seed):
    """13 regions in a row, as in a CNN: each edge of an int8 stretch costs time. 12 other knobs, of which 3 hurt.

    Two or three regions each lose most of epsilon and the rest little; losses add as cubes. The noise is 1.5%.
    """
    rng = random.Random(f"chain {seed}")
    regions, others = [f"-precision:r{index}" for index in range(13)], [f"-runtime:k{index}" for index in range(12)]
    savings, edge = _split(rng, rng.uniform(0.4, 0.55), len(regions), evenness=6), rng.uniform(0.01, 0.025)
    costs = [rng.uniform(0.01, 0.15) for _ in regions]
    for index in rng.sample(range(len(regions)), rng.randint(2, 3)):
        costs[index] = rng.uniform(0.7, 1.3)
    factors = {name: 1 + _log_uniform(rng, 0.05, 0.8) for name in rng.sample(others, 3)}

    def outcome(mask):
        edges = sum(left != right for left, right in itertools.pairwise((False, *mask, False)))
        loss = sum(cost**3 for cost in itertools.compress(costs, mask)) ** (1 / 3)
        return 1 - sum(itertools.compress(savings, mask)) + edge * edges, loss

    def truth(route):
        time, loss = outcome([name in route.changes for name in regions])
        return time * math.prod(factors.get(name, 1) for name in route.changes), loss

    outcomes = map(outcome, itertools.product((False, True), repeat=len(regions)))
    optimum = min(time for time, loss in outcomes if loss <= 1)
    return Problem(_space(dict.fromkeys(regions + others, 2)), truth, optimum, 0.015, seed)


@cache
def _table(path):
    with open(path, newline="") as file:
        header, *rows = csv.reader(file)
    times = {tuple(row[:-1]): float(row[-1]) for row in rows if row[-1]}
    values = [sorted(set(column), key=lambda value: (len(value), value)) for column in zip(*times, strict=True)]
    return [f"-{name}" for name in header[:-1]], values, times, sorted(times, key=times.get)


def landscape(path, seed):
    """A measured table of knob values and times. The default is a random row of its slower half; absent rows fail."""
    names, values, times, ranked = _table(path)
    default = random.Random(f"landscape {seed}").choice(ranked[len(ranked) // 2 :])
    space = parse("-.*=*", Knobs(map(Knob, names, map(tuple, values), default)))

    def truth(route):
        time = times.get(tuple(route[name] for name in names))
        return (None if time is None else time / times[default]), 0.0

    return Problem(space, truth, times[ranked[0]] / times[default], 0.0, seed)
