"""The slow runs of the reference runtime, kept one by one, so that preparing that is cut short goes on from there."""

import hashlib
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np

from tuner.backends.reference import reference_version
from tuner.core.errors import TunerError
from tuner.core.tensors import Runner, Tensors
from tuner.data.elements import Array, bytes_of, family
from tuner.data.samples.store import read_tensors, write_tensors
from tuner.graph.outline import read_outline

MIN_SECONDS = 0.02
"""A thousand quicker runs are made again in less than half a minute."""
_SECONDS_PER_BYTE = 2e-8
"""Ten times what hashing and writing take, so that keeping a run adds no more than a tenth to it."""


class KeptRuns:
    """Stands in for a model's runner. The folder serves one set of the user's files, which fix the large weights.

    A run is known by its place in the order too, since running the same inputs twice is how noise is found.
    """

    def __init__(self, folder: Path, model: Path, run: Runner) -> None:
        self._folder = folder
        self._run = run
        self._graph = read_outline(model)
        self._numbers = count()

    def __call__(self, inputs: Mapping[str, Array]) -> Tensors:
        path = self._folder / f"{self._name}-{next(self._numbers)}"
        with suppress(TunerError, KeyError, TypeError):  # there is none, or it is damaged
            outputs, header = read_tensors(path)
            if header["digest"] == _digest(inputs, outputs):
                return outputs
        started = time.monotonic()
        outputs = self._run(inputs)
        size = sum(np.asarray(array).nbytes for array in (*inputs.values(), *outputs.values()))
        if time.monotonic() - started >= max(MIN_SECONDS, size * _SECONDS_PER_BYTE):
            _keep(path, inputs, outputs)
        return outputs

    @cached_property
    def _name(self) -> str:
        graph = self._graph.SerializeToString(deterministic=True)
        return hashlib.sha256(reference_version().encode() + graph).hexdigest()[:32]


def _keep(path: Path, inputs: Mapping[str, Array], outputs: Tensors) -> None:
    partial = path.with_suffix(f".{os.getpid()}")
    with suppress(TunerError, OSError):  # a full disk costs only the time to run it again
        path.parent.mkdir(exist_ok=True)
        write_tensors(partial, outputs, {"digest": _digest(inputs, outputs)})
        partial.rename(path)
    partial.unlink(missing_ok=True)


def _digest(*groups: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for tensors in groups:
        for name, tensor in tensors.items():
            array = np.asarray(tensor, order="C")
            digest.update(repr((name, array.dtype.name, array.shape)).encode())
            if family(array.dtype) == "text":
                digest.update(repr(array.tolist()).encode())
            else:
                digest.update(bytes_of(array))
    return digest.hexdigest()
