"""What a model's outputs are, as plain values. It is learnt once, so that every route is judged alike."""

from dataclasses import dataclass, field
from typing import Literal

from tuner.data.accuracy.table import CACHE, LOSSES, Reads

ScoreForm = Literal["logits", "probabilities", "sigmoids"]
"""Scores before a softmax; after one; or probabilities that are independent of each other."""


@dataclass(frozen=True)
class Scores:
    """How an output gives scores to classes."""

    form: ScoreForm = "logits"
    axis: int | None = -1
    """The axis of the classes. None where each element is one probability of its own."""


@dataclass(frozen=True)
class Level:
    """The usual size of an output's values, or of one part's."""

    offset: float = 0.0
    """A constant that all the values share, where it outweighs their differences."""
    mean_square: float = 0.0
    """Without the offset."""
    is_probability: bool = False


@dataclass(frozen=True)
class Split:
    """Parts of one output that hold different things, such as boxes beside scores."""

    axis: int
    part_of: tuple[int, ...]
    """The number of the part to which each place along the axis belongs."""
    levels: tuple[Level, ...] = ()
    """Of each part."""


@dataclass(frozen=True)
class OutputLayout:
    """What one output is."""

    kind: str = "numbers"
    """A key of `KINDS`, or `CACHE`."""
    reads: tuple[Reads, ...] = ("elements",)
    scores: Scores | None = None
    is_logits: bool = False
    """It is taken for a classifier's or a decoder's scores even where no loss asks for them."""
    level: Level = Level()
    splits: tuple[Split, ...] = ()
    is_index: bool = False
    """It comes from ArgMax, TopK and the like."""
    is_unordered: bool = False
    """Its indices may come in any order and number, as NonMaxSuppression's do."""

    @property
    def algorithms(self) -> list[str]:
        return [name for name, loss in LOSSES.items() if loss.reads in self.reads]


@dataclass(frozen=True)
class Columns:
    """Some of the fields that an output holds for each of its rows."""

    output: str
    fields: tuple[int, ...]
    axis: int | None = -1
    """Of the fields. None where the output has one value for each row, and no axis for it."""


@dataclass(frozen=True)
class Detector:
    """Where a detector's outputs keep each box, its scores and its class."""

    boxes: Columns
    scores: Columns
    """One for each class, or a single one."""
    labels: Columns | None = None
    objectness: Columns | None = None
    """A factor of every class's score, as in YOLOv5."""
    extras: Columns | None = None
    """Whatever else shares the boxes' tensor, such as key points."""
    count: str | None = None
    """An output that says how many rows are filled."""
    is_batched: bool = True
    """The first axis runs over images."""
    has_corners: bool = False
    """A box is two corners, and not a centre and a size."""
    form: ScoreForm = "sigmoids"
    background: int | None = None
    """The class that means no object."""

    @property
    def outputs(self) -> tuple[str, ...]:
        names = [self.boxes.output, self.scores.output]
        if self.labels:
            names.append(self.labels.output)
        if self.count:
            names.append(self.count)
        return tuple(dict.fromkeys(names))


@dataclass(frozen=True)
class Selection:
    """Outputs whose rows TopK or NonMaxSuppression has picked, so that a small error reorders them."""

    outputs: tuple[str, ...]
    axis: int
    """Of the rows, in all of those outputs."""
    ranked_by: Columns | None = None
    """The score of which only the largest few are kept."""


@dataclass(frozen=True)
class Mask:
    """The input that marks padding."""

    input: str
    outputs: tuple[str, ...]
    """Those that it may cover."""
    keeps_zeros: bool = False
    """As an additive mask does, and PyTorch's padding masks."""


@dataclass(frozen=True)
class Layout:
    """What all the outputs are."""

    outputs: dict[str, OutputLayout] = field(default_factory=dict)
    detector: Detector | None = None
    selection: Selection | None = None
    mask: Mask | None = None

    @property
    def kinds(self) -> dict[str, str]:
        return {name: output.kind for name, output in self.outputs.items() if output.kind != CACHE}

    @property
    def caches(self) -> tuple[str, ...]:
        return tuple(name for name, output in self.outputs.items() if output.kind == CACHE)

    @property
    def logits(self) -> tuple[str, ...]:
        return tuple(name for name, output in self.outputs.items() if output.is_logits)

    @property
    def indices(self) -> tuple[str, ...]:
        return tuple(name for name, output in self.outputs.items() if output.is_index)


Activation = Literal["linear", "softmax", "log-softmax", "sigmoid", "normalisation", "top-k", "opaque", "other"]


@dataclass(frozen=True)
class Head:
    """What the graph says of one output, from the last operators that make it."""

    activation: Activation = "opaque"
    """The last operator that does more than move, scale or shift values."""
    channels: int | None = None
    """Of the last convolution or product."""
    channel_axis: int | None = None
    """Where those channels are in the output, if no Reshape has hidden that."""
    picker: Literal["top-k", "suppression"] | None = None
    """What picked and ordered its rows."""
    joins: tuple[Split, ...] = ()
    """The parts that Concat joined."""
    index: Literal["placed", "unordered"] | None = None
    """For indices that are picked by comparing floats, whether each has a place of its own."""
