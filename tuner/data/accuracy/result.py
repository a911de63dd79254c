"""What is recorded of an engine's accuracy. It is enough to apply any ε and algorithm later."""

from dataclasses import dataclass

ALGORITHMS = ("l0", "l1", "l2", "lInf", "cos", "relL2")
Losses = dict[str, dict[str, float]]
"""Output, then algorithm, to the worst loss over the samples. NaN means that it fails under any ε."""


@dataclass(frozen=True)
class Accuracy:
    """An engine's losses over some samples."""

    losses: Losses
    custom: float | None = None
    """The worst value of the user's accuracy function."""
    fault: str | None = None
    """Why it fails under any ε: a wrong shape, or a NaN or infinity that the reference lacks."""


@dataclass(frozen=True)
class Checked:
    """The outcome of checking one engine."""

    overall: Accuracy
    """On every sample. This decides who may win."""
    searched: Accuracy | None = None
    """On the samples that the search may learn from, where some are held out."""
    notes: tuple[str, ...] = ()
    """From the default route alone, on the references that it supplies, which could not be examined before."""
