"""The facts that qualify a verdict. They are stored with it, and `reports/remarks.py` has their words."""

from typing import Literal

from msgspec import Struct


class _Remark(Struct, tag_field="kind", frozen=True):
    """A stored format: add kinds, add fields with defaults, and change none."""


class OutOfTime(_Remark, tag="out-of-time", frozen=True):
    """The time limit came before the finalists had been timed afresh."""


class BlockStopped(_Remark, tag="block-stopped", frozen=True):
    """A block was cut short twice, for a reason that says nothing of the engines."""

    error: str


class DefaultKilled(_Remark, tag="default-killed", frozen=True):
    """The default's worker was killed each time, so it is not known to fail."""

    error: str


class DisturbedDefault(_Remark, tag="disturbed-default", frozen=True):
    """The default ran far slower than it had during the search."""

    route: str
    default_ms: float
    usual_ms: float


class SurprisingSpeedup(_Remark, tag="surprising-speedup", frozen=True):
    """The fresh speed-up is far above the one before it."""

    route: str
    expected: float
    speedup: float


class NoisyTimings(_Remark, tag="noisy-timings", frozen=True):
    """A gain was read, but its interval reaches down to none."""

    route: str
    low: float
    high: float
    is_steady: bool


class BusyMachine(_Remark, tag="busy-machine", frozen=True):
    """Other programs took this share of the CPU while the finalists were timed."""

    share: float
    knob: str | None
    """One of the pick's that changes threading."""
    rules_out_pick: bool


class SlowerAtShapes(_Remark, tag="slower-at-shapes", frozen=True):
    """The winner loses to the default at one of the samples' shapes."""

    shapes: str
    speedup: float


class SlowerWhenSustained(_Remark, tag="slower-when-sustained", frozen=True):
    """A finalist gains less when it runs without a pause."""

    trial: int
    sustained: float
    paired: float


class FewerShapes(_Remark, tag="fewer-shapes", frozen=True):
    """To fit the time limit, fewer samples than usual stood for the traffic."""

    timed: int
    usual: int


class FewerSamples(_Remark, tag="fewer-samples", frozen=True):
    """To fit the time limit, the winner's recorded losses are of some samples. It has passed on them all."""

    recorded: int
    checked: int


class OtherShapesNotTimed(_Remark, tag="other-shapes-not-timed", frozen=True):
    """The time limit left no room to time the winner at each shape on its own."""


class RouteNotCredited(_Remark, tag="route-not-credited", frozen=True):
    """The file is faster, but further builds have not shown that its route is."""

    cause: Literal["luck", "build-failed", "out-of-time"]


class WinnerStands(_Remark, tag="winner-stands", frozen=True):
    """The winner and its figures are an earlier run's, as no better route has been confirmed since."""

    is_open: bool
    """The later routes have yet to be judged."""


Doubt = DisturbedDefault | SurprisingSpeedup | NoisyTimings
Remark = (
    OutOfTime
    | BlockStopped
    | DefaultKilled
    | Doubt
    | BusyMachine
    | SlowerAtShapes
    | SlowerWhenSustained
    | FewerShapes
    | FewerSamples
    | OtherShapesNotTimed
    | RouteNotCredited
    | WinnerStands
)
