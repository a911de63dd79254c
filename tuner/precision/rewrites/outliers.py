"""Evening out a product's input channels, which share one int8 grid, so that an outlier leaves steps for the rest.

Large channels are scaled down and their weights up to match, as in SmoothQuant (Xiao et al. 2023). Channels that sit
far from zero are centred, and the centre's product is added back in float, as in Outlier Suppression+ (Wei et al.
2023). The product itself stays the same, so samples that are unlike real inputs can only make this less useful: nothing
is clipped.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product

import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Array
from tuner.precision.calibration import Calibration, Channels, Smoothing
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.rewrites.scales import pairwise_scale

_QUANTILES = (0.5, 0.9, 0.98)
"""Channels are brought down to one of these quantiles of their peaks. The error on the samples decides which."""
_STRENGTHS = (0.6, 1.0)
"""The power to which a channel's excess is taken: partly, as SmoothQuant does, or wholly. Likewise decided."""
_DATA_STEPS = 255
_WORTHWHILE = 2.5
"""Scaling costs a pass on each run, and centring two, so each must cut the squared error by this factor."""
_MIN_CENTRING_ROWS = 16
"""The mean of each half is then off by about a third of the rows' spread."""
_MAX_COLUMNS = 4096
"""Of a vocabulary's many thousands, these show the error as well as all."""


def watch(operators: Iterable[Operator], calibration: Calibration) -> None:
    by_input = defaultdict(list)
    for operator in operators:
        if operator.is_matrix:
            by_input[operator.data].append(operator)
    for data, products in by_input.items():
        calibration.watch_channels(data, products[0].channels[0], partial(_choose, products))


def centred(network: Network, operator: Operator, multiply: Callable[[ir.Value], ir.Value], data: ir.Value) -> ir.Value:
    """`multiply` of the data, about its centre where calibration chose one."""
    found = network.measured(operator.data).centre
    if not found or not operator.is_matrix:
        return multiply(data)
    add = partial(network.add, operator.node)
    centre = np.array(found, np.float32)
    result = multiply(add("Sub", data, network.constant(centre)))
    return add("Add", result, network.constant(centre @ operator.matrix(), np.float32))


def _choose(products: Sequence[Operator], channels: Channels) -> Smoothing:
    weights = np.concatenate([operator.matrix() for operator in products], axis=1)
    weights = weights[:, :: math.ceil(weights.shape[1] / _MAX_COLUMNS)]
    divisors, error = _best_divisors(weights, channels)
    if len(channels.examples) < _MIN_CENTRING_ROWS:
        return None, divisors
    centre = channels.examples.mean(0)
    # Each half is judged about the mean of the other, since a few rows always lie near their own.
    first, second = np.array_split(channels.examples, 2)
    crossed = np.concatenate([first - second.mean(0), second - first.mean(0)])
    about_centre = Channels(channels.lows - centre, channels.highs - centre, crossed)
    centred_divisors, centred_error = _best_divisors(weights, about_centre)
    if centred_error < error / _WORTHWHILE:
        return centre, centred_divisors
    return None, divisors


def _best_divisors(weights: Array, channels: Channels) -> tuple[Array | None, float]:
    """None where they gain too little, and the squared error that is left."""
    peaks = np.maximum(channels.highs, -channels.lows)
    options = [np.ones_like(peaks, np.float32)]
    for level, strength in product(np.quantile(peaks, _QUANTILES), _STRENGTHS):
        if level > 0:
            options.append((np.maximum(peaks / level, 1) ** strength).astype(np.float32))
    errors = []
    with np.errstate(all="ignore"):
        exact = channels.examples @ weights
        for divisors in options:
            errors.append(float(np.square(_rounded_product(weights, channels, divisors) - exact).sum()))
    best = int(np.nan_to_num(errors, nan=np.inf).argmin())
    if errors[best] < errors[0] / _WORTHWHILE:
        return options[best], errors[best]
    return None, errors[0]


def _rounded_product(weights: Array, channels: Channels, divisors: Array) -> Array:
    scaled = weights * divisors[:, None]
    weight_steps = pairwise_scale(scaled)
    data_range = (channels.highs / divisors).max(initial=0) - (channels.lows / divisors).min(initial=0)
    data_step = data_range / _DATA_STEPS
    sums = np.rint(channels.examples / divisors / data_step) @ np.rint(scaled / weight_steps)
    return np.asarray(sums * data_step * weight_steps)
