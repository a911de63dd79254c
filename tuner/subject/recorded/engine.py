"""The loaded engines of all a program's models, as one engine whose run is a whole request."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path

from tuner.backends.protocol import Engine
from tuner.core.tensors import Tensors
from tuner.data.elements import Array, dtype_named, family
from tuner.data.recording.replay import replay
from tuner.subject.recorded.description import Description, typical_inputs
from tuner.subject.recorded.pace import Pace


class ProgramEngine:
    """It runs the request that it is given, and always times the mean one."""

    def __init__(
        self, load: Callable[[Path], Engine], files: Sequence[Path], description: Description, prepared: Path
    ) -> None:
        self._description = description
        self._prepared = prepared
        self._engines: list[Engine] = []
        with ExitStack() as opened:
            for file in files:
                self._engines.append(load(file))
                opened.callback(self._engines[-1].close)
            self._opened = opened.pop_all()

    @property
    def method(self) -> str:
        methods = "; ".join(dict.fromkeys(engine.method for engine in self._engines))
        return f"the mean request, from its typical calls: {methods}"

    def run(self, inputs: Mapping[str, Array]) -> Tensors:
        return replay([partial(self._run_part, model) for model in range(len(self._engines))], inputs)

    def time(self, inputs: Tensors, runs: int) -> list[float]:
        return [sum(self.typical_times()) for _ in range(runs)]

    def time_streams(self, inputs: Tensors, runs: int, streams: int) -> float:
        total = 0.0
        for call, fed in zip(self._description.typical, self._typical_inputs, strict=True):
            total += call.count * self._engines[call.model].time_streams(fed, runs * call.repeats, streams)
        return total

    def typical_times(self) -> list[float]:
        """The milliseconds that the mean request spends on the calls like each typical one."""
        times = []
        for call, fed in zip(self._description.typical, self._typical_inputs, strict=True):
            times.append(call.count * statistics.median(self._engines[call.model].time(fed, call.repeats)))
        return times

    def pace(self) -> Pace:
        """For a decoder."""
        first_ms = later_ms = 0.0
        for call, milliseconds in zip(self._description.typical, self.typical_times(), strict=True):
            if call.is_later:
                later_ms += milliseconds
            else:
                first_ms += milliseconds
        return Pace(first_ms, 1000 * self._description.later_tokens / later_ms)

    def close(self) -> None:
        self._opened.close()

    @cached_property
    def _typical_inputs(self) -> list[Tensors]:
        """An engine knows the inputs that it has already bound by their identity."""
        found = []
        for number, call in enumerate(self._description.typical):
            types = self._description.parts[call.model].input_types
            found.append(as_taken(typical_inputs(self._prepared, number), types))
        return found

    def _run_part(self, model: int, inputs: Mapping[str, Array]) -> Tensors:
        return self._engines[model].run(as_taken(inputs, self._description.parts[model].input_types))


def as_taken(inputs: Mapping[str, Array], types: Mapping[str, str]) -> Tensors:
    """A compiler may give an engine narrower inputs than its model has."""
    taken = dict(inputs)
    for name, array in inputs.items():
        if name in types and array.dtype.name != types[name] and family(array.dtype) != "text":
            taken[name] = array.astype(dtype_named(types[name]))
    return taken
