"""From a recording's requests to samples: which outputs are judged, and which requests make up each sample.

A program may make requests of several kinds, such as one for each frame and one for each face in it. Every sample then
holds some of each kind, so that every sample shows every output.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from tuner.data.recording.reader import Call, Request

Output = tuple[str, str]
"""A model's key, and the name of one of its outputs."""

MAX_SAMPLES = 2000
_MIN_SAMPLES, _MAX_MS = 64, 60_000
"""Every trial replays every sample. So beyond this many, more are taken only up to so much of the recorded time."""
_MAX_OF_A_KIND = 8
"""In one sample."""
_RARE = 8
"""Fewer requests of a kind than this could not bound a loss, and must not limit the number of samples."""
_CACHE_NAME = re.compile(r"(?<!re)present|past|cache", re.IGNORECASE)


@dataclass(frozen=True)
class Judged:
    """A request, with the outputs of each call that count."""

    calls: Request
    outputs: tuple[tuple[str, ...], ...]

    @property
    def kind(self) -> frozenset[Output]:
        found: set[Output] = set()
        for call, names in zip(self.calls, self.outputs, strict=True):
            found.update((call.model, name) for name in names)
        return frozenset(found)

    @property
    def models(self) -> set[str]:
        return {call.model for call in self.calls}

    @property
    def first_answer(self) -> int:
        """The place of the first call that gives a judged output."""
        return next((place for place, names in enumerate(self.outputs) if names), 0)


@dataclass(frozen=True)
class Traffic:
    """The samples, and how they stand to the whole recording."""

    samples: list[list[Judged]]
    requests: list[Judged]
    """All those of the kinds that the samples hold."""
    rounds: int
    """How many samples those would fill. One round of the program is what is timed."""
    rarely_called: set[str]
    """The models whose loss on fresh inputs cannot be told."""


def deal(requests: Sequence[Request], named: Collection[str] = ()) -> Traffic:
    """`named` are outputs that count even where a later call reads them."""
    read = {output for request in requests for _, output in _links(request)}
    inner = {(model, name) for model, name in read if name not in named}
    by_kind: dict[frozenset[Output], list[Judged]] = defaultdict(list)
    for request in requests:
        judged = _with_judged_outputs(request, inner)
        by_kind[judged.kind].append(judged)

    least = min(_RARE, max(map(len, by_kind.values())))
    common = [group for group in by_kind.values() if len(group) >= least]
    often_called = _models_in(common)
    # What a kill cut short is rare too, and shows nothing that whole requests do not.
    rare = [group for group in by_kind.values() if len(group) < least and _models_in([group]) - often_called]
    rounds = min(map(len, common))

    samples: list[list[Judged]] = []
    spent_ms = 0.0
    for number in range(min(rounds, MAX_SAMPLES)):
        if number >= _MIN_SAMPLES and spent_ms > _MAX_MS:
            break
        sample = [group[number % len(group)] for group in rare]
        for group in common:
            count = min(_MAX_OF_A_KIND, len(group) // rounds)
            sample += group[number * count : (number + 1) * count]
        spent_ms += sum(call.ms for request in sample for call in request.calls)
        samples.append(sample)
    kept = [request for group in (*common, *rare) for request in group]
    return Traffic(samples, kept, rounds, _models_in(rare) - often_called)


def is_decoding(request: Judged) -> bool:
    """Whether it goes on token by token, with a cache."""
    later = request.calls[request.first_answer + 1 :]
    return any(map(_takes_one_token, later)) and _has_cache(later)


def judged_outputs(traffic: Traffic) -> list[Output]:
    return sorted({output for request in traffic.samples[0] for output in request.kind})


def _links(request: Request) -> Iterable[tuple[int, Output]]:
    """Each output that a later call reads, with the number of the call that gave it."""
    models = {call.call: call.model for call in request}
    for call in request:
        for given in call.inputs.values():
            if given.link:
                yield given.link.call, (models[given.link.call], given.link.output)


def _with_judged_outputs(request: Request, inner: set[Output]) -> Judged:
    """What no call ever reads is for the program. So is all that the last call gives, if it has nothing else.

    A cache that could not be linked is mostly a copy of the one before it, so only the last one counts.
    """
    last_calls = {call.model: call.call for call in request}
    outputs = []
    for call in request:
        names = [name for name in call.outputs if (call.model, name) not in inner]
        if call.call != last_calls[call.model]:
            names = [name for name in names if not _CACHE_NAME.search(name)]
        outputs.append(tuple(names))
    answering = {call.model for call, names in zip(request, outputs, strict=True) if names}
    if request[-1].model not in answering:
        outputs[-1] = request[-1].outputs
    return Judged(request, tuple(outputs))


def _models_in(groups: Iterable[Sequence[Judged]]) -> set[str]:
    return {model for group in groups for request in group for model in request.models}


def _takes_one_token(call: Call) -> bool:
    return any("int" in given.dtype and given.shape[1:] == (1,) for given in call.inputs.values())


def _has_cache(calls: Sequence[Call]) -> bool:
    """By its name, or by its growing."""
    seen: set[tuple[str, str, tuple[int, ...]]] = set()
    for call in calls:
        seen.update((call.model, name, given.shape) for name, given in call.inputs.items() if given.link)
    shapes = Counter((model, name) for model, name, _ in seen)
    return any(count > 1 or _CACHE_NAME.search(name) for (_, name), count in shapes.items())
