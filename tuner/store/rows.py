"""The lines of a tuning cache. These are a stored format: add fields with defaults, and change none."""

from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from tuner.data.accuracy.result import Checked
from tuner.measure.layers import LayerChange
from tuner.measure.timing.conditions import Conditions
from tuner.store.remarks import Remark
from tuner.subject.recorded.pace import Pace

FORMAT_VERSION = 1

Status = Literal["ok", "inaccurate", "duplicate", "build-failed", "crashed", "timed-out", "too-large"]
STATUSES: tuple[Status, ...] = get_args(Status)
FAILURES = ("build-failed", "crashed", "timed-out")
Verdict = Literal["faster", "smaller", "keep-default", "no-baseline", "unconfirmed", "built", "loaded", "failed"]

MAX_INDEX = 10**12
Index = Annotated[int, Meta(ge=0, le=MAX_INDEX)]
Ratio = Annotated[float, Meta(ge=1e-30, le=1e30)]
Share = Annotated[float, Meta(ge=0, le=1)]
Bytes = Annotated[int, Meta(ge=1, le=10**15)]
Duration = Annotated[float, Meta(ge=0, le=1e30)]
FileName = Annotated[str, Meta(pattern=r"^(?!\.\.?$)[^/\x00]+$")]


class Row(Struct, tag_field="kind", frozen=True, kw_only=True):
    """One line."""


class Header(Row, tag="header", frozen=True, kw_only=True):
    """The first line. It has trtexec's keys, then ours."""

    format_version: int
    tuner_version: str
    accuracy_algorithm: str
    accuracy_parameter: dict[str, float | None]
    searching_algorithm: str
    command_line: str
    default_build_route: str
    tuning_expr: str
    files: dict[str, Any]
    argv: list[str]
    settings: dict[str, Any]
    folder: str
    """Where the cache was, which shows where the settings' paths have gone after a move."""
    fingerprint: dict[str, str]
    driver: str | None = None
    reference: str | None = None
    """Where the references, which are the expected outputs, came from."""
    reduced_precision: bool = False
    timed_shapes: str = ""
    revision: Index = 0
    """Which rules the results were measured under. Only `migrations` reads it."""
    regions: dict[str, str] = {}
    """The signature of each precision region in the default route, to find it under another name."""
    notes: tuple[str, ...] = ()


class Trial(Row, tag="trial", frozen=True, kw_only=True):
    """A later trial of the same route takes the place of an earlier one."""

    iter: Index
    build_route: str
    crash: bool
    error_message: str
    accuracy_loss: dict[str, float] | None = None
    gpu_time: Duration | None = None
    status: Status
    ratio: Ratio | None = None
    """Its objective over that of the sweep's first working route, which is the default unless that failed."""
    ratio_error: float | None = None
    default_time: Duration | None = None
    build_time: Duration | None = None
    load_time: Duration | None = None
    trial_time: Duration | None = None
    check_time: Duration | None = None
    timing_time: Duration | None = None
    """This and `check_time` are parts of `trial_time`."""
    reading_time: Duration | None = None
    """Seconds by the clock for one reading of the default, for each shape that was timed."""
    engine_bytes: Bytes | None = None
    engine_hash: str | None = None
    engine: FileName | None = None
    engine_files: dict[FileName, str] = {}
    identity: str | None = None
    twin: Index | None = None
    accuracy: Checked | None = None
    method: str | None = None
    notes: tuple[str, ...] = ()
    conditions: Conditions | None = None
    parts: dict[str, Share] = {}
    """Each part of the model's share of the time."""
    imported: bool = False
    """trtexec measured it, with no pairing."""


class Adjusted(Row, tag="settings", frozen=True, kw_only=True):
    """The settings from here on."""

    settings: dict[str, Any]
    folder: str


class Renewal(Row, tag="renewal", frozen=True, kw_only=True):
    """The rows before it were measured under other rules. The sweep goes on as if this were its header."""

    header: Header
    carried: tuple[Index, ...] = ()
    """The trials whose times still guide the search. They have no losses and no engines, so none can win as it is."""
    waiting: tuple[str, ...] = ()
    """The routes to measure again, best first, by their changes from the default."""


class Delivered(Row, tag="delivered", frozen=True, kw_only=True):
    """The sweep wrote a file for the user, and so may replace it while it has that content."""

    flag: str
    path: str
    files: dict[str, str]
    """SHA-256 by name, of the file and of those that go with it."""


class Prior(Row, tag="prior", frozen=True, kw_only=True):
    """What --warmStart gave: a baseline, then each route's changes from it, its time and its share of ε."""

    baseline: str
    results: list[tuple[str, Ratio | None, float]]


class Hints(Row, tag="hints", frozen=True, kw_only=True):
    """What the search expects of single values, by name=value. Stored, so that a resumed one expects the same."""

    hints: dict[str, dict[str, float]]


class Recipe(Row, tag="recipe", frozen=True, kw_only=True):
    """A route that sets the whole model one way. It is recorded when it is chosen, and its trial follows."""

    name: str
    changes: dict[str, str]
    reduces: str = ""
    """The recipe that this one is, but for its worst regions."""


class Trimming(Row, tag="trimming", frozen=True, kw_only=True):
    """The search has ended. The trials that follow take changes away from its winner, `of`, until `minimal` is left."""

    of: Index
    minimal: Index | None = None


class HealthCheck(Row, tag="health-check", frozen=True, kw_only=True):
    """The default was tried again after a run of failures. If it failed too, those trials do not count."""

    passed: bool


class Rebuild(Row, tag="rebuild", frozen=True, kw_only=True):
    """Another build of a route, made only to learn how builds vary. Its engine is not kept."""

    of: Index
    ratio: Ratio | None
    """None where it failed or missed ε."""


class Confirmed(Struct, frozen=True):
    """A finalist's fresh speed-up."""

    iter: Index
    speedup: Ratio
    interval: tuple[float, float]
    error: float
    """The standard error of the speed-up's logarithm."""


class Shortfall(Struct, frozen=True):
    """Which budget ended a sweep early, and what more it would take."""

    flag: Literal["tuningTimeOut", "maxTrials"]
    routes: Index
    """The most that the search would still build."""
    seconds: Duration
    """An estimate, for those routes and the verdict."""
    seconds_for_answer: Duration | None = None
    """Where --tuningTimeOut was too short for a confirmed answer, an estimate of the least that gives one."""


class Result(Row, tag="result", frozen=True, kw_only=True):
    """The verdict on the rows before it."""

    verdict: Verdict
    winner: Index | None = None
    """The trial whose engine is delivered."""
    finalists: tuple[Confirmed, ...] = ()
    time_ms: Duration | None = None
    default_time_ms: Duration | None = None
    shapes: dict[str, float] = {}
    method: str | None = None
    complete: bool = True
    """False where a budget ended the search."""
    shortfall: Shortfall | None = None
    under_load: bool = False
    """Other programs took much of the CPU while the winner's speed-up was timed."""
    sustained_speedup: Ratio | None = None
    conditions: Conditions | None = None
    layers: tuple[LayerChange, ...] = ()
    pace: Pace | None = None
    """The winner's, where it is a recorded decoder."""
    default_pace: Pace | None = None
    reproducible: bool = True
    """False where other builds of the winner's route did no better than the default's."""
    remarks: tuple[Remark, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def confirmed(self) -> Confirmed | None:
        """The winner's fresh timing, unless the winner is the default."""
        return next((finalist for finalist in self.finalists if finalist.iter == self.winner), None)

    @property
    def speedup(self) -> float | None:
        return self.confirmed.speedup if self.confirmed else 1.0 if self.verdict == "keep-default" else None


LATER_ROWS: dict[str, type[Row]] = {
    str(row.__struct_config__.tag): row
    for row in (Trial, Adjusted, Renewal, Delivered, Prior, Hints, Recipe, Trimming, HealthCheck, Rebuild, Result)
}
