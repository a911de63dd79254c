"""Every loss, once, and the one that suits each kind of output. This loads no NumPy."""

import math
from dataclasses import dataclass
from typing import Literal

Reads = Literal["elements", "answers", "scores", "labels", "audio", "detections"]
WORST, MEAN, P95 = OVER = ("worst", "mean", "p95")


@dataclass(frozen=True)
class Loss:
    """One way to say how far an output is from its reference."""

    reads: Reads = "elements"
    """What an output must hold for the loss to apply."""
    over: str = WORST
    """How samples combine without --accuracyOver."""
    function: str | None = None
    """Its name in `task_losses`. The losses over elements have none, as they share one pass in `losses`."""
    loosest: float = math.inf
    """Above this ε, an output that has little to do with its reference would pass."""
    is_rate: bool = False
    """It is a share of answers, which `Answers` counts."""


_HALF = 0.5
"""Halfway from a perfect output to an unrelated one, whose top1, cos or detection loss is about 1."""
_BELOW_ONE = math.nextafter(1, 0)
"""An output of zeros has a relL2 of 1, and l0 cannot exceed 1."""
_NEARLY_A_COIN_TOSS = 0.5
"""In nats. Guessing between two classes has a divergence of at most log 2 = 0.69."""

LOSSES = {
    "l0": Loss(loosest=_BELOW_ONE),
    "l1": Loss(),
    "l2": Loss(),
    "lInf": Loss(),
    "cos": Loss(loosest=_HALF),
    "relL2": Loss(loosest=_BELOW_ONE),
    "top1": Loss("answers", MEAN, "changed_share", _HALF, is_rate=True),
    "kl": Loss("scores", MEAN, "divergence", _NEARLY_A_COIN_TOSS),
    "spectral": Loss("audio", WORST, "spectral_distance"),
    "drop": Loss("labels", MEAN, "accuracy_drop", _HALF, is_rate=True),
    "detection": Loss("detections", MEAN, "changed_share", _HALF, is_rate=True),
}
ALGORITHMS = tuple(LOSSES)
ELEMENTWISE = tuple(name for name, loss in LOSSES.items() if loss.function is None)
RELATIVE = ("cos", "relL2")
"""The losses that divide by the reference's size, so that a large part of an output could hide a small one."""
SLICE_LOSS = "sliceL2"
"""Recorded for caches, to guard them where the sweep's loss does not apply."""

READS_IN_WORDS: dict[Reads, str] = {
    "elements": "a tensor",
    "answers": "rows of two or more scores for classes, or integer answers",
    "scores": "rows of two or more scores for classes",
    "labels": "labelled by --loadLabels",
    "audio": "audio, with 256 or more values along its last axis",
    "detections": "a detector's boxes and scores",
}


@dataclass(frozen=True)
class Limit:
    """A loss and its ε."""

    algorithm: str
    epsilon: float


@dataclass(frozen=True)
class Kind:
    """A kind of output."""

    in_words: str
    default: Limit
    """What it is held to where the user names no loss that applies to it."""


KINDS = {
    # The order is that in which outputs give their loss to the whole sweep.
    # One confident box in twenty may move, or change its class or score.
    "detections": Kind("a detector's boxes and scores", Limit("detection", 0.05)),
    # A divergence of 0.01 nats raises perplexity by about 1%.
    "tokens": Kind("scores for the next token", Limit("kl", 0.01)),
    # By Pinsker's inequality, about 3% of the probability moves at most.
    "classes": Kind("scores for classes", Limit("kl", 0.002)),
    # The usual bar for transparent speech coding (Paliwal and Atal, 1993).
    "audio": Kind("audio", Limit("spectral", 1.0)),
    # An angle of 2.6 degrees.
    "features": Kind("embeddings or other features", Limit("cos", 0.001)),
    # An error 34 dB below the signal. Unlike cos, relL2 also sees a change of scale.
    "numbers": Kind("numbers", Limit("relL2", 0.02)),
    "sorted": Kind("sorted scores, whose largest never changes place", Limit("relL2", 0.02)),
    # As for boxes, one in twenty may change.
    "answers": Kind("indices or other answers", Limit("top1", 0.05)),
}
CACHE = "cache"
"""The one kind with no loss of its own: only the model reads a cache, and its errors show in the other outputs."""


def default_limits(algorithm: str) -> dict[str, Limit]:
    """Of the kinds whose default loss this is."""
    return {name: kind.default for name, kind in KINDS.items() if kind.default.algorithm == algorithm}


def usual_over(algorithm: str) -> str:
    """How samples combine without --accuracyOver."""
    if algorithm in LOSSES:
        return LOSSES[algorithm].over
    return WORST
