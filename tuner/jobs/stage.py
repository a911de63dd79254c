"""A candidate engine and the one it is compared with, loaded together where the device has room."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from tuner.accuracy.check import check
from tuner.accuracy.result import Checked
from tuner.backends.protocol import Backend, Engine
from tuner.errors import DeviceMemoryError
from tuner.jobs.messages import SAMPLES, Bench, effort_of
from tuner.samples.store import read_inputs
from tuner.settings import Settings
from tuner.tensors import Runner, Tensors
from tuner.timing.pairing import Duel, Timer, time_alone
from tuner.workers.child import Workplace

T = TypeVar("T")
_CANDIDATE, _DEFAULT = "candidate", "default"


class Stage:
    def __init__(
        self, backend: Backend, settings: Settings, bench: Bench, place: Workplace, engine: Path, against: str | None
    ) -> None:
        self._backend, self._settings, self._plan = backend, settings, bench.plan
        self._samples = bench.path(place, SAMPLES)
        self._paths = {_CANDIDATE: engine} | ({_DEFAULT: place.locate(against)} if against else {})
        self._loaded: dict[str, Engine] = {}
        self._methods: dict[str, str] = {}
        self._crowded = False
        self.load_seconds = 0.0

    @property
    def method(self) -> str:
        method = self._methods[_CANDIDATE]
        if self._methods.get(_DEFAULT, method) != method:
            method += f" (the default: {self._methods[_DEFAULT]})"
        return method + ("; timed in turn, as two engines do not fit on the device" if self._crowded else "")

    def check(self) -> Checked:
        default = self._runner(_DEFAULT) if _DEFAULT in self._paths else None
        return check(self._runner(_CANDIDATE), self._plan, self._samples, self._settings, default)

    def duel(self, sample: int, seed: int) -> Duel:
        inputs = read_inputs(self._samples, sample)
        default, candidate = self._timer(_DEFAULT, inputs), self._timer(_CANDIDATE, inputs)
        # First runs load and allocate, which must not count as warming up.
        default(1)
        candidate(1)
        return Duel(default, candidate, self._settings.warm_up, seed, lambda: self._crowded)

    def time_alone(self, sample: int) -> float:
        timer = self._timer(_CANDIDATE, read_inputs(self._samples, sample))
        timer(1)
        return time_alone(timer, effort_of(self._settings))

    def close(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].close()

    def _runner(self, seat: str) -> Runner:
        return lambda inputs: self._use(seat, lambda engine: engine.run(inputs))

    def _timer(self, seat: str, inputs: Tensors) -> Timer:
        def time_runs(runs: int, engine: Engine) -> list[float]:
            times = engine.time(inputs, runs)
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
