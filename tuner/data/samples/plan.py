"""What the parent knows of the samples. The tensors stay in a folder that only workers open."""

from dataclasses import dataclass, field

from tuner.core.tensors import Profile

DEFAULT_ROUTE = "default-route"


@dataclass(frozen=True)
class Sample:
    """One set of inputs."""

    shapes: str
    """As --shapes would take them."""
    held_out: bool = False
    """Kept out of calibration and of what the search is told."""
    checked: bool = True
    generated: bool = False
    """Drawn at random, or cut to the timed shape from one of the user's samples."""


@dataclass(frozen=True)
class SamplePlan:
    """The samples, and what each is for."""

    samples: tuple[Sample, ...]
    timed: int
    """The most typical sample of the mix."""
    profiles: tuple[Profile, ...]
    """Empty for a static model."""
    generated: bool
    reference: str
    """files, onnxruntime, numpy or default-route. Several are joined by ' + '."""
    notes: tuple[str, ...] = ()
    mix: tuple[tuple[int, float], ...] = ()
    """The samples to time, `timed` first, with weights that sum to 1."""
    random_nodes: tuple[str, ...] = ()
    """To pass to `fix_noise`. Empty where no output that is judged depends on noise."""
    indices: dict[str, bool] = field(default_factory=dict)
    """The outputs that are indices: True where each has its own place, False for a selection in any order."""
    maskable: tuple[str, ...] = ()
    """The outputs that --accuracyMask may cover."""
    labelled: tuple[str, ...] = ()

    @property
    def is_random(self) -> bool:
        """The references then have fixed noise, and so must an engine that is checked against them."""
        return bool(self.random_nodes)
