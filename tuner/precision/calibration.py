"""Measuring tensors on the samples."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from tuner.backends.ort.session import reference_runner
from tuner.precision.graphs import opset, prune
from tuner.tensors import Tensors

_REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceMean")
_AXES_AS_INPUT = 18


@dataclass(frozen=True)
class Measured:
    low: float = -1.0
    high: float = 1.0
    means: NDArray[Any] | None = None
    """For each channel."""


def calibrate(
    model: ModelProto,
    folder: Path,
    prefix: str,
    tensors: Collection[str],
    ranks: Mapping[str, int],
    samples: Iterable[Tensors],
) -> dict[str, Measured]:
    """The range of each tensor, and channel means for those in `ranks`. With no samples, placeholders.

    Raises EngineError.
    """
    probe = folder / "probe.onnx"
    try:
        probe.write_bytes(_with_probes(model, prefix, tensors, ranks).SerializeToString())
        run, rows = None, []
        for sample in samples:
            run = run or reference_runner(probe)
            rows.append(run(sample))
    finally:
        probe.unlink(missing_ok=True)
    return {name: _combine(rows, f"{prefix}{name}") if rows else Measured() for name in tensors}


def _combine(rows: Sequence[Tensors], probe: str) -> Measured:
    lows, highs, means = ([row[key] for row in rows if key in row] for key in (f"{probe}/{k}" for k in _REDUCTIONS))
    # An empty tensor gives infinities, and so may a mask.
    extremes = [0.0, *(float(value) for value in lows + highs if np.isfinite(value))]
    means = [channels for channels in means if np.isfinite(channels).all()]
    return Measured(min(extremes), max(extremes), np.mean(means, 0) if means else None)


def _with_probes(model: ModelProto, prefix: str, tensors: Collection[str], ranks: Mapping[str, int]) -> ModelProto:
    """A copy whose outputs are a few numbers about each tensor, so that no large one leaves the runtime."""
    probed = ModelProto()
    probed.CopyFrom(model)
    graph = probed.graph
    graph.ClearField("output")
    for name in tensors:
        for kind in _REDUCTIONS if name in ranks else _REDUCTIONS[:2]:
            result = f"{prefix}{name}/{kind}"
            node = helper.make_node(kind, [name], [result], keepdims=0)
            if kind == "ReduceMean":
                axes = [0, *range(2, ranks[name])]
                if opset(model) < _AXES_AS_INPUT:
                    node.attribute.append(helper.make_attribute("axes", axes))
                else:
                    node.input.append(f"{result}/axes")
                    graph.initializer.append(helper.make_tensor(node.input[1], TensorProto.INT64, [len(axes)], axes))
            graph.node.append(node)
            graph.output.append(helper.make_tensor_value_info(result, TensorProto.FLOAT, None))
    prune(graph)
    return probed
