"""The prepared folder: a graph without its weights, one file of all weights, and the plan for converting regions."""

from dataclasses import dataclass

GRAPH, PLAN = "graph.onnx", "plan.json"


@dataclass
class Measured:
    """What calibration found of one tensor."""

    low: float = -1.0
    high: float = 1.0
    means: list[float] | None = None
    """For each channel."""
    divisors: list[float] | None = None
    """What to divide each channel by, so that none is an outlier."""


@dataclass
class Plan:
    """All that a trial needs, beside the graph, to convert any region."""

    regions: dict[str, list[str]]
    """The names of each one's heavy nodes."""
    measured: dict[str, Measured]
    uncalibrated: str | None = None
    """Why calibration failed, where some format does without it."""
