"""Running a sample on the state or the caches that the same engine gave before, as it will be run in use."""

import random
import zlib
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from tuner.core.errors import EngineError
from tuner.core.tensors import Runner, Tensors
from tuner.data.elements import Array, bytes_of, family
from tuner.data.samples.plan import Feedback
from tuner.data.samples.store import read_inputs

_MAX_DRAWN_SAMPLES = 64
_MAX_REMEMBERED_BYTES = 128 << 20


class Streams:
    """A sample's stream starts from its state, takes in other samples' inputs, and ends with its own."""

    def __init__(self, feedback: Feedback, folder: Path) -> None:
        self._feedback = feedback
        self._folder = folder

    def over_steps(self, run: Runner) -> Runner:
        """Gives the outputs of the last step."""
        if not self._feedback.states:
            return run
        return partial(self._run_stream, run)

    def advance(self, run: Runner, sample: Mapping[str, Array], steps: int) -> Tensors:
        """The sample, with the state that so many steps lead to."""
        inputs = dict(sample)
        draws = self.draws(sample)
        for _ in range(steps):
            inputs = self.step(run, inputs, next(draws))
        return inputs

    def step(self, run: Runner, inputs: Tensors, drawn: Tensors) -> Tensors:
        outputs = run(inputs | drawn)
        for output in self._feedback.states.values():
            if output not in outputs:
                raise EngineError(f"The output {output!r} is missing.")
        return inputs | {name: outputs[output] for name, output in self._feedback.states.items()}

    def draws(self, sample: Mapping[str, Array]) -> Iterator[Tensors]:
        """The other inputs of samples with the same shapes. The sample decides their order, so all engines get one."""
        alike = []
        for other in self._others:
            if all(array.shape == sample[name].shape for name, array in other.items()):
                alike.append(other)
        # Not by its state alone, which is often zero in all of them.
        numbers = [
            np.ascontiguousarray(sample[name]) for name in sorted(sample) if family(sample[name].dtype) != "text"
        ]
        chance = random.Random(sum(zlib.crc32(bytes_of(array)) for array in numbers))
        while True:
            yield chance.choice(alike or [{}])

    def _run_stream(self, run: Runner, sample: Mapping[str, Array]) -> Tensors:
        return run(self.advance(run, sample, self._feedback.steps - 1))

    @cached_property
    def _others(self) -> list[Tensors]:
        count = self._feedback.samples
        found = []
        for index in range(0, count, -(-count // _MAX_DRAWN_SAMPLES)):
            inputs = read_inputs(self._folder, index)
            found.append({name: array for name, array in inputs.items() if name not in self._feedback.states})
        return found


class OwnCaches:
    """Where a sample continues another, its caches start with what this engine gave there."""

    def __init__(self, run: Runner, feedback: Feedback, folder: Path) -> None:
        self._run = run
        self._feedback = feedback
        self._folder = folder
        self._continued = set(feedback.continues.values())
        self._outputs: dict[int, Tensors] = {}
        self._caches: dict[int, Tensors] = {}

    def run(self, index: int, inputs: Tensors) -> Tensors:
        if index in self._outputs:
            return dict(self._outputs[index])
        missing = []
        earlier = self._feedback.continues.get(index)
        while earlier is not None and earlier not in self._caches:
            missing.append(earlier)
            earlier = self._feedback.continues.get(earlier)
        for earlier in reversed(missing):
            self._run_after_earlier(earlier, read_inputs(self._folder, earlier))
        return dict(self._run_after_earlier(index, inputs))

    def _run_after_earlier(self, index: int, inputs: Tensors) -> Tensors:
        fed = dict(inputs)
        if index in self._feedback.continues:
            for name, own in self._caches[self._feedback.continues[index]].items():
                place = start_of(inputs[name], own)
                if place is not None:
                    fed[name] = inputs[name].copy()
                    fed[name][place] = own
        outputs = self._run(fed)
        if index in self._continued:
            self._remember(index, fed, outputs)
        return outputs

    def _remember(self, index: int, fed: Tensors, outputs: Tensors) -> None:
        """Samples are checked in another order than they continue each other, and none should run twice."""
        caches = {}
        for name, output in self._feedback.caches.items():
            is_renewed = output in outputs and outputs[output].size > 0
            caches[name] = outputs[output] if is_renewed else fed[name]
        self._outputs[index], self._caches[index] = outputs, caches
        while len(self._outputs) > 1 and self._remembered_bytes() > _MAX_REMEMBERED_BYTES:
            oldest = next(iter(self._outputs))
            del self._outputs[oldest], self._caches[oldest]

    def _remembered_bytes(self) -> int:
        held = [*self._outputs.values(), *self._caches.values()]
        return sum({id(array): array.nbytes for tensors in held for array in tensors.values()}.values())


def start_of(cache: Array, earlier: Array) -> tuple[slice, ...] | None:
    """Where an earlier, shorter cache would lie in this one. None where it could not."""
    if cache.ndim != earlier.ndim or not earlier.size:
        return None
    growth = [now - then for now, then in zip(cache.shape, earlier.shape, strict=True) if now != then]
    if len(growth) > 1 or min(growth, default=0) < 0:
        return None
    return tuple(map(slice, earlier.shape))
