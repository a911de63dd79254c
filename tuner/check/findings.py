"""What a check finds. The codes and field names are what --json prints, so none may change."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tuner.data.accuracy.gate import Gate
from tuner.data.accuracy.result import Bound
from tuner.store.remarks import Remark

Verdict = Literal["pass", "inconclusive", "regression", "error"]
# A job may retry or excuse a set-up error, so one must not hide a regression.
_MILDEST_FIRST: tuple[Verdict, ...] = ("pass", "inconclusive", "error", "regression")

CODES: dict[str, Verdict] = {
    "knob-gone": "regression",
    "build-failed": "regression",
    "crashed": "regression",
    "timed-out": "regression",
    "inaccurate": "regression",
    "too-large": "regression",
    "speedup-fell": "regression",
    "slower-than-shipped": "regression",
    "default-caught-up": "pass",
    "route-unconfirmed": "inconclusive",
    "timing-unclear": "inconclusive",
    "machine-busy": "inconclusive",
    "failed-once": "inconclusive",
    "default-failed": "inconclusive",
    "shipped-unusable": "error",
    "machine-fault": "error",
    "cannot-check": "error",
    "retune-failed": "error",
}
_STALE = ("default-caught-up", "route-unconfirmed")


@dataclass(frozen=True)
class Reason:
    """One cause of a verdict."""

    code: str
    message: str

    @property
    def verdict(self) -> Verdict:
        return CODES[self.code]


@dataclass(frozen=True)
class Retuned:
    """What --retune found."""

    verdict: str
    route: str | None
    speedup: float | None
    interval: tuple[float, float] | None
    rule: str | None
    updated: bool
    under_load: bool = False
    notes: tuple[str, ...] = ()
    remarks: tuple[Remark, ...] = ()


@dataclass
class CheckResult:
    """On one route file. A check fills it as it goes, so that an error loses nothing that was found before it."""

    file: str
    tolerance: float
    reasons: list[Reason] = field(default_factory=list)
    backend: str | None = None
    route: str | None = None
    recorded_speedup: float | None = None
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    against: str | None = None
    against_speedup: float | None = None
    against_interval: tuple[float, float] | None = None
    loss: dict[str, float] | None = None
    rule: str | None = None
    changed: list[str] = field(default_factory=list)
    cpu_load: float | None = None
    builds: int = 0
    seconds: float = 0.0
    retune: Retuned | None = None
    engine_bytes: int | None = None
    engine: str | None = None
    """Where --saveEngine has put the engine that was checked."""
    notes: list[str] = field(default_factory=list)
    loss_bound: dict[str, float] | None = None
    """Today's, for a route that won by its bound."""
    bounded: tuple[Gate, Bound] | None = None
    """What that comes from. --json has it in words, as `promise`."""

    @property
    def verdict(self) -> Verdict:
        return worst(reason.verdict for reason in self.reasons)

    @property
    def calls_for_retune(self) -> bool:
        """Whether a new search could give a better route file."""
        return any(reason.verdict == "regression" or reason.code in _STALE for reason in self.reasons)

    def add(self, code: str, message: str) -> None:
        self.reasons.append(Reason(code, message))


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=_MILDEST_FIRST.index, default="pass")


def exit_code(reports: Sequence[CheckResult], strict: bool) -> int:
    verdict = worst(report.verdict for report in reports)
    return {"pass": 0, "inconclusive": int(strict), "regression": 1, "error": 2}[verdict]
