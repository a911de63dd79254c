"""The error that a kernel's rounding leaves in a product, from the sizes of its steps alone.

Rounding to a step adds noise whose variance is a twelfth of the step's square. The noise of each operand is multiplied
by the other operand, and the noises of the channels add up. No product is computed, so many variants can be compared.
"""

from dataclasses import dataclass

import numpy as np

from tuner.graph.constants import Array
from tuner.precision.calibration import Runs
from tuner.precision.rewrites.scales import pairwise_scale

_UINT8_STEPS = 255
_INT8_PEAK = 127


@dataclass(frozen=True)
class Grid:
    """How a kernel rounds. By default, the whole input shares one 8-bit grid, and so does each column of weights."""

    per_row: bool = False
    """Whether each row of the input has a grid of its own."""
    block: int | None = None
    """The channels that share a scale, in a row of the input and in a column of weights."""
    weight_bits: int = 8


def squared_error(grid: Grid, runs: Runs, importance: Array, factors: Array, weights: Array) -> float:
    """Of the product of `weights` and the input times `factors`, summed over the example rows by their `importance`."""
    rows = runs.examples * factors
    row_energies = importance @ np.square(rows)
    weight_energies = np.square(weights).sum(1)
    if grid.block:
        starts = np.arange(0, len(weights), grid.block)
        row_steps = np.maximum.reduceat(np.abs(rows), starts, axis=1) / _INT8_PEAK
        weight_steps = np.maximum.reduceat(np.abs(weights), starts) / 2 ** (grid.weight_bits - 1)
        from_rows = importance @ np.square(row_steps) @ np.add.reduceat(weight_energies, starts)
        from_weights = np.add.reduceat(row_energies, starts) @ np.square(weight_steps).sum(1)
        return float(from_rows + from_weights) / 12
    if grid.per_row:
        row_noise = importance @ np.square(np.abs(rows).max(1) / _INT8_PEAK)
    else:
        ranges = (runs.highs * factors).max(1, initial=0) - (runs.lows * factors).min(1, initial=0)
        row_noise = importance.sum() * np.square(ranges / _UINT8_STEPS).mean()
    # A column of zeros is given a step of 1, and has no error.
    weight_noise = np.square(pairwise_scale(weights)[weights.any(0)]).sum()
    return float(row_noise * weight_energies.sum() + row_energies.sum() * weight_noise) / 12
