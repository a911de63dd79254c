"""Choosing how to even out a product's input channels, so that an outlier leaves steps for the rest.

- Large channels are scaled down and their weights up to match, as in SmoothQuant (Xiao et al. 2023).
- Channels that sit far from zero are centred, and the centre's product is added back in float, as in Outlier
  Suppression+ (Wei et al. 2023).
- The few loudest go through a small float product of their own, as in LLM.int8 (Dettmers et al. 2022).

The product itself stays the same, so samples that are unlike real inputs can only make this less useful: nothing is
clipped. Each of these costs time on every run, so it must cut the error by enough to pay for that.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from tuner.graph.constants import Array
from tuner.precision.calibration import Runs
from tuner.precision.plan import Evening
from tuner.precision.rewrites.rounding_error import Grid, squared_error
from tuner.precision.speed import CPU, ELEMENT_TIME, GATHER_TIME, NODE_TIME

_SCALINGS = ((0.5, 0.5), (0.5, 1.0), (0.9, 0.6), (0.9, 1.0), (0.98, 1.0), (1.0, 0.0))
"""The quantile of the channels' peaks to come down to, and the power to which the excess is taken. The last is none."""
_FLOAT_COUNTS = (0, 8, 32)
_MAX_FLOAT_SHARE = 1 / 16
"""Of the channels. That many in float32 take half the bytes of all the others in 4 bits."""
_MIN_CENTRING_ROWS = 16
"""The mean of each half is then off by about a third of the rows' spread."""
_MAX_RUNS = 64
"""So many, evenly spread, show the usual range as well as all."""
_CHANCE_ROWS = 16
"""A choice that is fitted to so many rows halves their error by chance alone."""


@dataclass(frozen=True)
class Care:
    """What a smaller error is worth. Calibration cannot tell, since that depends on ε."""

    time_per_halving: float
    """The share of the product's time to pay for halving its squared error."""
    always_worth: float = 2.5
    """A step that cuts the squared error by this factor is always taken. Only for a small product is any step dear."""


LEAST = Care(0.003, always_worth=math.inf)
"""Only what is nearly free, as on a vocabulary's head. Scaling alone would leave too little of 4-bit weights."""
HASTY = Care(0.02, always_worth=math.inf)
"""Only what pays many times over. MiniLM's int8 then scales 16 of its 24 inputs, and loses under a third as much."""
USUAL = Care(0.2)
"""MiniLM's int8 then loses a tenth as much as with no evening, for 8% more time."""
THOROUGH = Care(1.0)
"""For a format that is chosen where the usual one loses too much."""


@dataclass(frozen=True)
class Products:
    """Those that read one input."""

    weights: Array
    """Some of their columns, side by side."""
    widths: Sequence[int]
    """The number of columns that each has."""
    time: float
    """Of all of them in one usual run, as `Speed` counts it."""


@dataclass(frozen=True)
class _Variant:
    """Which steps are taken. The default takes none."""

    is_centred: bool = False
    float_count: int = 0
    scaling: tuple[float, float] = _SCALINGS[-1]


def choose(grid: Grid, care: Care, runs: Runs, products: Products) -> Evening:
    """First whether to centre and how many channels stay in float, and then how to scale the rest."""
    judge = _Judge(grid, care, runs, products)
    centrings = (False, True) if len(runs.examples) >= _MIN_CENTRING_ROWS else (False,)
    counts = [count for count in _FLOAT_COUNTS if count <= _MAX_FLOAT_SHARE * len(products.weights)]
    variants = [_Variant(is_centred) for is_centred in centrings]
    for is_centred, count in product(centrings, counts):
        variants.append(_Variant(is_centred, count, _SCALINGS[0]))
    best = min(variants, key=judge.cost)
    rescaled = [replace(best, scaling=scaling) for scaling in _SCALINGS]
    return judge.evening(min([best, *rescaled], key=judge.cost))


class _Judge:
    """Weighs the error that each variant leaves against the time that it adds."""

    def __init__(self, grid: Grid, care: Care, runs: Runs, products: Products) -> None:
        self._grid = grid
        self._care = care
        self._products = products
        chosen = np.unique(np.linspace(0, len(runs.lows) - 1, _MAX_RUNS, dtype=int))
        plain = replace(runs, lows=runs.lows[chosen], highs=runs.highs[chosen])
        self._centre = runs.examples.mean(0)
        self._runs = {False: plain}
        if len(runs.examples) >= _MIN_CENTRING_ROWS:
            self._runs[True] = _about(self._centre, plain)
        self._loudness = {is_centred: _loudness(each) for is_centred, each in self._runs.items()}
        # Each row's error counts beside its own size, or a decoder's huge first token would decide alone.
        energies = np.square(runs.examples, dtype=np.float64).sum(1)
        self._importance = np.divide(1, energies, out=np.zeros_like(energies), where=energies > 0)
        self._costs: dict[_Variant, float] = {}

    def cost(self, variant: _Variant) -> float:
        if variant not in self._costs:
            with np.errstate(all="ignore"):
                cost = self._error(variant) * self._price(variant)
            self._costs[variant] = float(np.nan_to_num(cost, nan=np.inf))
        return self._costs[variant]

    def evening(self, variant: _Variant) -> Evening:
        evening = Evening(in_float=self._in_float(variant).tolist())
        if variant.is_centred:
            evening.centre = self._centre.tolist()
        divisors = self._divisors(variant)
        if (divisors != 1).any():
            evening.divisors = divisors.tolist()
        return evening

    def _error(self, variant: _Variant) -> float:
        divisors = self._divisors(variant)
        is_rounded = np.ones_like(divisors)
        is_rounded[self._in_float(variant)] = 0
        weights = self._products.weights * (is_rounded * divisors)[:, None]
        runs = self._runs[variant.is_centred]
        return squared_error(self._grid, runs, self._importance, is_rounded / divisors, weights)

    def _price(self, variant: _Variant) -> float:
        """The factor by which it must cut the squared error."""
        runs = self._runs[False]
        rows = runs.usual_rows
        widths = self._products.widths
        on_input = NODE_TIME + ELEMENT_TIME * rows * len(self._products.weights)
        on_results = NODE_TIME * len(widths) + ELEMENT_TIME * rows * sum(widths)
        steps = []
        if variant.scaling[1] or variant.float_count:
            steps.append(on_input)
        if variant.is_centred:
            # A bias often adds the offset for free. At that price, MiniLM centres eight more inputs and gains nothing.
            steps.append(on_input + on_results)
        if variant.float_count:
            per_channel = GATHER_TIME * rows + (CPU + rows) * sum(widths)
            steps.append(NODE_TIME + 2 * on_results + variant.float_count * per_channel)
        price = 1.0
        for time in steps:
            halvings = time / self._products.time / self._care.time_per_halving
            price *= min(np.exp2(halvings), self._care.always_worth)
        if steps:
            price *= 1 + _CHANCE_ROWS / len(runs.examples)
        return price

    def _in_float(self, variant: _Variant) -> Array:
        loudest_first = np.argsort(-self._loudness[variant.is_centred], kind="stable")
        return np.sort(loudest_first[: variant.float_count])

    def _divisors(self, variant: _Variant) -> Array:
        """None is under 1, since a channel that the samples leave quiet may be loud on other inputs."""
        loudness = self._loudness[variant.is_centred]
        quantile, strength = variant.scaling
        level = np.quantile(loudness, quantile)
        if not level > 0:
            return np.ones_like(loudness)
        divisors = np.maximum(loudness / level, 1) ** strength
        divisors[self._in_float(variant)] = 1
        return np.asarray(divisors, np.float32)


def _about(centre: Array, runs: Runs) -> Runs:
    # Each half is judged about the mean of the other, since a few rows always lie near their own.
    first, second = np.array_split(runs.examples, 2)
    crossed = np.concatenate([first - second.mean(0), second - first.mean(0)])
    return replace(runs, lows=runs.lows - centre, highs=runs.highs - centre, examples=crossed)


def _loudness(runs: Runs) -> Array:
    """Each channel's typical peak, beside the highest of the same run."""
    peaks = np.maximum(runs.highs, -runs.lows)
    highest = peaks.max(1, keepdims=True)
    return np.asarray(np.sqrt(np.square(peaks / np.where(highest > 0, highest, 1)).mean(0)), np.float32)
