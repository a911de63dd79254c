"""Weights that have been rounded once, for the later jobs of the same sweep on this machine."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from tuner.core.errors import TunerError
from tuner.data.samples.store import read_tensors, write_tensors
from tuner.graph.constants import Array

_MIN_BYTES = 1 << 14
"""Fewer are rounded again as quickly as they are read."""


class RoundedWeights:
    """A file for each key. `calibration` tells one calibrated model from another. With no folder, nothing is kept."""

    def __init__(self, folder: Path | None = None, calibration: str = "") -> None:
        self._folder = folder
        self._calibration = calibration

    def get(self, key: object, compute: Callable[[], Sequence[Array]]) -> tuple[Array, ...]:
        if self._folder is None:
            return tuple(compute())
        path = self._folder / hashlib.sha256(repr((self._calibration, key)).encode()).hexdigest()
        if path.exists():
            return tuple(read_tensors(path)[0].values())
        arrays = tuple(map(np.asarray, compute()))
        if sum(array.nbytes for array in arrays) >= _MIN_BYTES:
            _store(arrays, path)
        return arrays


def _store(arrays: Sequence[Array], path: Path) -> None:
    """Whole or not at all, as the job may be killed. A full disk costs only the time to round again."""
    partial = path.with_suffix(f".{os.getpid()}")
    with suppress(OSError, TunerError):
        path.parent.mkdir(exist_ok=True)
        write_tensors(partial, {str(index): array for index, array in enumerate(arrays)}, {})
        partial.rename(path)
    partial.unlink(missing_ok=True)
