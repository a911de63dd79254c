"""What the parent knows of the samples. The tensors stay in a folder that only workers open."""

from dataclasses import dataclass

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
    """False for one that was generated only because the user's samples lack the shape to time."""


@dataclass(frozen=True)
class SamplePlan:
    """The samples, and what each is for."""

    samples: tuple[Sample, ...]
    timed: int
    """The sample that the search times."""
    profiles: tuple[Profile, ...]
    """Empty for a static model."""
    generated: bool
    reference: str
    """files, onnxruntime, numpy or default-route. Several are joined by ' + '."""
    notes: tuple[str, ...] = ()
