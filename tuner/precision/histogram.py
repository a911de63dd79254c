"""Where to clip a tensor, from a histogram of its magnitudes.

The entropy method is that of Migacz, "8-bit inference with TensorRT" (GTC 2017).
"""

import numpy as np

from tuner.graph.constants import Array

_BINS_PER_OCTAVE, _OCTAVES = 32, 48
_EDGES = 2.0 ** (np.arange(_BINS_PER_OCTAVE * _OCTAVES + 1) / _BINS_PER_OCTAVE - _OCTAVES / 2)
_PERCENTILE = 99.99
_LINEAR_BINS, _LEVELS = 2048, 128


class Histogram:
    """Its bins grow geometrically, so that samples can be added before the range is known. Zeros are left out."""

    def __init__(self) -> None:
        self._counts = np.zeros(len(_EDGES) - 1, np.int64)

    def add(self, values: Array) -> None:
        magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
        bins = ((np.log2(magnitudes) + _OCTAVES / 2) * _BINS_PER_OCTAVE).clip(0, len(self._counts) - 1)
        self._counts += np.bincount(bins.astype(np.intp), minlength=len(self._counts))

    def thresholds(self, peak: float) -> dict[str, float]:
        """By calibration method."""
        below = np.concatenate([[0], np.cumsum(self._counts)])
        if not (below[-1] and peak):
            return {}
        counts = np.diff(np.interp(np.linspace(0, peak, _LINEAR_BINS + 1), _EDGES, below))
        ends = range(_LINEAR_BINS, _LEVELS - 1, -_LEVELS // 4)
        return {
            "percentile": min(float(_EDGES[np.searchsorted(below, below[-1] * _PERCENTILE / 100)]), peak),
            "entropy": peak * min(ends, key=lambda end: _divergence(counts, end)) / _LINEAR_BINS,
        }


def _divergence(counts: Array, end: int) -> float:
    """Of the clipped distribution from its rounded form, by Kullback and Leibler."""
    kept, levels = counts[:end], np.arange(end) * _LEVELS // end
    clipped = np.append(kept[:-1], counts[end - 1 :].sum())
    spread = np.bincount(levels, kept) / np.maximum(np.bincount(levels, kept > 0), 1)
    rounded, seen = spread[levels] * (kept > 0), clipped > 0
    if not (seen.any() and rounded[seen].all()):
        return np.inf
    p, q = clipped[seen] / clipped.sum(), rounded[seen] / rounded.sum()
    return float(p @ np.log(p / q))
