"""Simulated spaces with a known optimum, on which searches are compared without building anything.

Each maker takes a seed and gives a `Problem`.
"""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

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
    parts: Callable | None = None  # A route's measured times by part.
    hints: dict | None = None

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


def _descend(on, time):
    while time(better := min(on ^ np.eye(len(on), dtype=bool), key=time)) < time(on):
        on = better
    return on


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


def dense(seed):
    """224 switches, modelled on GCC's, with no noise: 40 help a little, 42 hurt a little and 8 hurt by 5% to 60%.

    The 4 best each have a second switch that does the same, and 150 pairs interact. The optimum is a local one.
    """
    rng = np.random.default_rng(seed)
    helping, hurting = rng.lognormal(0, 1.1, (2, 42))
    effects = np.r_[
        -0.17 * np.sort(helping[:40])[::-1] / helping[:40].sum(), 0.004 * hurting, np.geomspace(0.05, 0.5, 8)
    ]
    weights = np.sqrt(np.minimum(abs(effects), 0.02))
    pairs = rng.choice(90, (2, 150), p=weights / weights.sum())
    sizes = rng.normal(0, 0.4, 150) * np.sqrt(np.prod(np.minimum(abs(effects[pairs]), 0.05), axis=0))
    places = rng.permutation(224)[:94]
    # As in GCC, most small effects come of switching something off, and most large harms of switching something on.
    chances = np.full(224, 0.5)
    chances[places] = np.r_[[0.85] * 82, [0.2] * 8, [0.85] * 4]
    defaults = np.where(rng.random(224) < chances, "on", "off").tolist()
    space = parse("-.*=*", Knobs(Knob(f"-k{place}", ("on", "off"), one) for place, one in enumerate(defaults)))

    def log_time(on):
        on = np.r_[on[:4] | on[90:], on[4:90]]
        return float(on @ effects + (on[pairs[0]] & on[pairs[1]]) @ sizes)

    best = _descend(np.r_[effects < 0, [False] * 4], log_time)

    def truth(route):
        changes = route.changes
        return math.exp(log_time(np.array([f"-k{place}" in changes for place in places]))), 0.0

    return Problem(space, truth, math.exp(log_time(best)), 0.0, seed)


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


def blocks(seed):
    """209 knobs, and 12 parts whose times add up. 6 values help, 16 hurt and 4 fail.

    Each acts on 2 to 4 parts, on a fifth of them the other way. A part is timed with 3% noise and the whole with 1%.
    Two other values each change a part's name. The optimum is a local one.
    """
    rng = random.Random(f"blocks {seed}")
    space = _compiler_space(rng)
    chosen = _settings(rng, space, rng.sample(list(space.choices), 28))
    failing, renaming, live = set(chosen[:4]), dict(enumerate(chosen[4:6])), chosen[6:]
    shares, effects = np.array(_split(rng, 1, 12, evenness=3)), np.zeros((22, 12))
    for index, row in enumerate(effects):
        for part in rng.sample(range(12), rng.randint(2, 4)):
            size = -rng.uniform(0.1, 0.5) if index < 6 else _log_uniform(rng, 0.04, 1)
            row[part] = size if rng.random() < 0.8 else -min(size / 2, 0.1)

    def times(on):
        return shares * np.exp(on @ effects)

    def truth(route):
        held = set(route.changes.items())
        return (None if held & failing else float(times(np.array([one in held for one in live])).sum())), 0.0

    def parts(route):
        held = set(route.changes.items())
        noise = random.Random(f"parts {seed} {sorted(held)}")
        measured = [time * math.exp(noise.gauss(0, 0.03)) for time in times(np.array([one in held for one in live]))]
        return {f"block{part}" + "_fused" * (renaming.get(part) in held): time for part, time in enumerate(measured)}

    best = _descend(np.arange(22) < 6, lambda on: times(on).sum())
    return Problem(space, truth, times(best).sum(), 0.01, seed, parts=parts)


def regions(seed, by_part=False):
    """12 to 30 regions with up to 3 formats each, beside 10 knobs of which 1 helps by up to 4% and 3 hurt; 1% noise.

    A format saves a share of its region's time, give or take 25%. The fastest in every region loses 2 to 6 epsilons,
    give or take 5% a route; odd seeds add losses as squares. The hints know each region's share and each loss to
    within 10%, and misjudge each format's saving by up to half. With `by_part`, each region is timed with 3% noise.
    """
    rng = random.Random(f"regions {seed}")
    formats = list({"int8": (0.55, 1), "w8": (0.25, 0.3), "fp16": (0.15, 0.01)}.items())[: rng.randint(1, 3)]
    names, power = [f"-precision:r{index}" for index in range(rng.randint(12, 30))], 1 + seed % 2
    others = [Knob(f"-runtime:k{index}", ("0", "1"), "0") for index in range(10)]
    space = parse("-.*=*", Knobs([*(Knob(name, ("keep", *dict(formats)), "keep") for name in names), *others]))
    factors = [rng.uniform(0.96, 1)] + [1 + _log_uniform(rng, 0.02, 0.8) for _ in range(3)]
    runtime = {knob.name: factor for knob, factor in zip(rng.sample(others, 4), factors, strict=True)}
    fragility = [rng.lognormvariate(0, 1.2) for _ in names]
    scale = rng.uniform(2, 6 if power == 1 else 3) ** power / sum(fragility)
    misjudged = {value: rng.uniform(0.5, 1.5) for value, _ in formats}
    savings, costs, hints, shares = {}, {}, {}, _split(rng, 0.9, len(names), evenness=2)
    for name, share, fragile in zip(names, shares, fragility, strict=True):
        for value, (saved, lost) in formats:
            savings[name, value] = share * min(0.9, saved * rng.lognormvariate(0, 0.25))
            costs[name, value] = scale * fragile * lost * rng.lognormvariate(0, 0.3)
            hints[f"{name}={value}"] = {
                "saving": share * saved * misjudged[value] * rng.lognormvariate(0, 0.1),
                "loss": costs[name, value] ** (1 / power) * rng.lognormvariate(0, 0.1),
            }

    def truth(route):
        chosen = sorted(one for one in route.changes.items() if one in savings)
        loss = sum(map(costs.get, chosen)) ** (1 / power) * random.Random(f"{seed} {chosen}").uniform(0.95, 1.05)
        return (1 - sum(map(savings.get, chosen))) * math.prod(runtime.get(name, 1) for name in route.changes), loss

    def parts(route):
        noise = random.Random(f"parts {seed} {route}")
        times = [0.1, *(share - savings.get((name, route[name]), 0) for name, share in zip(names, shares, strict=True))]
        return {f"r{part}": time * noise.lognormvariate(0, 0.03) for part, time in enumerate(times, -1)}

    saved = np.zeros(5001)  # The most that each amount of loss can buy: a multiple-choice knapsack.
    for name in names:
        before = saved.copy()
        for value, _ in formats:
            if (steps := round(5000 * costs[name, value])) <= 5000:
                saved[steps:] = np.maximum(saved[steps:], before[: 5001 - steps] + savings[name, value])
    return Problem(
        space, truth, (1 - saved[-1]) * factors[0], 0.01, seed, parts=parts if by_part else None, hints=hints
    )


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
