"""Evening out a product's input channels, which share one int8 grid, so that an outlier leaves steps for the rest.

Large channels are scaled down and their weights up to match, as in SmoothQuant (Xiao et al. 2023). Channels that sit
far from zero are centred, and the centre's product is added back in float, as in Outlier Suppression+ (Wei et al.
2023). The product itself stays the same, so samples that are unlike real inputs can only make this less useful: nothing
is clipped.
"""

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

_QUANTILES, _STRENGTHS = (0.5, 0.9, 0.98), (0.6, 1.0)
_DATA_STEPS = 255
_WORTHWHILE = 2.5
"""Scaling costs a pass on each run, and centring two, so each must cut the squared error by this factor."""
_MIN_CENTRING_ROWS = 16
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
    if not (operator.is_matrix and (found := network.measured(operator.data).centre)):
        return multiply(data)
    add, centre = partial(network.add, operator.node), np.array(found, np.float32)
    result = multiply(add("Sub", data, network.constant(centre)))
    return add("Add", result, network.constant(centre @ operator.matrix(), np.float32))


def _choose(products: Sequence[Operator], channels: Channels) -> Smoothing:
    weights = np.concatenate([operator.matrix() for operator in products], axis=1)
    weights = weights[:, :: -(-weights.shape[1] // _MAX_COLUMNS)]
    divisors, error = _best_divisors(weights, channels)
    if len(rows := channels.examples) >= _MIN_CENTRING_ROWS:
        # Judged about the mean of other rows, since a few rows always lie near their own.
        first, second = np.array_split(rows, 2)
        crossed = np.concatenate([first - second.mean(0), second - first.mean(0)])
        centre = rows.mean(0)
        about, less = _best_divisors(weights, Channels(channels.lows - centre, channels.highs - centre, crossed))
        if less < error / _WORTHWHILE:
            return centre, about
    return None, divisors


def _best_divisors(weights: Array, channels: Channels) -> tuple[Array | None, float]:
    """None where they gain too little, and the squared error that is left."""
    peaks = np.maximum(channels.highs, -channels.lows)
    usual = [level for level in np.quantile(peaks, _QUANTILES) if level > 0]
    options = [np.maximum(peaks / level, 1) ** strength for level, strength in product(usual, _STRENGTHS)]
    options = [option.astype(np.float32) for option in (np.ones_like(peaks), *options)]
    with np.errstate(all="ignore"):
        exact = channels.examples @ weights
        errors = [float(np.square(_rounded_product(weights, channels, option) - exact).sum()) for option in options]
    best = int(np.nan_to_num(errors, nan=np.inf).argmin())
    return (options[best], errors[best]) if errors[best] < errors[0] / _WORTHWHILE else (None, errors[0])


def _rounded_product(weights: Array, channels: Channels, divisors: Array) -> Array:
    scaled = weights * divisors[:, None]
    data_range = (channels.highs / divisors).max(initial=0) - (channels.lows / divisors).min(initial=0)
    data_step, weight_steps = data_range / _DATA_STEPS, pairwise_scale(scaled)
    sums = np.rint(channels.examples / divisors / data_step) @ np.rint(scaled / weight_steps)
    return np.asarray(sums * data_step * weight_steps)
