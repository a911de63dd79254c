"""A transport problem for tests and benchmarks."""

import numpy as np

from workloads.transport.instance import DEFAULT_ETA, Instance


def uniform_costs(rows: int, columns: int, seed: int = 42, eta: float = DEFAULT_ETA) -> Instance:
    """Independent costs and even marginals."""
    cost = np.random.default_rng(seed).uniform(size=(rows, columns))
    return Instance(cost, np.full(rows, 1 / rows), np.full(columns, 1 / columns), eta)
