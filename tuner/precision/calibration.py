"""Measuring tensors on the samples."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper

from tuner.backends.reference import reference_runner
from tuner.core.tensors import Tensors
from tuner.precision.graphs import opset, prune

_AXES_AS_INPUT = 18
_EXAMPLE_ROWS, _EXAMPLE_SAMPLES = 16, 8


@dataclass(frozen=True)
class Measured:
    low: float = -1.0
    high: float = 1.0
    means: NDArray[Any] | None = None
    """For each channel."""


@dataclass(frozen=True)
class Channels:
    """Along a tensor's last axis. Each range takes in zero."""

    lows: NDArray[Any]
    highs: NDArray[Any]
    examples: NDArray[Any]
    """A few rows of the first samples."""


class Calibration:
    """Runs a copy of the model whose outputs are a few numbers about each tensor, so that no large one leaves it."""

    def __init__(self, model: ModelProto, prefix: str) -> None:
        self._model, self._prefix = ModelProto(), prefix
        self._model.CopyFrom(model)
        self._model.graph.ClearField("output")
        self._results: list[Tensors] = []

    def watch_ranges(self, tensors: Collection[str], ranks: Mapping[str, int]) -> None:
        """Also the means along axis 1, of those in `ranks`."""
        for name in tensors:
            self._reduce("ReduceMin", name, self._probe(name, "low"))
            self._reduce("ReduceMax", name, self._probe(name, "high"))
            if name in ranks:
                self._reduce("ReduceMean", name, self._probe(name, "means"), [0, *range(2, ranks[name])])

    def watch_channels(self, tensors: Collection[str]) -> None:
        for name in tensors:
            rows, examples = self._probe(name, "rows"), self._probe(name, "examples")
            self._model.graph.node.append(helper.make_node("Flatten", [name], [rows], axis=-1))
            self._reduce("ReduceMin", rows, self._probe(name, "lows"), [0])
            self._reduce("ReduceMax", rows, self._probe(name, "highs"), [0])
            bounds = self._integers(f"{examples}/start", [0]), self._integers(f"{examples}/end", [_EXAMPLE_ROWS])
            self._watch(helper.make_node("Slice", [rows, *bounds], [examples]))

    def run(self, samples: Iterable[Tensors], folder: Path) -> None:
        """`folder` holds the model's weights. Raises EngineError."""
        if not self._model.graph.output:
            return
        prune(self._model.graph)
        probe = folder / "probe.onnx"
        try:
            probe.write_bytes(self._model.SerializeToString())
            run = None
            for sample in samples:
                run = run or reference_runner(probe)
                found = run(sample)
                if len(self._results) >= _EXAMPLE_SAMPLES:
                    found = {name: value for name, value in found.items() if value.ndim < 2}
                self._results.append(found)
        finally:
            probe.unlink(missing_ok=True)

    def measured(self, tensor: str) -> Measured:
        """With no samples, a placeholder."""
        if not self._results:
            return Measured()
        extremes = [0.0, *map(float, self._finite(tensor, "low") + self._finite(tensor, "high"))]
        means = self._finite(tensor, "means")
        return Measured(min(extremes), max(extremes), np.mean(means, 0) if means else None)

    def channels(self, tensor: str) -> Channels | None:
        lows, highs, examples = (self._finite(tensor, figure) for figure in ("lows", "highs", "examples"))
        if not (lows and highs and examples):
            return None
        return Channels(np.min(lows, 0, initial=0), np.max(highs, 0, initial=0), np.concatenate(examples))

    def _finite(self, tensor: str, figure: str) -> list[NDArray[Any]]:
        # An empty tensor gives infinities, and so may a mask.
        probe = self._probe(tensor, figure)
        return [found[probe] for found in self._results if probe in found and np.isfinite(found[probe]).all()]

    def _probe(self, tensor: str, figure: str) -> str:
        return f"{self._prefix}{figure}/{tensor}"

    def _reduce(self, kind: str, source: str, result: str, axes: Sequence[int] = ()) -> None:
        node = helper.make_node(kind, [source], [result], keepdims=0)
        if axes and opset(self._model) < _AXES_AS_INPUT:
            node.attribute.append(helper.make_attribute("axes", axes))
        elif axes:
            node.input.append(self._integers(f"{result}/axes", axes))
        self._watch(node)

    def _integers(self, name: str, values: Sequence[int]) -> str:
        self._model.graph.initializer.append(helper.make_tensor(name, TensorProto.INT64, [len(values)], values))
        return name

    def _watch(self, node: NodeProto) -> None:
        self._model.graph.node.append(node)
        self._model.graph.output.append(helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None))
