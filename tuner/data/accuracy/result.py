"""What is recorded of an engine's accuracy. It is enough to apply any ε and algorithm later.

Caches store these, so a new field needs a default.
"""

from dataclasses import dataclass, field, replace

from tuner.data.accuracy.table import MEAN, WORST

Losses = dict[str, dict[str, float]]
"""Output, then algorithm, to a loss. NaN means that it fails under any ε."""
Spread = tuple[float, float]
"""The mean and the 95th percentile of a loss over the samples."""


@dataclass(frozen=True)
class Answers:
    """How one output's answers compare with the reference's. An answer is a class, an integer or a confident box."""

    count: int
    changed: int = 0
    changed_samples: int = 0
    first_samples: tuple[int, ...] = ()
    """The first few of the samples in which an answer changed."""
    labelled: int = 0
    right: int = 0
    right_in_reference: int = 0
    shift: float | None = None
    """For scores, the mean error in an answer's lead over its runner-up. Unlike `changed`, it is not left to chance."""


@dataclass(frozen=True)
class Accuracy:
    """An engine's losses over some samples."""

    losses: Losses
    """The worst over the samples. Each output has the losses that apply to it."""
    custom: float | None = None
    """The worst value of the user's accuracy function."""
    fault: str | None = None
    """Why it fails under any ε: a wrong shape, or a NaN or infinity that the reference lacks."""
    samples: int = 0
    """0 in a cache that has only the worst of each elementwise loss."""
    spreads: dict[str, dict[str, Spread]] = field(default_factory=dict)
    """Left out where both figures equal the worst."""
    custom_spread: Spread | None = None
    answers: dict[str, Answers] = field(default_factory=dict)
    indices: tuple[str, ...] = ()
    """The outputs that come from ArgMax, TopK and the like."""
    kinds: dict[str, str] = field(default_factory=dict)
    """Each output's key in `KINDS`. Caches are left out."""
    batched: "Accuracy | None" = None
    """The same samples, run in batches with each other. Only for an engine that shares a scale across a batch."""
    not_run: int = 0
    """The samples that were left when the check was stopped. With any, the losses are estimates and cannot pass."""

    def loss(self, output: str, algorithm: str, over: str) -> float | None:
        """None where it was not recorded."""
        worst = self.losses[output].get(algorithm)
        spread = self.spreads.get(output, {}).get(algorithm)
        return self._pick(worst, spread, over)

    def custom_loss(self, over: str) -> float | None:
        return self._pick(self.custom, self.custom_spread, over)

    def _pick(self, worst: float | None, spread: Spread | None, over: str) -> float | None:
        if over == WORST:
            return worst
        if not self.samples:
            return None
        if spread is None:
            return worst
        mean, p95 = spread
        return mean if over == MEAN else p95


@dataclass(frozen=True)
class Bound:
    """What the held-out samples show of an engine's losses on fresh inputs from the same source."""

    confidence: float
    limits: Accuracy
    """An upper confidence limit in place of each loss. The counts are those of the held-out samples."""
    forecast: Accuracy
    """What the other samples suggest that those limits are. The search aims at this."""
    shapes: str = ""
    """The range that the held-out samples cover, to show to the user."""


@dataclass(frozen=True)
class Checked:
    """The outcome of checking one engine."""

    overall: Accuracy
    """On every sample. This decides who may win."""
    searched: Accuracy | None = None
    """On the samples that the search may learn from, where some are held out.

    Where there is no bound, it omits a large model's caches.
    """
    notes: tuple[str, ...] = ()
    """From the default route alone, on the references that it supplies, which could not be examined before."""
    logits: tuple[str, ...] = ()
    """The outputs that look like a classifier's or a decoder's scores."""
    bound: Bound | None = None
    least: Accuracy | None = None
    """Where the check was stopped: the least that the losses could have come to, which missed ε."""

    @property
    def for_search(self) -> Accuracy:
        """What the search is told. Outputs that `searched` omits are taken from all the samples."""
        if self.searched is None:
            return self.overall
        spreads = dict(self.searched.spreads)
        for name, spread in self.overall.spreads.items():
            if name not in self.searched.losses:
                spreads[name] = spread
        losses = self.overall.losses | self.searched.losses
        return replace(self.searched, losses=losses, spreads=spreads)
