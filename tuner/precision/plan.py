"""The prepared folder: a graph for each opset, one file of all weights, and the plan for converting regions."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

_PLAN = "plan.json"


def graph_file(opset: int) -> str:
    return f"graph-{opset}.onnx"


@dataclass
class Evening:
    """How a product's input channels are evened out before they are rounded. The default leaves them as they are."""

    centre: list[float] | None = None
    """What to take from each channel."""
    divisors: list[float] | None = None
    """What then to divide each channel by."""
    in_float: list[int] = field(default_factory=list)
    """The channels that are not rounded at all."""
    peak: float = 0.0
    """The largest magnitude that is then left, where the grid is a fixed one."""


@dataclass
class Measured:
    """What calibration found of one tensor. The range takes in zero."""

    low: float = 0.0
    high: float = 0.0
    size: int = 0
    """The most elements that it had."""
    is_infinite: bool = False
    """On some sample, which the range then leaves out."""
    unexercised: str | None = None
    """The tensor that was zero on every sample, or never computed, where this one depends on no other."""
    thresholds: dict[str, float] = field(default_factory=dict)
    """The magnitude at which each calibration method clips."""
    means: list[float] | None = None
    """For each channel."""
    evenings: dict[str, Evening] = field(default_factory=dict)
    """For each way of rounding it that was watched."""
    shape: tuple[int, ...] = ()
    """The most that it had along each axis, where that was watched."""
    stretch: tuple[float, float] | None = None
    """The least and the most by which the engine's profiles may multiply a length in that shape."""
    runs: int = 0
    """How often it was computed."""

    @property
    def peak(self) -> float:
        return float("inf") if self.is_infinite else max(self.high, -self.low)

    def clipped(self, method: str) -> tuple[float, float]:
        threshold = self.thresholds.get(method, float("inf"))
        return max(self.low, -threshold), min(self.high, threshold)


@dataclass
class Plan:
    """All that a trial needs, beside the graphs, to convert any region."""

    regions: dict[str, tuple[str, ...]]
    """The names of each one's heavy nodes. Of two regions in a route that share a node, the later one decides."""
    opset: int
    """The model's own."""
    opsets: dict[str, dict[str, int]] = field(default_factory=dict)
    """By format and region, the opset that it needs."""
    refusals: dict[str, str] = field(default_factory=dict)
    """Why a format cannot be had."""
    measured: dict[str, Measured] = field(default_factory=dict)


def write_plan(plan: Plan, folder: Path) -> None:
    (folder / _PLAN).write_bytes(msgspec.json.encode(plan))


def plan_stamp(folder: Path) -> str:
    """Differs from that of any other plan on this machine."""
    return f"{folder} {(folder / _PLAN).stat().st_mtime_ns}"


def read_plan(folder: Path) -> Plan:
    return msgspec.json.decode((folder / _PLAN).read_bytes(), type=Plan)
