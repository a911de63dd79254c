"""Measuring tensors on the samples."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.backends.reference import reference_runner
from tuner.core.tensors import Tensors
from tuner.graph.constants import Array
from tuner.graph.editor import reads
from tuner.graph.ir_model import save_graph
from tuner.graph.probes import surface
from tuner.precision.histogram import Histogram
from tuner.precision.network import Network
from tuner.precision.plan import Measured

MIN_OPSET = 11
_EXAMPLE_ROWS, _MAX_EXAMPLE_ROWS = 16, 128
_MAX_DRAWS, _MAX_DRAWS_IN_ALL, _MAX_NESTED_DRAWS = 1 << 16, 1 << 23, 1 << 10

Smoothing = tuple[Array | None, Array | None]
"""What to take from each channel, and what then to divide it by."""


@dataclass(frozen=True)
class Channels:
    """Along a tensor's last axis."""

    lows: Array
    highs: Array
    examples: Array
    """A few rows of the first samples."""


@dataclass
class _Watch:
    """What is wanted of one tensor beside its range, and what has been seen of it."""

    histogram: Histogram | None = None
    rank: int = 0
    """Of a tensor whose channel means are wanted."""
    width: int = 0
    """Its channels."""
    smoother: Callable[[Channels], Smoothing] | None = None
    seen: dict[str, list[Array]] = field(default_factory=lambda: defaultdict(list))

    def add(self, figure: str, values: Array) -> None:
        if figure == "draws" and self.histogram:
            self.histogram.add(values)
        elif figure != "examples" or len(self.seen[figure]) < _MAX_EXAMPLE_ROWS:
            rows = values.reshape(-1, 1 if figure in ("low", "high", "size") else self.width)
            self.seen[figure].extend(rows[:_MAX_EXAMPLE_ROWS] if figure == "examples" else rows)

    def finite(self, figure: str) -> list[Array]:
        # An empty tensor gives infinities, and so may a mask.
        return [row for row in self.seen[figure] if np.isfinite(row).all()]

    def measured(self) -> Measured:
        extremes = [0.0, *(float(row[0]) for row in self.finite("low") + self.finite("high"))]
        found = Measured(min(extremes), max(extremes), int(np.max(self.seen["size"], initial=0)))
        found.is_infinite = bool(np.isneginf(self.seen["low"]).any() or np.isposinf(self.seen["high"]).any())
        if self.histogram:
            found.thresholds = self.histogram.thresholds(max(found.high, -found.low))
        if means := self.finite("means"):
            found.means = np.mean(means, 0).tolist()
        lows, highs, examples = map(self.finite, ("lows", "highs", "examples"))
        if self.smoother and lows and highs and examples:
            chosen = self.smoother(Channels(np.min(lows, 0), np.max(highs, 0), np.stack(examples)))
            found.centre, found.divisors = (None if each is None else each.tolist() for each in chosen)
        return found


class Calibration:
    """Turns a network into one whose outputs are a few numbers about each tensor, so that no large one leaves it."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._watches: dict[ir.Value, _Watch] = defaultdict(_Watch)

    def watch_range(self, value: ir.Value) -> None:
        self._watches.setdefault(value, _Watch())

    def watch_distribution(self, value: ir.Value) -> None:
        """For a tensor that will be clipped."""
        self._watches[value].histogram = self._watches[value].histogram or Histogram()

    def watch_means(self, value: ir.Value, rank: int, width: int) -> None:
        """Along axis 1."""
        if not self._watches[value].smoother:
            self._watches[value].rank, self._watches[value].width = rank, width

    def watch_channels(self, value: ir.Value, width: int, smoother: Callable[[Channels], Smoothing]) -> None:
        watch = self._watches[value]
        watch.smoother, watch.width, watch.rank = smoother, width, 0

    def run(self, samples: Iterable[Tensors]) -> dict[str, Measured]:
        """By the tensor's name, and empty with no samples. This uses up the network. Raises EngineError."""
        network, graph = self._network, self._network.model.graph
        names = {value: str(value.name) for value in self._watches}
        flow = [(network.data.intersection(reads(node)), node.outputs) for node in graph.all_nodes()]
        draws = min(
            _MAX_DRAWS, _MAX_DRAWS_IN_ALL // (sum(bool(each.histogram) for each in self._watches.values()) or 1)
        )
        readers = defaultdict(list)
        for value, watch in self._watches.items():
            for figure, probe in self._probes(value, watch, draws).items():
                readers[probe].append(partial(watch.add, figure))
        outputs = surface(network, readers)
        graph.outputs.clear()
        graph.outputs.extend(outputs.values())
        network.finish()
        run, path = None, network.folder / "probe.onnx"
        try:
            save_graph(network.model, path)
            for sample in samples if outputs else ():
                run = run or reference_runner(path)
                found = run(sample)
                for probe, output in outputs.items():
                    for read in readers[probe]:
                        read(found[str(output.name)])
        finally:
            path.unlink(missing_ok=True)
        measured = {value: watch.measured() for value, watch in self._watches.items() if run}
        unexercised = {value: names[value] for value, found in measured.items() if not (found.low or found.high)}
        for given, results in flow:
            if given and all(value in unexercised for value in given):
                unexercised.update(dict.fromkeys(results, min(unexercised[value] for value in given)))
        for value, found_of_one in measured.items():
            found_of_one.unexercised = unexercised.get(value)
        return {names[value]: each for value, each in measured.items()}

    def _probes(self, value: ir.Value, watch: _Watch, draws: int) -> dict[str, ir.Value]:
        network = self._network
        # In the graph that defines the tensor, where it is seen whichever branches go on to read it.
        assert value.graph is not None
        place = value.producer() or value.graph[0]
        add, reduce = partial(network.add, place), partial(network.reduce, place)
        value = add("Cast", value, to=ir.DataType.FLOAT)
        size = add("Size", value)
        probes = {"low": reduce("ReduceMin", value), "high": reduce("ReduceMax", value)}
        probes["size"] = add("Cast", size, to=ir.DataType.FLOAT)
        if watch.histogram:
            count = draws if place.graph is network.model.graph else min(draws, _MAX_NESTED_DRAWS)
            # One zero more, which the histogram leaves out, so that an empty tensor has something to draw.
            flat = add("Concat", network.reshape(place, value, [-1]), network.constant([0], np.float32), axis=0)
            drawn = network.constant(np.random.default_rng(0).integers(1 << 40, size=count))
            probes["draws"] = add("Gather", flat, add("Mod", drawn, add("Size", flat)))
        if watch.rank:
            probes["means"] = reduce("ReduceMean", value, [0, *range(2, watch.rank)])
        if watch.smoother:
            rows = add("Flatten", value, axis=-1)
            probes["examples"] = add("Slice", rows, network.constant([0]), network.constant([_EXAMPLE_ROWS]))
            probes.update(lows=reduce("ReduceMin", rows, [0]), highs=reduce("ReduceMax", rows, [0]))
        return {figure: network.reshape(place, probe, [-1]) for figure, probe in probes.items()}
