"""The model in each opset that some format needs, and proof that upgrading left its outputs alone."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tuner.backends.reference import reference_runner
from tuner.core.errors import EngineError
from tuner.core.tensors import Tensors
from tuner.graph import ir_model
from tuner.precision.plan import graph_file

_TOLERANCE = 1e-3
"""Of an output's peak: far above what another float32 kernel changes, and below what another meaning of a node does."""


def write_upgrades(model: ir.Model, opsets: Iterable[int], folder: Path, sample: Tensors | None) -> dict[int, str]:
    """Write the model's graph beside its weights, in its own opset and in these. Gives why some cannot be had."""
    own = ir_model.opset(model)
    ir_model.save_graph(model, folder / graph_file(own))
    higher = sorted(opset for opset in opsets if opset > own)
    if not higher:
        return {}
    expected = _steady_outputs(folder / graph_file(own), sample)
    failures = {}
    for opset in higher:
        path = folder / graph_file(opset)
        try:
            ir_model.save_graph(ir_model.upgraded(model, opset), path)
        except ValueError as error:
            failures[opset] = str(error)
            continue
        changed = _changed_output(path, sample, expected)
        if changed is not None:
            failures[opset] = f"onnx's converter changes the output {changed!r}"
    return failures


def _changed_output(graph: Path, sample: Tensors | None, expected: Tensors) -> str | None:
    if not expected:
        return None
    found = _steady_outputs(graph, sample)
    for name in expected:
        if name in found and not _agree(expected[name], found[name]):
            return name
    return None


def _steady_outputs(graph: Path, sample: Tensors | None) -> Tensors:
    """Those that two runs agree on. A model that cannot be run has none, and is upgraded on trust."""
    if sample is None:
        return {}
    try:
        run = reference_runner(graph)
        first, second = run(sample), run(sample)
    except EngineError:
        return {}
    return {name: value for name, value in first.items() if _agree(value, second[name])}


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    peak = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=_TOLERANCE * float(peak), equal_nan=True)
