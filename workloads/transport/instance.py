"""Transport instances: read from a file, or the two test problems of Wang and Qiu's SPLR paper."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from workloads.archive import Archive
from workloads.errors import WorkloadError
from workloads.protocol import Array

DEFAULT_ETA = 0.001
_SAME_TOTAL = 1e-5  # Loose enough for marginals that were normalised in float32.
_MAX_COST_OVER_ETA = 1e12
_MIN_ETA = 1e-308  # Its inverse must stay finite.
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
        if self.eta < _MIN_ETA or self.cost_bounds[1] - self.cost_bounds[0] == math.inf:
            raise WorkloadError("The costs or eta are at the end of float64's range. Scale both by the same factor.")
        if max(map(abs, self.cost_bounds)) / _MAX_COST_OVER_ETA > self.eta:
            raise WorkloadError(f"eta is {self.eta}, too small beside the largest cost for float64. Raise it.")

    @cached_property
    def cost_bounds(self) -> tuple[float, float]:
        return float(self.cost.min()), float(self.cost.max())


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


def line_densities(rows: int, columns: int, eta: float = DEFAULT_ETA) -> Instance:
    """An exponential density moves to a mixture of two normal ones, on a line, at squared distance."""
    x, y = np.linspace(0, 5, rows), np.linspace(0, 5, columns)
    a = np.exp(-x)
    b = sum(share / sd * np.exp(-0.5 * ((y - mean) / sd) ** 2) for share, mean, sd in ((0.2, 1, 0.2), (0.8, 3, 0.5)))
    cost = np.subtract.outer(x, y) ** 2
    return Instance(cost / cost.max(), a / a.sum(), np.asarray(b) / np.sum(b), eta)


def read(path: Path, eta: float | None, default_eta: float | None = None) -> TransportFile:
    """`eta` overrides the file's own, which overrides `default_eta`, a share of the range of the costs."""
    archive = Archive(path)
    for name, axis, size in zip("ab", ("rows", "columns"), archive.shape("M", "rows", "columns"), strict=True):
        if (length := archive.shape(name, axis)[0]) != size:
            raise archive.error(name, f"it has {length} entries, but 'M' has {size} {axis}.")
    if eta is None and "eta" in archive.names:
        archive.shape("eta")
        stored = archive.numbers("eta")
        archive.refuse_where("eta", stored, stored <= 0, "It must be above 0.")
        eta = float(stored)
    if eta is None and default_eta is None:
        raise WorkloadError(f"{path} has no array 'eta'. Give the regularisation with --eta.")
    a, b = _marginal(archive, "a"), _marginal(archive, "b")
    if not math.isclose(a.sum(), b.sum(), rel_tol=_SAME_TOTAL):
        raise archive.error("b", f"it sums to {b.sum():.9g}, but 'a' sums to {a.sum():.9g}. Give them the same total.")
    cost = np.ascontiguousarray(archive.numbers("M"), np.float64)
    if eta is None:
        eta = (default_eta or 0) * (float(np.ptp(cost)) or 1.0)
    rows, columns = a / a.sum() > 0, b / b.sum() > 0  # A share may underflow.
    if not (rows.all() and columns.all()):
        cost = cost[np.ix_(rows, columns)]
    return TransportFile(Instance(cost, a[rows] / a.sum(), b[columns] / b.sum(), eta, float(a.sum())), rows, columns)


def _marginal(archive: Archive, name: str) -> Array:
    masses = archive.numbers(name).astype(np.float64)
    archive.refuse_where(name, masses, masses < 0, "No mass may be negative.")
    archive.refuse_where(name, masses, masses > _MAX_MASS, "Scale the masses down.")
    if not masses.any():
        raise archive.error(name, "it holds no mass. At least one entry must be above 0.")
    return masses
