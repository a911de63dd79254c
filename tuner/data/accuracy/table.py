"""Every loss, once. Flags, checks and the gate all read this table, which loads no NumPy."""

from dataclasses import dataclass
from typing import Literal

Reads = Literal["elements", "answers", "scores", "labels", "audio"]
WORST, MEAN, P95 = OVER = ("worst", "mean", "p95")


@dataclass(frozen=True)
class Loss:
    """One way to say how far an output is from its reference."""

    reads: Reads = "elements"
    """The kind of output to which it applies."""
    over: str = WORST
    """How samples combine without --accuracyOver."""
    function: str | None = None
    """Its name in `task_losses`. The losses over elements have none, as they share one pass in `losses`."""


LOSSES = {
    "l0": Loss(),
    "l1": Loss(),
    "l2": Loss(),
    "lInf": Loss(),
    "cos": Loss(),
    "relL2": Loss(),
    "top1": Loss("answers", MEAN, "changed_share"),
    "kl": Loss("scores", MEAN, "divergence"),
    "spectral": Loss("audio", WORST, "spectral_distance"),
    "drop": Loss("labels", MEAN, "accuracy_drop"),
}
ALGORITHMS = tuple(LOSSES)
ELEMENTWISE = tuple(name for name, loss in LOSSES.items() if loss.function is None)
OUTPUT_KINDS: dict[Reads, str] = {
    "elements": "a tensor",
    "answers": "rows of two or more scores, or integer answers",
    "scores": "rows of two or more scores",
    "labels": "labelled by --loadLabels",
    "audio": "audio, with 256 or more values along its last axis",
}
SLICE_LOSS = "sliceL2"
"""Recorded for caches, to guard them where the sweep's loss does not apply."""
