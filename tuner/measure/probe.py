"""What a dry run learns of the time that a sweep would take."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Probe:
    """The times are None where the model cannot be run without a build."""

    samples: int
    shapes: int
    """How many samples stand for the traffic."""
    load_seconds: float | None = None
    run_seconds: float | None = None
    """On the most typical sample."""
