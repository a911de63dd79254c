"""Finding the outputs that a program feeds back as inputs, where plain samples show one step at a time.

A state of fixed size is judged at the end of a run of steps, as long as the model remembers. A cache that grows would
need the tokens that filled it, so it is followed only where one sample continues another.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from tuner.core.errors import EngineError
from tuner.core.tensors import Interface, Runner, Shape, Tensors, TensorSpec
from tuner.data.accuracy.caches import growth_axis
from tuner.data.accuracy.layout import Head
from tuner.data.elements import Array
from tuner.data.names import brief_names
from tuner.data.samples.own_state import Streams, start_of
from tuner.data.samples.plan import Batches, Feedback, SamplePlan
from tuner.data.samples.skeleton import Skeleton
from tuner.data.samples.store import read_inputs, read_references

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_TIME_WORDS = {"next", "new", "updated", "present", "past", "prev", "previous", "old", "init", "initial", "final"}
_SIDE_WORDS = {"in", "input", "i", "out", "output", "o", "n"}
_STATE = re.compile(r"state|hidden|cache|mem|carry|context|buffer|lstm|gru|rnn|^[hcr]\d*$")
_SHORT_STATE = re.compile(r"([hc])_?[0n]")
_MIN_STEPS, _MAX_STEPS = 8, 1024
_MAX_BYTES_READ = 1e11
"""Of weights, in one check of all the samples. That takes some ten seconds."""
_NUDGE = 1e-3
_FORGOTTEN, _AMPLIFIED = 0.05, 10.0
"""Of a nudge to the state. Errors add up until it has faded. Where it grows, even the default would soon stray."""
_SAME = 1e-3
"""The relL2 within which a sample's state counts as another's output. Two float32 runtimes differ by about 1e-5."""
_MAX_LOOK_BACK = 64


class ModelWithState:
    """A model as the source of references. Where it has a state, each is what comes out after a run of steps."""

    def __init__(self, skeleton: Skeleton, interface: Interface, folder: Path) -> None:
        self._skeleton = skeleton
        self._interface = interface
        self._folder = folder
        self._feedback = Feedback()
        self.samples = 0
        """How many of the stored samples are the user's own."""
        self.has_given_answers = False
        """The user's references and labels are of one step."""

    def heads(self, inputs: Mapping[str, Shape]) -> dict[str, Head]:
        return self._skeleton.heads(inputs)

    def noise(self) -> Mapping[str, Iterable[str]]:
        return self._skeleton.noise()

    def reference(self, fixed_noise: bool, scratch: Path) -> "Callable[[], Runner]":
        open_model = self._skeleton.reference(fixed_noise, scratch)

        def open_over_steps() -> Runner:
            run = open_model()
            if self.samples and not self.has_given_answers:
                self._feedback = self._find_states(run)
            return Streams(self._feedback, self._folder).over_steps(run)

        return open_over_steps

    def with_feedback(self, plan: SamplePlan, tunes_precision: bool) -> SamplePlan:
        """Once the references are stored."""
        feedback = self._feedback
        if feedback.states:
            note = (
                f"{brief_names(feedback.states.values())} is fed back as {brief_names(feedback.states)}, so each "
                f"sample is judged after {feedback.steps:,} steps on the engine's own state."
            )
            return replace(plan, feedback=feedback, batches=Batches(), notes=(*plan.notes, note))
        pairs = named_pairs(self._interface)
        if not pairs or not self.samples:
            return plan
        continues = self._find_continuations(pairs)
        if continues:
            return replace(plan, feedback=Feedback(caches=pairs, continues=continues))
        if not tunes_precision:
            return plan
        note = (
            f"{brief_names(pairs.values())} is fed back as {brief_names(pairs)}, but no sample continues another, so "
            "errors that add up over steps go unseen. `tuner record` gives whole requests."
        )
        return replace(plan, notes=(*plan.notes, note))

    def _find_states(self, run: Runner) -> Feedback:
        named = named_pairs(self._interface)
        candidates = _alike_pairs(self._interface)
        if not candidates:
            return Feedback()
        first = read_inputs(self._folder, 0)
        try:
            outputs = run(first)
            if any(outputs[output].shape != first[name].shape for name, output in named.items()):
                return Feedback()  # a cache that grows, with which masks and positions must keep step
            states = named or self._chained(candidates, first, outputs)
            if not states:
                return Feedback()
            feedback = Feedback(states=states, samples=self.samples)
            return replace(feedback, steps=self._memory(run, feedback, first))
        except EngineError:  # making the references will say what is wrong with a sample
            return Feedback()

    def _chained(self, candidates: list[tuple[str, str]], first: Tensors, outputs: Tensors) -> dict[str, str]:
        """Whatever their names, the outputs of the first sample that the second takes in."""
        if self.samples < 2:
            return {}
        second = read_inputs(self._folder, 1)
        states = {}
        for name, output in candidates:
            if _is_same(second[name], outputs[output]) and not _is_same(second[name], first[name]):
                states[name] = output
        return states

    def _memory(self, run: Runner, feedback: Feedback, first: Tensors) -> int:
        """In steps, as a power of two."""
        streams = Streams(feedback, self._folder)
        model_bytes = self._skeleton.model.stat().st_size
        most = min(_MAX_STEPS, _MAX_BYTES_READ / (model_bytes * self.samples))
        plain = streams.advance(run, first, 1)
        nudged = plain | {name: plain[name] * (1 + _NUDGE * _signs(plain[name])) for name in feedback.states}
        nudge = _distance(plain, nudged, feedback.states)
        draws = streams.draws(first)
        steps = 0
        while steps < _MIN_STEPS or 2 * steps <= most:
            for _ in range(max(_MIN_STEPS, steps)):
                drawn = next(draws)
                plain, nudged = streams.step(run, plain, drawn), streams.step(run, nudged, drawn)
                steps += 1
            if not _FORGOTTEN * nudge < _distance(plain, nudged, feedback.states) < _AMPLIFIED * nudge:
                break
        return steps

    def _find_continuations(self, pairs: Mapping[str, str]) -> dict[int, int]:
        """For each sample, the one whose outputs are the longest start of its caches. The deepest cache decides."""
        continues = {}
        given: dict[int, Array] = {}
        name = ""
        for index in range(self.samples):
            inputs, outputs = read_inputs(self._folder, index), read_references(self._folder, index).tensors
            name = name or _deepest(pairs, inputs, outputs)
            if pairs[name] not in outputs:
                return {}
            for earlier in sorted(given, key=lambda earlier: -given[earlier].size):
                place = start_of(inputs[name], given[earlier])
                if place is not None and _is_same(inputs[name][place], given[earlier]):
                    continues[index] = earlier
                    break
            given[index] = outputs[pairs[name]]
            given.pop(index - _MAX_LOOK_BACK, None)
        return continues


def named_pairs(interface: Interface) -> dict[str, str]:
    """By input, the output whose name says that it is that input's next value."""
    pairs = {}
    for name, output in _alike_pairs(interface):
        before, after = _words(name), _words(output)
        stem = _stem(before)
        is_state = _STATE.search(stem) or _TIME_WORDS & {*before, *after}
        if stem and stem == _stem(after) and is_state:
            pairs[name] = output
    # A layer of a network also takes hidden states and gives them, but has nothing else of its own.
    other_inputs = [spec for spec in interface.inputs if spec.name not in pairs and "mask" not in spec.name.lower()]
    if not other_inputs or len(pairs) >= len(interface.outputs):
        return {}
    return pairs


def _alike_pairs(interface: Interface) -> list[tuple[str, str]]:
    if len(interface.inputs) < 2 or len(interface.outputs) < 2:
        return []
    pairs = []
    for given in interface.inputs:
        pairs += [(given.name, output.name) for output in interface.outputs if _could_feed(output, given)]
    return pairs


def _could_feed(output: TensorSpec, given: TensorSpec) -> bool:
    if output.dtype != given.dtype or not given.dtype.startswith("float"):
        return False
    if output.dims is None or given.dims is None:
        return True
    if len(output.dims) != len(given.dims):
        return False
    sizes = zip(output.dims, given.dims, strict=True)
    return all(ours == theirs for ours, theirs in sizes if isinstance(ours, int) and isinstance(theirs, int))


def _words(name: str) -> list[str]:
    short = _SHORT_STATE.fullmatch(name)
    if short:
        return [short[1]]
    name = name.replace("key_values", "")
    return [word.lower() for word in _WORD.findall(name)]


def _stem(words: list[str]) -> str:
    """Of a state that is named only for its time, as `past` and `present` are, the stem is a word for any."""
    stem = "".join(word for word in words if word not in _TIME_WORDS | _SIDE_WORDS)
    if not stem and _TIME_WORDS.intersection(words):
        return "state"
    return stem


def _deepest(pairs: Mapping[str, str], inputs: Tensors, outputs: Tensors) -> str:
    """The last cache that a step adds to. A decoder's cache of its encoder's output comes back empty."""
    growing = []
    for name, output in pairs.items():
        if output in outputs and growth_axis(outputs[output].shape, inputs[name].shape) is not None:
            growing.append(name)
    own = [name for name in growing if "encoder" not in name]
    return (own or list(pairs))[-1]


def _is_same(ours: Array, theirs: Array) -> bool:
    if ours.shape != theirs.shape:
        return False
    return bool(_norm(ours - theirs) < _SAME * _norm(theirs))


def _signs(array: Array) -> Array:
    return np.random.default_rng(0).choice([-1, 1], array.shape).astype(array.dtype)


def _distance(ours: Tensors, theirs: Tensors, names: Iterable[str]) -> float:
    return sum(_norm(ours[name] - theirs[name]) for name in names)


def _norm(array: Array) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).sum()))
