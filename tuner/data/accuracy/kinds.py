"""Learning what each output is: from the graph that makes it and from its values, and only then from its name."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tuner.core.tensors import Tensors
from tuner.data.accuracy.caches import growth_axis
from tuner.data.accuracy.detectors import find_detector
from tuner.data.accuracy.layout import Head, Layout, Level, OutputLayout, Scores, Split
from tuner.data.accuracy.parts import find_splits, level_of
from tuner.data.accuracy.relative import BANNED_LOGIT
from tuner.data.accuracy.rules import rule_for
from tuner.data.accuracy.scores import are_sorted, find_scores
from tuner.data.accuracy.selections import find_selection
from tuner.data.accuracy.table import CACHE, LOSSES, Reads
from tuner.data.accuracy.task_losses import classes_last
from tuner.data.elements import Array, family
from tuner.data.options import DataOptions

_CACHE_NAME = re.compile(r"(?<!re)present|past|cache|(^|[^a-z])kv", re.IGNORECASE)
_SCORES_NAME = re.compile(r"logit|prob|score|class|softmax", re.IGNORECASE)
_AUDIO_NAME = re.compile(r"audio|wav|speech|pcm", re.IGNORECASE)
_FEATURES_NAME = re.compile(r"hidden|state|embed|pool|feat|latent|box|attention|attn|mask|image|mel|depth", re.I)
_EMBEDDING_NAME = re.compile(r"embed|hidden_state|pooler", re.IGNORECASE)
_MIN_AUDIO_LENGTH = 256
"""Values. A shorter signal has too few frequencies for a spectrum to be compared."""
_MAX_CHANNELS = 32
"""Of audio, batch included. More rows than this are a table of features."""
_MIN_WAVEFORM = 8000
"""A second of telephone speech."""
_MIN_VOCABULARY = 25_000
"""Language models have 30,000 tokens or more, and the largest usual classifier has 21,843 classes."""
_MIN_FEATURES = 16
"""Fewer values in a row are quantities, whose sizes matter, and not a direction."""
_FLAT_LOGITS = 0.5**2
"""The variance of a row. Below it, the default limit on kl would allow errors of over an eighth of the values."""
_OTHER_SIZE = 10**2
"""Times the energy. Scores of one row differ by less than ten times in their usual size."""

# How sure it is that an output holds scores. Only the outputs with the most evidence are read as scores.
_NOT_SCORES, _NAMED_AS_FEATURES, _POSSIBLE, _LIKELY, _CERTAIN = range(5)


@dataclass(frozen=True)
class Example:
    """One sample, with its references."""

    inputs: Tensors
    references: Tensors


def classify(
    examples: Sequence[Example], heads: Mapping[str, Head], settings: DataOptions, labelled: Collection[str]
) -> Layout:
    """`examples` are the first few samples."""
    with np.errstate(all="ignore"):
        return _classify(examples, heads, settings, labelled)


def _classify(
    examples: Sequence[Example], heads: Mapping[str, Head], settings: DataOptions, labelled: Collection[str]
) -> Layout:
    first = examples[0]
    heads = {name: heads.get(name, Head()) for name in first.references}
    references = _without_caches(examples, heads)
    whole = {name: arrays for name, arrays in references.items() if len(arrays) == len(examples)}
    detector = find_detector(whole, heads)
    selection = find_selection(whole, heads, detector)
    outputs = {name: _Output(name, arrays, heads[name], first.inputs) for name, arrays in references.items()}
    in_detector = detector.outputs if detector else ()
    needed = _evidence_needed(outputs, in_detector)
    layouts = {}
    for name in first.references:
        asked = _asked_to_read(name, settings, labelled)
        if name not in outputs:
            layouts[name] = OutputLayout(CACHE)
        elif name in in_detector and asked in (None, "elements", "detections"):
            layouts[name] = outputs[name].as_detections()
        else:
            layouts[name] = outputs[name].layout(needed, asked, has_caches=len(outputs) < len(first.references))
        if name in labelled and "answers" in layouts[name].reads:
            layouts[name] = replace(layouts[name], reads=(*layouts[name].reads, "labels"))
    return Layout(layouts, detector, selection)


def _without_caches(examples: Sequence[Example], heads: Mapping[str, Head]) -> dict[str, list[Array]]:
    """Each other output's references, as far as they have the rank of its first."""
    references = {}
    for name, first in examples[0].references.items():
        if _is_cache(name, heads[name], examples):
            continue
        arrays = [example.references[name] for example in examples]
        references[name] = [array for array in arrays if array.ndim == first.ndim]
    return references


def _evidence_needed(outputs: Mapping[str, "_Output"], in_detector: Collection[str]) -> int:
    """The strongest that any output outside the detector has, kept between two levels."""
    strongest = _NAMED_AS_FEATURES
    for name, output in outputs.items():
        if name not in in_detector:
            strongest = max(strongest, output.evidence)
    return min(strongest, _LIKELY)


def _asked_to_read(name: str, settings: DataOptions, labelled: Collection[str]) -> Reads | None:
    """A rule that names a loss for this very output says what the user takes it for."""
    rule = rule_for(settings, name)
    if rule is not None and rule.algorithm:
        return LOSSES[rule.algorithm].reads
    if name in labelled:
        return "labels"
    return None


def _is_cache(name: str, head: Head, examples: Sequence[Example]) -> bool:
    first = examples[0]
    output = first.references[name]
    if family(output.dtype) != "float" or not output.ndim or _SCORES_NAME.search(name):
        return False
    if head.activation in ("softmax", "log-softmax", "sigmoid", "top-k"):
        return False
    if _CACHE_NAME.search(name):
        is_like_an_input = any(_could_be_past(output, past) for past in first.inputs.values())
        if output.ndim > 3 or is_like_an_input:
            return True
    for example in examples:
        if any(_extends(example.references[name], past) for past in example.inputs.values()):
            return True
    return False


def _could_be_past(output: Array, past: Array) -> bool:
    return output.shape == past.shape or (output.ndim > 2 and output.ndim == past.ndim)


def _extends(output: Array, past: Array) -> bool:
    """Whether the output is this input with more appended."""
    if output.dtype != past.dtype or not past.size or growth_axis(output.shape, past.shape) is None:
        return False
    return np.array_equal(output[tuple(map(slice, past.shape))], past)


class _Output:
    """The evidence on one output that is no cache."""

    def __init__(self, name: str, references: Sequence[Array], head: Head, inputs: Tensors) -> None:
        self.name, self._references, self._head, self._inputs = name, references, head, inputs
        self._first = references[0]
        self._is_float = family(self._first.dtype) == "float" and head.index is None
        self._scores: Scores | None = None
        self._splits: tuple[Split, ...] = ()
        if self._is_float:
            self._scores = find_scores(references, head, inputs)
            self._splits = self._find_splits()
        self.evidence = self._evidence_of_scores()

    def layout(self, needed: int, asked: Reads | None, has_caches: bool) -> OutputLayout:
        """`needed` is the evidence that it takes to be read as scores in this model."""
        if not self._is_float:
            return self._as_answers()
        reads: list[Reads] = ["elements"]
        if asked == "audio" or self._could_be_audio():
            reads.append("audio")
        is_asked = asked in ("answers", "scores", "labels")
        if self._scores is None or not (is_asked or self.evidence >= needed):
            return OutputLayout(self._plain_kind(), tuple(reads), level=self._level(), splits=self._splits)
        if self._scores.axis != self._first.ndim - 1 and "audio" in reads:
            reads.remove("audio")
        is_logits = self.evidence >= _LIKELY
        level = self._level_of_scores(is_logits)
        is_flat = self._scores.form == "logits" and 0 < level.mean_square < _FLAT_LOGITS
        kind = self._plain_kind()
        if self.evidence == _CERTAIN and not is_flat:
            kind = self._kind_of_scores(self._scores, has_caches)
        splits = self._splits_with_classes_last()
        return OutputLayout(kind, (*reads, "answers", "scores"), self._scores, is_logits, level, splits)

    def as_detections(self) -> OutputLayout:
        layout = OutputLayout("detections", ("elements", "detections"))
        if not self._is_float:
            return layout
        splits = find_splits(self._references, self._head.joins)
        return replace(layout, level=level_of(self._references), splits=splits)

    def _as_answers(self) -> OutputLayout:
        if self._head.index is None and family(self._first.dtype) not in ("integer", "bool", "text"):
            return OutputLayout()
        return OutputLayout(
            "answers",
            ("elements", "answers"),
            is_index=self._head.index is not None,
            is_unordered=self._head.index == "unordered",
        )

    def _find_splits(self) -> tuple[Split, ...]:
        is_one_thing = self._head.activation in ("softmax", "log-softmax", "sigmoid") or _SCORES_NAME.search(self.name)
        if is_one_thing and not self._head.joins:
            return ()
        return find_splits(self._references, self._head.joins)

    def _evidence_of_scores(self) -> int:
        scores, activation = self._scores, self._head.activation
        if scores is None or activation == "normalisation" or self._is_waveform() or self._mixes_things(scores):
            return _NOT_SCORES
        if scores.form == "logits" and self._has_unit_rows():
            return _NOT_SCORES
        if activation in ("softmax", "log-softmax", "sigmoid") or scores.form == "probabilities":
            # Attention maps and gates come from the same operators, beside the scores that the user means.
            return _POSSIBLE if _FEATURES_NAME.search(self.name) else _CERTAIN
        if _SCORES_NAME.search(self.name):
            return _CERTAIN
        if _EMBEDDING_NAME.search(self.name):
            return _NOT_SCORES
        if _FEATURES_NAME.search(self.name) or _AUDIO_NAME.search(self.name):
            return _NAMED_AS_FEATURES
        if scores.form == "logits" and self._has_the_values_of_logits():
            return _LIKELY
        return _POSSIBLE

    def _mixes_things(self, scores: Scores) -> bool:
        """Whether a row holds parts of different sizes, of which the largest would always be the answer."""
        for split in self._splits:
            sizes = [level.offset**2 + level.mean_square for level in split.levels]
            has_both = len({level.is_probability for level in split.levels}) > 1
            if split.axis == scores.axis and (has_both or max(sizes) > _OTHER_SIZE * min(sizes)):
                return True
        return False

    def _has_unit_rows(self) -> bool:
        if not self._first.size or self._first.shape[-1] < _MIN_FEATURES:
            return False
        row = self._first[(0,) * (self._first.ndim - 1)].astype(np.float64)
        return bool(abs(np.linalg.norm(row) - 1) < 1e-3)

    def _has_the_values_of_logits(self) -> bool:
        """Waveforms and unit vectors stay within ±1, and an output as wide as an input is a transform of it."""
        if not 1 < self._first.ndim <= 3 or not self._first.size:
            return False
        row = self._first[(0,) * (self._first.ndim - 1)].astype(np.float64)
        for each in self._inputs.values():
            if family(each.dtype) == "float" and each.shape[-1:] == row.shape:
                return False
        return bool(np.abs(row).max() > 1 and np.median(np.abs(row - np.median(row))) < BANNED_LOGIT / 10)

    def _could_be_audio(self) -> bool:
        sizes = [size for size in self._first.shape if size != 1]
        if not sizes or sizes[-1] < _MIN_AUDIO_LENGTH:
            return False
        if _AUDIO_NAME.search(self.name):
            return True
        if _SCORES_NAME.search(self.name) or _FEATURES_NAME.search(self.name):
            return False
        return bool(self._first.size <= _MAX_CHANNELS * sizes[-1])

    def _is_waveform(self) -> bool:
        """Audio beyond doubt, whose loudest moment must not pass for an answer."""
        if not self._could_be_audio() or _SCORES_NAME.search(self.name):
            return False
        if _AUDIO_NAME.search(self.name):
            return True
        length = max(self._first.shape)
        return length >= _MIN_WAVEFORM and bool(-1 <= self._first.min() < 0 < self._first.max() <= 1)

    def _plain_kind(self) -> str:
        if self._is_waveform():
            return "audio"
        if are_sorted(self._references, self._head):
            return "sorted"
        if 1 < self._first.ndim <= 3 and self._first.shape[-1] >= _MIN_FEATURES:
            return "features"
        return "numbers"

    def _kind_of_scores(self, scores: Scores, has_caches: bool) -> str:
        if scores.axis is not None and (has_caches or self._first.shape[scores.axis] >= _MIN_VOCABULARY):
            return "tokens"
        return "classes"

    def _level(self) -> Level:
        level = level_of(self._references)
        # Small values that merely happen to be positive are no probabilities, and their errors count in full.
        return replace(level, is_probability=self._head.activation in ("sigmoid", "softmax") and level.is_probability)

    def _level_of_scores(self, is_logits: bool) -> Level:
        assert self._scores is not None
        if self._scores.form != "logits":
            return replace(level_of(self._references), offset=0.0, is_probability=True)
        if not is_logits:
            return self._level()
        centred = []
        for reference in self._references:
            rows = classes_last(reference, self._scores)
            centred.append(rows - rows.mean(-1, keepdims=True))
        return replace(level_of(centred), is_probability=False)

    def _splits_with_classes_last(self) -> tuple[Split, ...]:
        """Scores are compared with their classes moved to the last axis."""
        assert self._scores is not None
        order = list(range(self._first.ndim))
        if self._scores.axis is not None:
            order.append(order.pop(self._scores.axis))
        return tuple(replace(split, axis=order.index(split.axis)) for split in self._splits)
