"""Which cluster a sweep asks for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ClusterRequest:
    """Local workers on `devices`, or those of `scheduler`."""

    devices: tuple[int, ...]
    scheduler: str | None
    inputs: set[str]
    """The user's files, which local workers read in place, so that plugins and functions find their neighbours."""
    verbose: bool
