"""A candidate engine and the one it is compared with, loaded together where the device has room."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from tuner.backends.protocol import Backend, Engine
from tuner.core.errors import DeviceMemoryError, EngineError
from tuner.core.tensors import Runner, Tensors
from tuner.data.accuracy.result import Checked
from tuner.data.checking import check
from tuner.data.elements import Array, family
from tuner.data.samples.store import read_inputs, read_references
from tuner.execution.worker import JobContext
from tuner.measure.messages import SAMPLES, JobInputs, Mix
from tuner.measure.objectives import Traffic
from tuner.measure.options import MeasureOptions
from tuner.measure.timing.conditions import Conditions, widest
from tuner.measure.timing.pairing import PairedTimer, Timer, time_alone

T = TypeVar("T")
_CANDIDATE, _DEFAULT = "candidate", "default"
_READING_SECONDS = 0.25


class EnginePair:
    """Loads each engine when it is first needed, and takes turns where both do not fit."""

    def __init__(
        self,
        backend: Backend,
        settings: MeasureOptions,
        shared: JobInputs,
        context: JobContext,
        engine: Path,
        against: str | None,
    ) -> None:
        self._backend, self._settings, self._plan = backend, settings, shared.plan
        self._samples = shared.path(context, SAMPLES)
        self._paths = {_CANDIDATE: engine} | ({_DEFAULT: context.locate(against)} if against else {})
        self._taken: dict[str, set[str]] = {}
        self._loaded: dict[str, Engine] = {}
        self._methods: dict[str, str] = {}
        self._crowded = False
        self._next_reading_at = 0.0
        self.load_seconds = 0.0
        self.conditions: Conditions | None = None

    @property
    def method(self) -> str:
        method = self._methods[_CANDIDATE]
        if self._methods.get(_DEFAULT, method) != method:
            method += f" (the default: {self._methods[_DEFAULT]})"
        return method + ("; timed in turn, as two engines do not fit on the device" if self._crowded else "")

    def check(self) -> Checked | None:
        """None for a random model, whose engine can only be seen to run and to give numbers."""
        if not self._plan.is_random:
            return self.compare()
        outputs = self._runner(_CANDIDATE)(read_inputs(self._samples, self._plan.timed))
        for name, reference in read_references(self._samples, self._plan.timed).tensors.items():
            if name not in outputs or (_is_finite(reference) and not _is_finite(outputs[name])):
                raise EngineError(f"With its own noise, the engine's output {name!r} is missing or not finite.")
        return None

    def compare(self) -> Checked:
        default = self._runner(_DEFAULT) if _DEFAULT in self._paths else None
        return check(self._runner(_CANDIDATE), self._plan, self._samples, self._settings, default)

    def paired(self, mix: Mix, seed: int) -> PairedTimer:
        traffic = self._traffic(mix)
        default, candidate = self._timer(_DEFAULT, traffic), self._timer(_CANDIDATE, traffic)
        # First runs load and allocate, which must not count as warming up.
        default(1)
        candidate(1)
        return PairedTimer(default, candidate, self._settings.warm_up, seed, lambda: self._crowded)

    def time_alone(self, mix: Mix) -> float:
        timer = self._timer(_CANDIDATE, self._traffic(mix))
        timer(1)
        return time_alone(timer, self._settings.effort)

    def close(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].close()

    def _runner(self, seat: str) -> Runner:
        return lambda inputs: self._use(seat, lambda engine: engine.run(self._fed(seat, inputs)))

    def _fed(self, seat: str, inputs: Mapping[str, Array]) -> Tensors:
        """A workload may have gained an input since an earlier release built this engine."""
        if not self._settings.workload:
            return dict(inputs)
        if seat not in self._taken:
            self._taken[seat] = {spec.name for spec in self._backend.declared(self._paths[seat])[0].inputs}
        return {name: array for name, array in inputs.items() if name in self._taken[seat]}

    def _traffic(self, mix: Mix) -> Traffic:
        return [(read_inputs(self._samples, sample), share) for sample, share in mix]

    def _timer(self, seat: str, traffic: Traffic) -> Timer:
        traffic = [(self._fed(seat, inputs), share) for inputs, share in traffic]

        def time_runs(runs: int, engine: Engine) -> list[float]:
            times = self._settings.goal.sample(engine, traffic, runs, self._settings.streams)
            if time.monotonic() >= self._next_reading_at:
                self.conditions = widest(self.conditions, Conditions.of(self._backend.device_state()))
                self._next_reading_at = time.monotonic() + _READING_SECONDS
            self._methods[seat] = engine.method
            return times

        return lambda runs: self._use(seat, partial(time_runs, runs))

    def _use(self, seat: str, action: Callable[[Engine], T]) -> T:
        if self._crowded and seat not in self._loaded:
            self.close()
        try:
            return action(self._load(seat))
        except DeviceMemoryError:
            if set(self._loaded) <= {seat}:
                raise
        self._crowded = True
        self.close()
        return action(self._load(seat))

    def _load(self, seat: str) -> Engine:
        if seat not in self._loaded:
            started = time.monotonic()
            self._loaded[seat] = self._backend.load(self._paths[seat])
            self.load_seconds = max(self.load_seconds, time.monotonic() - started)
        return self._loaded[seat]


def _is_finite(array: Array) -> bool:
    return family(array.dtype) != "float" or bool(np.isfinite(array).all())
