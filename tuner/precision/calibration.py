"""Probes that measure tensors on the samples."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tuner.backends.reference import reference_runner
from tuner.core.memory import release_freed
from tuner.core.tensors import Runner, Tensors
from tuner.graph.constants import Array
from tuner.graph.editor import reads
from tuner.graph.ir_model import save_graph
from tuner.graph.probes import surface
from tuner.precision.histogram import Histogram
from tuner.precision.network import Network
from tuner.precision.plan import Evening, Measured

MIN_OPSET = 11
"""The first in which the probes can be written."""
_EXAMPLE_ROWS_PER_RUN = 16
_MAX_EXAMPLE_ROWS = 128
"""So they come from eight samples or more, and multiplying them by a weight takes no time."""
_MAX_DRAWS = 1 << 16
"""Of one tensor on one sample. Some six of these lie above the 99.99th percentile."""
_MAX_DRAWS_IN_ALL = 1 << 23
"""That is 32 MiB of outputs for a sample."""
_MAX_NESTED_DRAWS = 1 << 10
"""A loop draws on each of its passes."""

OpenRunner = Callable[[Path], Runner]
"""Both it and the runner raise EngineError."""


@dataclass(frozen=True)
class Runs:
    """A product's input, each time that it was computed."""

    lows: Array
    """A row of channels for each run, as is `highs`."""
    highs: Array
    examples: Array
    """A few rows of the first samples."""
    usual_rows: float
    """In one run."""


class _Figure(Enum):
    """What one probe tells of a tensor, each time that the tensor is computed."""

    LOW = auto()
    HIGH = auto()
    SIZE = auto()
    SHAPE = auto()
    DRAWS = auto()
    CHANNEL_MEANS = auto()
    CHANNEL_LOWS = auto()
    CHANNEL_HIGHS = auto()
    EXAMPLE_ROWS = auto()


@dataclass
class _Watch:
    """What is wanted of one tensor beside its range, and what has been seen of it."""

    histogram: Histogram | None = None
    has_shape: bool = False
    rank: int = 0
    """Of a tensor whose channel means are wanted."""
    channels: int = 0
    eveners: dict[str, Callable[[Runs], Evening]] = field(default_factory=dict)
    rows: dict[_Figure, list[Array]] = field(default_factory=lambda: defaultdict(list))

    def add(self, figure: _Figure, values: Array) -> None:
        """`values` are those of every pass of one run, end to end."""
        rows = self.rows[figure]
        if figure is _Figure.DRAWS:
            assert self.histogram
            self.histogram.add(values)
        elif figure is _Figure.SHAPE:
            rows.append(values)
        elif figure in (_Figure.LOW, _Figure.HIGH, _Figure.SIZE):
            rows.extend(values.reshape(-1, 1))
        elif figure is not _Figure.EXAMPLE_ROWS:
            rows.extend(values.reshape(-1, self.channels))
        elif len(rows) < _MAX_EXAMPLE_ROWS:
            rows.extend(values.reshape(-1, self.channels)[:_MAX_EXAMPLE_ROWS])

    def measured(self) -> Measured:
        extremes = [0.0]
        for row in self._finite(_Figure.LOW) + self._finite(_Figure.HIGH):
            extremes.append(float(row[0]))
        found = Measured(min(extremes), max(extremes), int(np.max(self.rows[_Figure.SIZE], initial=0)))
        found.runs = len(self.rows[_Figure.SIZE])
        if np.isneginf(self.rows[_Figure.LOW]).any() or np.isposinf(self.rows[_Figure.HIGH]).any():
            found.is_infinite = True
        if self.histogram:
            found.thresholds = self.histogram.thresholds(max(found.high, -found.low))
        shapes = self.rows[_Figure.SHAPE]
        if len({len(shape) for shape in shapes}) == 1:
            found.shape = tuple(np.max(shapes, 0).astype(int).tolist())
        means = self._finite(_Figure.CHANNEL_MEANS)
        if means:
            found.means = np.mean(means, 0).tolist()
        found.evenings = self._evenings()
        return found

    def _evenings(self) -> dict[str, Evening]:
        lows = self.rows[_Figure.CHANNEL_LOWS]
        highs = self.rows[_Figure.CHANNEL_HIGHS]
        examples = self._finite(_Figure.EXAMPLE_ROWS)
        if not (self.eveners and lows and examples):
            return {}
        is_finite = np.isfinite(lows).all(1) & np.isfinite(highs).all(1)
        if not is_finite.any():
            return {}
        usual_rows = max(float(np.median(self.rows[_Figure.SIZE])) / self.channels, 1)
        runs = Runs(np.stack(lows)[is_finite], np.stack(highs)[is_finite], np.stack(examples), usual_rows)
        return {name: choose(runs) for name, choose in self.eveners.items()}

    def _finite(self, figure: _Figure) -> list[Array]:
        # An empty tensor gives infinities, and so may a mask.
        return [row for row in self.rows[figure] if np.isfinite(row).all()]


_Readers = Mapping[ir.Value, list[tuple[_Watch, _Figure]]]
"""Who takes the values of each probe, and as what."""
_Flow = list[tuple[set[ir.Value], list[ir.Value]]]
"""For each node in order, the data that it reads and the tensors that it makes."""


class Calibration:
    """Turns a network into one whose outputs are a few numbers about each tensor, so that no large one leaves it."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._watches: dict[ir.Value, _Watch] = defaultdict(_Watch)

    def watch_range(self, value: ir.Value) -> None:
        self._watches.setdefault(value, _Watch())

    def watch_distribution(self, value: ir.Value) -> None:
        """For a tensor that will be clipped."""
        watch = self._watches[value]
        if not watch.histogram:
            watch.histogram = Histogram()

    def watch_shape(self, value: ir.Value) -> None:
        """Not inside a branch or a loop, whose passes could not be told apart."""
        if value.graph is self._network.model.graph:
            self._watches[value].has_shape = True

    def watch_means(self, value: ir.Value, rank: int, channels: int) -> None:
        """Along axis 1."""
        watch = self._watches[value]
        if not watch.eveners:
            watch.rank = rank
            watch.channels = channels

    def watch_runs(self, value: ir.Value, channels: int, name: str, choose: Callable[[Runs], Evening]) -> None:
        """Along the last axis, in place of any means. What is chosen is kept in `Measured.evenings` under `name`."""
        watch = self._watches[value]
        watch.eveners.setdefault(name, choose)
        watch.channels = channels
        watch.rank = 0

    def run(self, samples: Iterable[Tensors], open_runner: OpenRunner | None = None) -> dict[str, Measured]:
        """By the tensor's name, and empty with no samples. This uses up the network. Raises EngineError.

        The probes run in the reference runtime, unless another is given.
        """
        # Both are taken before the probes go in, which rename and rewire some tensors.
        names = {value: str(value.name) for value in self._watches}
        flow = []
        for node in self._network.model.graph.all_nodes():
            flow.append((self._network.data.intersection(reads(node)), list(node.outputs)))
        readers = self._add_probes()
        if not readers or not self._run_samples(samples, readers, open_runner or reference_runner):
            return {}
        measured = {value: watch.measured() for value, watch in self._watches.items()}
        _mark_unexercised(measured, names, flow)
        return {names[value]: found for value, found in measured.items()}

    def _add_probes(self) -> _Readers:
        """Make them the graph's only outputs."""
        histograms = [watch for watch in self._watches.values() if watch.histogram]
        draws = min(_MAX_DRAWS, _MAX_DRAWS_IN_ALL // max(len(histograms), 1))
        readers = defaultdict(list)
        for value, watch in self._watches.items():
            for figure, probe in self._probes(value, watch, draws).items():
                readers[probe].append((watch, figure))
        outputs = surface(self._network, readers)
        for output in outputs.values():
            # TensorRT's parser needs each output's type.
            output.dtype = ir.DataType.FLOAT
        graph = self._network.model.graph
        graph.outputs.clear()
        graph.outputs.extend(outputs.values())
        self._network.finish()
        return {output: readers[probe] for probe, output in outputs.items()}

    def _run_samples(self, samples: Iterable[Tensors], readers: _Readers, open_runner: OpenRunner) -> bool:
        """Whether there was any."""
        path = self._network.folder / "probe.onnx"
        run = None
        try:
            save_graph(self._network.model, path)
            for sample in samples:
                if run is None:
                    release_freed()
                    run = open_runner(path)
                results = run(sample)
                for output, own_readers in readers.items():
                    for watch, figure in own_readers:
                        watch.add(figure, results[str(output.name)])
        finally:
            path.unlink(missing_ok=True)
        return run is not None

    def _probes(self, value: ir.Value, watch: _Watch, draws: int) -> dict[_Figure, ir.Value]:
        network = self._network
        # In the graph that defines the tensor, where it is seen whichever branches go on to read it.
        assert value.graph is not None
        place = value.producer() or value.graph[0]
        add = partial(network.add, place)
        reduce = partial(network.reduce, place)
        value = add("Cast", value, to=ir.DataType.FLOAT)
        probes = {_Figure.SIZE: add("Cast", add("Size", value), to=ir.DataType.FLOAT)}
        if watch.has_shape:
            probes[_Figure.SHAPE] = add("Cast", add("Shape", value), to=ir.DataType.FLOAT)
        if watch.histogram:
            probes[_Figure.DRAWS] = self._draws(place, value, draws)
        if watch.rank:
            probes[_Figure.CHANNEL_MEANS] = reduce("ReduceMean", value, [0, *range(2, watch.rank)])
        if watch.eveners:
            rows = add("Flatten", value, axis=-1)
            start, end = network.constant([0]), network.constant([_EXAMPLE_ROWS_PER_RUN])
            probes[_Figure.EXAMPLE_ROWS] = add("Slice", rows, start, end, network.constant([0]))
            probes[_Figure.CHANNEL_LOWS] = reduce("ReduceMin", rows, [0])
            probes[_Figure.CHANNEL_HIGHS] = reduce("ReduceMax", rows, [0])
        # The extremes of the channels' extremes save two passes over the tensor.
        probes[_Figure.LOW] = reduce("ReduceMin", probes.get(_Figure.CHANNEL_LOWS, value))
        probes[_Figure.HIGH] = reduce("ReduceMax", probes.get(_Figure.CHANNEL_HIGHS, value))
        return {figure: network.reshape(place, probe, [-1]) for figure, probe in probes.items()}

    def _draws(self, place: ir.Node, value: ir.Value, count: int) -> ir.Value:
        """Elements from places that are random, but the same on every run."""
        network = self._network
        add = partial(network.add, place)
        if place.graph is not network.model.graph:
            count = min(count, _MAX_NESTED_DRAWS)
        # One zero more, which the histogram leaves out, so that an empty tensor has something to draw.
        flat = add("Concat", network.reshape(place, value, [-1]), network.constant([0], np.float32), axis=0)
        random = network.constant(np.random.default_rng(0).integers(1 << 40, size=count))
        return add("Gather", flat, add("Mod", random, add("Size", flat)))


def _mark_unexercised(measured: Mapping[ir.Value, Measured], names: Mapping[ir.Value, str], flow: _Flow) -> None:
    """Blame each tensor that was always zero, or that comes from such tensors alone, on the one where that began."""
    origins = {}
    for value, found in measured.items():
        if found.low == found.high == 0:
            origins[value] = names[value]
    for sources, results in flow:
        if sources and sources <= origins.keys():
            origin = min(origins[source] for source in sources)
            origins.update(dict.fromkeys(results, origin))
    for value, found in measured.items():
        found.unexercised = origins.get(value)
