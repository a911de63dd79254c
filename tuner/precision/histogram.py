"""A histogram of a tensor's magnitudes, and where each calibration method would clip it.

The entropy method is that of Migacz, "8-bit inference with TensorRT" (GTC 2017).
"""

import numpy as np

from tuner.graph.constants import Array

_BINS_PER_OCTAVE = 32
"""A threshold is then right to about 2%."""
_OCTAVES = 48
"""From 2^-24 to 2^24. Anything beyond counts in the outermost bins."""
_EDGES = 2.0 ** (np.arange(_BINS_PER_OCTAVE * _OCTAVES + 1) / _BINS_PER_OCTAVE - _OCTAVES / 2)
_PERCENTILE = 99.99
"""One of the two that do best in Wu et al., "Integer quantization for deep learning inference" (2020)."""
_LINEAR_BINS = 2048
"""As in Migacz."""
_LEVELS = 128
"""The magnitudes that int8 has."""


class Histogram:
    """Its bins grow geometrically, so that samples can be added before the range is known. Zeros are left out."""

    def __init__(self) -> None:
        self._counts = np.zeros(len(_EDGES) - 1, np.int64)

    def add(self, values: Array) -> None:
        magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
        bins = (np.log2(magnitudes) + _OCTAVES / 2) * _BINS_PER_OCTAVE
        bins = bins.clip(0, len(self._counts) - 1).astype(np.intp)
        self._counts += np.bincount(bins, minlength=len(self._counts))

    def thresholds(self, peak: float) -> dict[str, float]:
        """By calibration method."""
        below_edges = np.concatenate([[0], np.cumsum(self._counts)])
        total = below_edges[-1]
        if not total or not peak:
            return {}
        percentile = float(_EDGES[np.searchsorted(below_edges, total * _PERCENTILE / 100)])
        linear_edges = np.linspace(0, peak, _LINEAR_BINS + 1)
        linear_counts = np.diff(np.interp(linear_edges, _EDGES, below_edges))
        ends = range(_LINEAR_BINS, _LEVELS - 1, -_LEVELS // 4)
        best_end = min(ends, key=lambda end: _divergence(linear_counts, end))
        return {"percentile": min(percentile, peak), "entropy": peak * best_end / _LINEAR_BINS}


def _divergence(counts: Array, end: int) -> float:
    """Of the distribution clipped at that bin from its rounded form, by Kullback and Leibler."""
    kept = counts[:end]
    clipped = np.append(kept[:-1], counts[end - 1 :].sum())
    # Rounding spreads each level's count evenly over those of its bins that are not empty.
    levels = np.arange(end) * _LEVELS // end
    spread = np.bincount(levels, kept) / np.maximum(np.bincount(levels, kept > 0), 1)
    rounded = spread[levels] * (kept > 0)
    seen = clipped > 0
    if not seen.any() or not rounded[seen].all():
        return np.inf
    p = clipped[seen] / clipped.sum()
    q = rounded[seen] / rounded.sum()
    return float(p @ np.log(p / q))
