"""Spaces of few knobs in which every route's time is listed: tables that others measured, and a simulated kernel."""

import csv
import itertools
import random
from functools import cache

import numpy as np
from search_spaces import Problem

from routes import Knobs, parse
from routes.knobs import Knob


def kernel(seed):
    """A GPU kernel's block and tile sizes, vector width and 3 switches, with limits on threads and memory.

    Time is the longer of loading and computing, over the occupancy. Each pair of values adds 3% of its own.
    """
    rng = np.random.default_rng(seed)
    values = [range(16, 257, 16), (1, 2, 4, 8, 16), (1, 2, 3, 4), (1, 2, 4, 8), (1, 2, 4), (0, 1), (0, 1), (0, 1)]
    levels = np.indices(list(map(len, values))).reshape(len(values), -1)
    grid = np.array([np.array(listed)[level] for listed, level in zip(values, levels, strict=True)])
    width, height, across, down, vector, shared, padded, unrolled = grid
    threads, halo = width * height, rng.integers(2, 16)
    memory = shared * (width * across + halo + padded) * (height * down + halo)
    registers = 16 + rng.uniform(2, 6) * across * down * (1 + unrolled)
    blocks = np.minimum(65536 // (registers * threads), np.minimum(16000 // (memory + 1), 16))
    occupancy = np.clip(blocks * threads / rng.choice([512, 1024]), 0.05, 1) * threads / (32 * np.ceil(threads / 32))
    reuse = np.where(shared, height * down, down) ** rng.uniform(0.3, 0.8) * vector**0.3
    computing = (1 + (2 - unrolled) / (across * down)) * (1 + 0.5 * shared * (1 - padded) * (width % 32 > 0))
    times = np.maximum(rng.uniform(3, 12) / reuse, computing) / np.sqrt(occupancy)
    for one, other in itertools.combinations(levels, 2):
        times *= np.exp(rng.normal(0, 0.03, (16, 16))[one, other])
    works = (threads <= 1024) & (blocks > 0) & (down % vector == 0)
    table = dict(zip(map(tuple, grid.T[works].astype(str).tolist()), times[works].tolist(), strict=True))
    return _tabled([f"-k{index}" for index in range(len(values))], table, seed)


@cache
def _table(path):
    with open(path, newline="") as file:
        header, *rows = csv.reader(file)
    return [f"-{name}" for name in header[:-1]], {tuple(row[:-1]): float(row[-1]) for row in rows if row[-1]}


def landscape(path, seed):
    """A measured table of knob values and times."""
    return _tabled(*_table(path), seed)


def _tabled(names, times, seed):
    """The default is a random row of the table's slower half; absent rows fail."""
    values = [sorted(set(column), key=lambda value: (len(value), value)) for column in zip(*times, strict=True)]
    ranked = sorted(times, key=times.get)
    default = random.Random(f"landscape {seed}").choice(ranked[len(ranked) // 2 :])
    space = parse("-.*=*", Knobs(map(Knob, names, map(tuple, values), default)))

    def truth(route):
        time = times.get(tuple(route[name] for name in names))
        return (None if time is None else time / times[default]), 0.0

    return Problem(space, truth, times[ranked[0]] / times[default], 0.0, seed)
