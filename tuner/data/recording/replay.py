"""Running calls again in order, each reading the outputs that earlier ones gave in this very run.

The calls and their stored inputs travel as the tensors of one sample, and what comes out at the end as its outputs. So
whatever judges one run of a model judges a whole request.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import prod

import msgspec
import numpy as np

from tuner.core.errors import EngineError
from tuner.core.tensors import Runner, Shape, Tensors
from tuner.data.elements import Array

_STEPS = "(steps)"
"""The tensor that holds a sample's steps, as JSON."""


class Earlier(msgspec.Struct, array_like=True):
    """An output of an earlier step."""

    step: int
    output: str
    shape: Shape
    """As it was fed in, which may be another than it came out in."""


class Step(msgspec.Struct):
    """One call."""

    model: int
    stored: dict[str, str]
    """For the inputs that are replayed as recorded, their names among the sample's tensors."""
    linked: dict[str, Earlier]
    judged: dict[str, str]
    """For the outputs that count, the names under which they do."""
    reads_prompt: bool = False
    """A decoder's first call scores every position of the prompt, and only the last gives a token."""


def as_sample(steps: Sequence[Step], stored: Mapping[str, Array]) -> Tensors:
    return {**stored, _STEPS: np.frombuffer(msgspec.json.encode(steps), np.uint8)}


def steps_of(sample: Mapping[str, Array]) -> list[Step]:
    return msgspec.json.decode(sample[_STEPS].tobytes(), type=list[Step])


def replay(models: Sequence[Runner], sample: Mapping[str, Array]) -> Tensors:
    """Each judged output, with the values of all its steps joined. Raises EngineError."""
    pieces = defaultdict(list)
    for step, _, outputs in run_steps(models, sample):
        for output, name in step.judged.items():
            piece = _output(outputs, output)
            if step.reads_prompt and piece.ndim == 3:
                piece = piece[:, -1:].copy()
            pieces[name].append(piece)
    return {name: join(pieces[name]) for name in sorted(pieces)}


def run_steps(models: Sequence[Runner], sample: Mapping[str, Array]) -> Iterator[tuple[Step, Tensors, Tensors]]:
    """Each step with its inputs and outputs. An output is held only until the last step that reads it."""
    steps = steps_of(sample)
    last_readers: dict[int, dict[str, int]] = defaultdict(dict)
    for number, step in enumerate(steps):
        for link in step.linked.values():
            last_readers[link.step][link.output] = number

    held: dict[tuple[int, str], Array] = {}
    for number, step in enumerate(steps):
        inputs = {name: sample[key] for name, key in step.stored.items()}
        for name, link in step.linked.items():
            inputs[name] = _as_fed(held[link.step, link.output], link.shape)
        for link in step.linked.values():
            if last_readers[link.step][link.output] == number:
                held.pop((link.step, link.output), None)
        outputs = models[step.model](inputs)
        for output in last_readers[number]:
            held[number, output] = _output(outputs, output)
        yield step, inputs, outputs


def join(pieces: Sequence[Array]) -> Array:
    """As the entries of a batch, so that each step is judged by itself. Failing that, along the axis that varies."""
    if len(pieces) == 1:
        return pieces[0]
    pieces = [np.atleast_1d(piece) for piece in pieces]
    rank = pieces[0].ndim
    if all(piece.ndim == rank for piece in pieces):
        varying = [axis for axis in range(rank) if len({piece.shape[axis] for piece in pieces}) > 1]
        if len(varying) <= 1:
            return np.concatenate(pieces, axis=min(varying, default=0))
    return np.concatenate([piece.ravel() for piece in pieces]).reshape((1,) * (rank - 1) + (-1,))


def _output(outputs: Tensors, name: str) -> Array:
    if name not in outputs:
        raise EngineError(f"The model does not give the output {name!r}, which the program reads.")
    return outputs[name]


def _as_fed(array: Array, shape: Shape) -> Array:
    """Where the data decides a size, another engine's may differ from the recorded one."""
    if array.size == prod(shape):
        return array.reshape(shape)
    return array
