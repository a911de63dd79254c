"""Transport instances: read from a file, or the two test problems of Wang and Qiu's SPLR paper."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from workloads.errors import WorkloadError
from workloads.files import Archive
from workloads.protocol import Array

DEFAULT_ETA = 0.001
_SAME_TOTAL = 1e-5  # Loose enough for marginals that were normalised in float32.
_MAX_COST_OVER_ETA = 1e12
_MAX_MASS = 1e150  # Their total, and the cost of moving it, must stay finite.


@dataclass(frozen=True)
class Instance:
    """`a` and `b` are positive and sum to 1. `mass` is what they summed to as given."""

    cost: Array
    a: Array
    b: Array
    eta: float
    mass: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.eta < math.inf:
            raise WorkloadError(f"eta is {self.eta}. It must be a finite number above 0.")
        if float(np.abs(self.cost).max()) / _MAX_COST_OVER_ETA > self.eta:
            raise WorkloadError(f"eta is {self.eta}, too small beside the largest cost for float64. Raise it.")


@dataclass(frozen=True)
class TransportFile:
    """An instance over the rows and columns that have any mass, and which those are."""

    instance: Instance
    rows: Array
    columns: Array

    def full_plan(self, plan: Array) -> Array:
        full = np.zeros((len(self.rows), len(self.columns)))
        full[np.ix_(self.rows, self.columns)] = plan * self.instance.mass
        return full


def uniform_costs(rows: int, columns: int, seed: int = 42, eta: float = DEFAULT_ETA) -> Instance:
    """Problem I: independent costs and even marginals."""
    cost = np.random.default_rng(seed).uniform(size=(rows, columns))
    return Instance(cost, np.full(rows, 1 / rows), np.full(columns, 1 / columns), eta)


def line_densities(rows: int, columns: int, eta: float = DEFAULT_ETA) -> Instance:
    """Problem II: an exponential density moves to a mixture of two normal ones, on a line, at squared distance."""
    x, y = np.linspace(0, 5, rows), np.linspace(0, 5, columns)
    a = np.exp(-x)
    b = sum(share / sd * np.exp(-0.5 * ((y - mean) / sd) ** 2) for share, mean, sd in ((0.2, 1, 0.2), (0.8, 3, 0.5)))
    cost = np.subtract.outer(x, y) ** 2
    return Instance(cost / cost.max(), a / a.sum(), np.asarray(b) / np.sum(b), eta)


def read(path: Path, eta: float | None, default_eta: float | None = None) -> TransportFile:
    """`eta` overrides the file's own, which overrides `default_eta`, a share of the range of the costs."""
    archive = Archive(path)
    cost = archive.numbers("M", "rows", "columns").astype(np.float64)
    a, b = _marginal(archive, "a", "rows", cost.shape[0]), _marginal(archive, "b", "columns", cost.shape[1])
    if not math.isclose(a.sum(), b.sum(), rel_tol=_SAME_TOTAL):
        raise archive.error("b", f"it sums to {b.sum():.9g}, but 'a' sums to {a.sum():.9g}. Give them the same total.")
    if eta is None and "eta" in archive.names:
        stored = archive.numbers("eta")
        archive.refuse_where("eta", stored, stored <= 0, "It must be above 0.")
        eta = float(stored)
    if eta is None:
        if default_eta is None:
            raise WorkloadError(f"{path} has no array 'eta'. Give the regularisation with --eta.")
        eta = default_eta * (float(np.ptp(cost)) or 1.0)
    rows, columns = a > 0, b > 0
    instance = Instance(cost[np.ix_(rows, columns)], a[rows] / a.sum(), b[columns] / b.sum(), eta, float(a.sum()))
    return TransportFile(instance, rows, columns)


def _marginal(archive: Archive, name: str, axis: str, length: int) -> Array:
    masses = archive.numbers(name, axis).astype(np.float64)
    if len(masses) != length:
        raise archive.error(name, f"it has {len(masses)} entries, but 'M' has {length} {axis}.")
    archive.refuse_where(name, masses, masses < 0, "No mass may be negative.")
    archive.refuse_where(name, masses, masses > _MAX_MASS, "Scale the masses down.")
    if not masses.any():
        raise archive.error(name, "it holds no mass. At least one entry must be above 0.")
    return masses
