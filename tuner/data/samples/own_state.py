"""Running a sample on the state or the caches that the same engine gave before, as it will be run in use."""

import random
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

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


class Step(NamedTuple):
    """One sample that has been run."""

    sample: int
    inputs: Tensors
    """As they are stored, with the float model's caches."""
    outputs: Tensors


class OwnCaches:
    """Where a sample continues another, its caches start with what this engine gave there."""

    def __init__(self, run: Runner, feedback: Feedback, folder: Path) -> None:
        self._run = run
        self._feedback = feedback
        self._folder = folder
        self._awaited_by: dict[int, set[int]] = defaultdict(set)
        for later, earlier in feedback.continues.items():
            self._awaited_by[earlier].add(later)
        self._caches: dict[int, Tensors] = {}

    def steps_to(self, index: int) -> Iterator[Step]:
        """Runs the samples that lead to this one and whose caches are not at hand, and then the sample itself."""
        missing = [index, *takewhile(lambda earlier: earlier not in self._caches, self._feedback.before(index))]
        for sample in reversed(missing):
            inputs = read_inputs(self._folder, sample)
            fed = self._with_own_caches(sample, inputs)
            outputs = self._run(fed)
            self._remember(sample, fed, outputs)
            yield Step(sample, inputs, outputs)

    def _with_own_caches(self, index: int, inputs: Tensors) -> Tensors:
        fed = dict(inputs)
        earlier = self._feedback.continues.get(index)
        if earlier is None:
            return fed
        for name, own in self._caches[earlier].items():
            place = start_of(inputs[name], own)
            if own.shape == inputs[name].shape and own.dtype == inputs[name].dtype:
                fed[name] = own
            elif place is not None:
                fed[name] = inputs[name].copy()
                fed[name][place] = own
        self._awaited_by[earlier].discard(index)
        if not self._awaited_by[earlier]:
            del self._caches[earlier]
        return fed

    def _remember(self, index: int, fed: Tensors, outputs: Tensors) -> None:
        if not self._awaited_by[index]:
            return
        caches = {}
        for name, output in self._feedback.caches.items():
            is_renewed = output in outputs and outputs[output].size > 0
            caches[name] = outputs[output] if is_renewed else fed[name]
        self._caches[index] = caches
        while len(self._caches) > 1 and self._remembered_bytes() > _MAX_REMEMBERED_BYTES:
            oldest = next(iter(self._caches))
            del self._caches[oldest]
            for later, earlier in pairwise([oldest, *self._feedback.before(oldest)]):
                self._awaited_by[earlier].add(later)  # the way to it must be run again

    def _remembered_bytes(self) -> int:
        return sum(array.nbytes for caches in self._caches.values() for array in caches.values())


def start_of(cache: Array, earlier: Array) -> tuple[slice, ...] | None:
    """Where an earlier, shorter cache would lie in this one. None where it could not."""
    if cache.ndim != earlier.ndim or not earlier.size:
        return None
    growth = [now - then for now, then in zip(cache.shape, earlier.shape, strict=True) if now != then]
    if len(growth) > 1 or min(growth, default=0) < 0:
        return None
    return tuple(map(slice, earlier.shape))
