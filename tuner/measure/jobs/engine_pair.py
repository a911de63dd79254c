"""A candidate engine and the one it is compared with, loaded together where the device has room."""

import hashlib
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from tuner.backends.protocol import Engine
from tuner.core.errors import DeviceMemoryError
from tuner.core.memory import release_freed
from tuner.core.tensors import Runner, Tensors
from tuner.data.accuracy.result import Checked
from tuner.data.elements import Array
from tuner.data.samples.batches import shares_a_scale
from tuner.data.samples.plan import SamplePlan
from tuner.measure.messages import Mix, OpenSubject
from tuner.measure.objectives import Traffic
from tuner.measure.timing.conditions import Conditions, widest
from tuner.measure.timing.estimate import Pair
from tuner.measure.timing.pairing import PairedTimer, Timer, take_together, time_alone

T = TypeVar("T")
_CANDIDATE = "candidate"
_DEFAULT = "default"
_SECONDS_BETWEEN_DEVICE_STATES = 0.25


class EnginePair:
    """Loads each engine when it is first needed, and takes turns where both do not fit."""

    def __init__(
        self, opened: OpenSubject, plan: SamplePlan, candidate: Path, default: Path | None, *, quickly: bool = False
    ) -> None:
        self._quickly = quickly
        self._settings = opened.settings
        self._backend = opened.backend
        self._subject = opened.subject
        self._plan = plan
        self._paths = {_CANDIDATE: candidate}
        if default:
            self._paths[_DEFAULT] = default
        self._loaded: dict[str, Engine] = {}
        self._methods: dict[str, str] = {}
        self._takes_turns = False
        self._is_warm = False
        """Both engines have just been timed, at another shape."""
        self._next_device_state_at = 0.0
        self._loading_seconds = 0.0
        self._readings: dict[str, list[float]] = {}
        self.load_seconds = 0.0
        self.conditions: Conditions | None = None
        self.outputs_seen: hashlib._Hash | None = None
        """Given a hash, it takes in every output of the candidate that is checked."""

    @property
    def method(self) -> str:
        """How the engines were timed."""
        method = self._methods[_CANDIDATE]
        if self._methods.get(_DEFAULT, method) != method:
            method += f" (the default: {self._methods[_DEFAULT]})"
        if self._takes_turns:
            method += "; timed in turn, as two engines do not fit on the device"
        return method

    @property
    def reading_seconds(self) -> float:
        """By the clock, for one reading of the default, or of the only engine, and for each shape."""
        return statistics.median(self._readings.get(_DEFAULT) or self._readings[_CANDIDATE])

    def working_clock(self) -> float:
        """A clock that stands still while an engine is being loaded."""
        return time.monotonic() - self._loading_seconds

    def check(self) -> Checked | None:
        """None for a random model, whose engine can only be seen to run and to give numbers."""
        if self._plan.is_random:
            self._subject.check_runs(self._plan, self._runner(_CANDIDATE))
            return None
        return self.compare()

    def compare(self) -> Checked:
        default = None
        if _DEFAULT in self._paths:
            default = self._runner(_DEFAULT)
        plan = self._plan
        if plan.batches.batches and shares_a_scale(self._paths[_CANDIDATE]):
            plan = replace(plan, checks_batches=True)
        return self._subject.check(plan, self._runner(_CANDIDATE), default)

    def readings_in_one(self, mix: Mix) -> int:
        return self._settings.goal.readings_in_one(len(mix), self._settings.streams)

    def paired(self, mix: Mix, seed: int) -> PairedTimer:
        traffic = self._traffic(mix)
        default = self._timer(_DEFAULT, traffic)
        candidate = self._timer(_CANDIDATE, traffic)
        # First runs load and allocate, which must not count as warming up.
        default(1)
        candidate(1)
        warm_up = self._settings.warm_up
        if self._is_warm and not self._takes_turns:
            warm_up = 0.0
        self._is_warm = True
        return PairedTimer(default, candidate, warm_up, seed, lambda: self._takes_turns)

    def time_alone(self, mix: Mix) -> float:
        timer = self._timer(_CANDIDATE, self._traffic(mix))
        timer(1)
        return time_alone(timer, self._settings.effort.over_shapes(self.readings_in_one(mix)))

    def together(self, others: Sequence[Path], mix: Mix, count: int, seed: int) -> list[list[Pair]] | None:
        """The pairs of the candidate and of the others, all loaded at once. None where they do not fit."""
        roles = {f"other {number}": path for number, path in enumerate(others)}
        self._paths |= roles
        traffic = self._traffic(mix)
        timers = [self._timer(role, traffic) for role in (_DEFAULT, _CANDIDATE, *roles)]
        for timer in timers:
            timer(1)
            if self._takes_turns:
                self._takes_turns = False  # two may still fit
                self.close()
                return None
        return take_together(timers[0], timers[1:], count, self._settings.warm_up, seed)

    def change_candidate(self, candidate: Path) -> None:
        """The default stays loaded."""
        if _CANDIDATE in self._loaded:
            self._loaded.pop(_CANDIDATE).close()
        self._paths[_CANDIDATE] = candidate
        self._is_warm = False

    def close(self) -> None:
        while self._loaded:
            _, engine = self._loaded.popitem()
            engine.close()

    def _runner(self, role: str) -> Runner:
        def run(inputs: Mapping[str, Array]) -> Tensors:
            outputs = self._use(role, lambda engine: engine.run(inputs))
            if role == _CANDIDATE and self.outputs_seen is not None:
                for name in sorted(outputs):
                    self.outputs_seen.update(outputs[name].tobytes())
            return outputs

        return run

    def _traffic(self, mix: Mix) -> Traffic:
        return [(self._subject.inputs(sample), share) for sample, share in mix]

    def _timer(self, role: str, traffic: Traffic) -> Timer:
        def time_runs(runs: int, engine: Engine) -> list[float]:
            started = time.monotonic()
            times = self._settings.goal.read(engine, traffic, runs, self._settings.streams)
            self._readings.setdefault(role, []).append((time.monotonic() - started) / len(traffic))
            self._note_device_state()
            self._methods[role] = engine.method
            return times

        def timer(runs: int) -> list[float]:
            return self._use(role, partial(time_runs, runs))

        return timer

    def _note_device_state(self) -> None:
        if time.monotonic() < self._next_device_state_at:
            return
        self.conditions = widest(self.conditions, Conditions.of(self._backend.device_state()))
        self._next_device_state_at = time.monotonic() + _SECONDS_BETWEEN_DEVICE_STATES

    def _use(self, role: str, action: Callable[[Engine], T]) -> T:
        if self._takes_turns and role not in self._loaded:
            self.close()
        try:
            return action(self._load(role))
        except DeviceMemoryError:
            was_alone = set(self._loaded) <= {role}
            if was_alone:
                raise
        self._takes_turns = True
        self.close()
        return action(self._load(role))

    def _load(self, role: str) -> Engine:
        if role not in self._loaded:
            started = time.monotonic()
            release_freed()
            self._loaded[role] = self._subject.load(self._paths[role], quickly=self._quickly)
            release_freed()
            seconds = time.monotonic() - started
            self.load_seconds = max(self.load_seconds, seconds)
            self._loading_seconds += seconds
        return self._loaded[role]
