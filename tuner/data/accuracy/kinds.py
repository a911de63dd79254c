"""What each output is, going by its name, shape and values: scores, answers, audio, a cache, or just a tensor."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from tuner.core.tensors import Tensors
from tuner.data.accuracy.rules import rule_for
from tuner.data.accuracy.table import LOSSES, Reads
from tuner.data.accuracy.task_losses import are_probabilities
from tuner.data.elements import Array, family
from tuner.data.options import DataOptions

_CACHE = re.compile(r"(?<!re)present|past|cache|(^|[^a-z])kv", re.IGNORECASE)
_LOGITS = re.compile(r"logit|prob|score|class|softmax", re.IGNORECASE)
_AUDIO = re.compile(r"audio|wav|speech|pcm", re.IGNORECASE)
_FEATURES = re.compile(r"hidden|state|embed|pool|feat|latent|box|attention|attn|mask|image|mel|depth", re.IGNORECASE)
_MIN_AUDIO_LENGTH, _MIN_WAVEFORM, _MAX_CHANNELS = 256, 8000, 32


@dataclass(frozen=True)
class OutputKinds:
    """Decided from the first sample alone, so that it is the same for every route."""

    reads: dict[str, frozenset[Reads]]
    """What the losses can read in each output."""
    logits: tuple[str, ...]
    caches: tuple[str, ...]
    not_classes: dict[str, str] = field(default_factory=dict)
    """Scores whose last axis seems to be something else than classes, with what."""

    def algorithms(self, output: str) -> list[str]:
        return [name for name, loss in LOSSES.items() if loss.reads in self.reads[output]]


def classify(
    inputs: Tensors, references: Tensors, settings: DataOptions, indices: Collection[str], labelled: Collection[str]
) -> OutputKinds:
    floats = {
        name: array for name, array in references.items() if family(array.dtype) == "float" and name not in indices
    }
    unnamed = [name for name in floats if not _LOGITS.search(name)]
    caches = [name for name in unnamed if _CACHE.search(name)]
    caches = caches or [name for name in unnamed if any(_extends(floats[name], past) for past in inputs.values())]
    rest = {name: array for name, array in floats.items() if name not in caches}
    rows = [
        name for name, array in rest.items() if array.ndim and array.shape[-1] > 1 and not _is_waveform(name, array)
    ]
    logits = [name for name in rows if _looks_like_logits(name, rest[name], inputs)]
    scores = logits or [name for name in rows if not _FEATURES.search(name)] or rows
    reads: dict[str, set[Reads]] = {name: {"elements"} for name in references}
    for name, array in references.items():
        rule = rule_for(settings, name)
        asked = LOSSES[rule.algorithm].reads if rule and rule.algorithm else "labels" if name in labelled else None
        has_rows = name in floats and array.ndim > 0 and array.shape[-1] > 1
        if name in scores or (has_rows and asked in ("answers", "scores", "labels")):
            reads[name] |= {"answers", "scores"}
        if name in indices or family(array.dtype) in ("integer", "bool", "text"):
            reads[name].add("answers")
        if name in labelled and "answers" in reads[name]:
            reads[name].add("labels")
        if (name in rest and _looks_like_audio(name, array)) or (name in floats and asked == "audio"):
            reads[name].add("audio")
    axes = {name: axis for name in rest if "scores" in reads[name] and (axis := _other_axis(rest[name], inputs))}
    logits = [name for name in logits if name not in axes]
    frozen = {name: frozenset(kinds) for name, kinds in reads.items()}
    return OutputKinds(frozen, tuple(logits), tuple(caches), axes)


def _other_axis(output: Array, inputs: Tensors) -> str | None:
    if any(_is_map(output, each) for each in inputs.values()):
        return "an image's width. Export it with the classes last, or with an ArgMax over them"
    if output.ndim == 1 and any(each.ndim > 1 and len(each) == len(output) for each in inputs.values()):
        return "the batch. Unless you read only the best of each batch, use --accuracyAlgorithm lInf"
    return None


def _is_map(output: Array, image: Array) -> bool:
    """Whether the input is an image with its channels first, and the output has its proportions."""
    if output.ndim < 4 or output.ndim != image.ndim or image.shape[1] >= image.shape[-1]:
        return False
    return bool(output.shape[-2] * image.shape[-1] == output.shape[-1] * image.shape[-2])


def _extends(output: Array, past: Array) -> bool:
    """Whether the output is this input with more appended along one axis."""
    if output.ndim < 3 or (output.ndim, output.dtype) != (past.ndim, past.dtype):
        return False
    growth = [new - old for new, old in zip(output.shape, past.shape, strict=True) if new != old]
    return len(growth) == 1 and growth[0] > 0 and np.array_equal(output[tuple(map(slice, past.shape))], past)


def _looks_like_logits(name: str, array: Array, inputs: Tensors) -> bool:
    if _LOGITS.search(name):
        return True
    if _FEATURES.search(name) or _AUDIO.search(name) or array.ndim > 3 or not array.size:
        return False
    row = array[(0,) * (array.ndim - 1)]
    if are_probabilities(row[None]):
        return True
    # Waveforms and normalised embeddings stay within ±1, and an output as wide as an input is a transform of it.
    is_transform = any(family(each.dtype) == "float" and each.shape[-1:] == row.shape for each in inputs.values())
    return array.ndim > 1 and not is_transform and bool(np.abs(row).max() > 1)


def _is_waveform(name: str, array: Array) -> bool:
    """Audio beyond doubt, whose loudest moment must not pass for an answer."""
    if not _looks_like_audio(name, array) or _LOGITS.search(name):
        return False
    return bool(_AUDIO.search(name) or (array.size >= _MIN_WAVEFORM and -1 <= array.min() < 0 < array.max() <= 1))


def _looks_like_audio(name: str, array: Array) -> bool:
    sizes = [size for size in array.shape if size != 1]
    if not sizes or sizes[-1] < _MIN_AUDIO_LENGTH:
        return False
    is_other = _LOGITS.search(name) or _FEATURES.search(name)
    return bool(_AUDIO.search(name)) or (not is_other and array.size <= _MAX_CHANNELS * sizes[-1])
