"""Scaling a product's few large input channels down, and its weights up to match, as SmoothQuant does.

All channels share one int8 grid, so an outlier leaves few steps for the rest. The product itself stays the same, so
samples that are unlike real inputs can only make this less useful: nothing is clipped.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from tuner.graph.constants import Array
from tuner.precision.calibration import Channels
from tuner.precision.operators import Operator
from tuner.precision.quantising import pairwise_scale

_QUANTILES, _STRENGTHS = (0.5, 0.9, 0.98), (0.6, 1.0)
_DATA_STEPS = 255
_WORTHWHILE = 2.5
"""Smoothing costs a pass over the input on each run, so the squared error must fall by this factor."""


def divisors(products: Sequence[Operator], channels: Channels) -> Array | None:
    """For each channel of the input that the products share, or None where that gains too little."""
    peaks = np.maximum(channels.highs, -channels.lows)
    usual = [level for level in np.quantile(peaks, _QUANTILES) if level > 0]
    options = [np.maximum(peaks / level, 1) ** strength for level, strength in product(usual, _STRENGTHS)]
    options = [option.astype(np.float32) for option in (np.ones_like(peaks), *options)]
    weights = np.concatenate([operator.matrix() for operator in products], axis=1)
    with np.errstate(all="ignore"):
        exact = channels.examples @ weights
        errors = [np.square(_rounded_product(weights, channels, option) - exact).sum() for option in options]
    best = int(np.nan_to_num(errors, nan=np.inf).argmin())
    return options[best] if errors[best] < errors[0] / _WORTHWHILE else None


def _rounded_product(weights: Array, channels: Channels, divisors: Array) -> Array:
    scaled = weights * divisors[:, None]
    data_step = ((channels.highs / divisors).max() - (channels.lows / divisors).min()) / _DATA_STEPS
    weight_steps = pairwise_scale(scaled)
    sums = np.rint(channels.examples / divisors / data_step) @ np.rint(scaled / weight_steps)
    return np.asarray(sums * data_step * weight_steps)
