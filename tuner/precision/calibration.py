"""Measuring tensors on the samples."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tuner.backends.reference import reference_runner
from tuner.core.tensors import Tensors
from tuner.graph.constants import Array
from tuner.graph.opening import opset, save_graph
from tuner.precision.network import Network
from tuner.precision.plan import Measured

_AXES_AS_INPUT = 18
_EXAMPLE_ROWS, _EXAMPLE_SAMPLES = 16, 8


@dataclass(frozen=True)
class Channels:
    """Along a tensor's last axis. Each range takes in zero."""

    lows: Array
    highs: Array
    examples: Array
    """A few rows of the first samples."""


class Calibration:
    """Turns a network into one whose outputs are a few numbers about each tensor, so that no large one leaves it."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._probes: dict[ir.Value, dict[str, ir.Value]] = defaultdict(dict)
        self._smoothers: dict[ir.Value, Callable[[Channels], Array | None]] = {}

    def watch_range(self, value: ir.Value) -> None:
        self._probes[value].update(low=self._reduce("ReduceMin", value), high=self._reduce("ReduceMax", value))

    def watch_means(self, value: ir.Value, rank: int) -> None:
        """Along axis 1."""
        self._probes[value]["means"] = self._reduce("ReduceMean", value, [0, *range(2, rank)])

    def watch_channels(self, value: ir.Value, divisors: Callable[[Channels], Array | None]) -> None:
        network, place = self._network, self._network.model.graph[-1]
        rows, self._smoothers[value] = network.add(place, "Flatten", value, axis=-1), divisors
        examples = network.add(place, "Slice", rows, network.constant([0]), network.constant([_EXAMPLE_ROWS]))
        lows, highs = self._reduce("ReduceMin", rows, [0]), self._reduce("ReduceMax", rows, [0])
        self._probes[value].update(lows=lows, highs=highs, examples=examples)

    def run(self, samples: Iterable[Tensors]) -> dict[str, Measured]:
        """By the tensor's name. Raises EngineError."""
        graph, path = self._network.model.graph, self._network.folder / "probe.onnx"
        graph.outputs.clear()
        graph.outputs.extend(probe for probes in self._probes.values() for probe in probes.values())
        self._network.finish()
        run, results = None, list[Tensors]()
        try:
            save_graph(self._network.model, path)
            for sample in samples if self._probes else ():
                run = run or reference_runner(path)
                is_example = len(results) < _EXAMPLE_SAMPLES
                # An empty tensor gives infinities, and so may a mask.
                found = {name: array for name, array in run(sample).items() if np.isfinite(array).all()}
                results.append({name: array for name, array in found.items() if is_example or array.ndim < 2})
        finally:
            path.unlink(missing_ok=True)
        return {str(value.name): self._measured(value, results) for value in self._probes if results}

    def _measured(self, value: ir.Value, results: Sequence[Tensors]) -> Measured:
        seen: dict[str, list[Array]] = defaultdict(list)
        for figure, probe in self._probes[value].items():
            seen[figure] = [found[str(probe.name)] for found in results if probe.name in found]
        extremes = [0.0, *map(float, seen["low"] + seen["high"])]
        measured = Measured(min(extremes), max(extremes), np.mean(seen["means"], 0).tolist() if seen["means"] else None)
        if seen["lows"] and seen["highs"] and seen["examples"]:
            lows, highs = np.min(seen["lows"], 0, initial=0), np.max(seen["highs"], 0, initial=0)
            divisors = self._smoothers[value](Channels(lows, highs, np.concatenate(seen["examples"])))
            measured.divisors = None if divisors is None else divisors.tolist()
        return measured

    def _reduce(self, kind: str, value: ir.Value, axes: Sequence[int] = ()) -> ir.Value:
        network, place = self._network, self._network.model.graph[-1]
        if axes and opset(network.model) < _AXES_AS_INPUT:
            return network.add(place, kind, value, axes=axes, keepdims=0)
        return network.add(place, kind, value, *([network.constant(axes)] if axes else []), keepdims=0)
