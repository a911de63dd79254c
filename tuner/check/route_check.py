"""The check itself: what to build and time, when to stop, and whom to blame. It does no work of its own."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from tuner.check.findings import CheckResult
from tuner.check.slowdown import LogRatio, Recorded, Slowdown, interval, measure_slowdown, read_blocks
from tuner.check.timing_reasons import timing_reasons
from tuner.core.errors import EngineError
from tuner.core.text import megabytes
from tuner.data.accuracy.bound import holds, limits_by_output, why_not_shown
from tuner.data.accuracy.result import Accuracy, Bound, Checked
from tuner.measure.timing.confirm import BLOCKS
from tuner.measure.timing.estimate import Pair
from tuner.store.route_file import RouteFile

MAX_ROUNDS = 5
"""Each costs two builds, and beyond five the recorded figure's own error outweighs today's."""
E = TypeVar("E")


@dataclass(frozen=True)
class Build(Generic[E]):
    """An engine that ran, with its losses."""

    engine: E
    identity: str
    accuracy: Accuracy
    size: int | None = None
    bound: Bound | None = None


@dataclass(frozen=True)
class Failure:
    """Why a build is of no use, as a code of `findings`."""

    code: str
    message: str


class Builder(Protocol[E]):
    """What a check needs of the measuring service, so that its error rates can be simulated."""

    def build(self, route: Mapping[str, str], default: E | None) -> Build[E] | Failure:
        """`default` supplies any references that come from the default route."""

    def block(self, engine: E, against: E | None) -> list[Pair]:
        """One block of fresh timings. Raises EngineError."""

    def discard(self, engine: E) -> None: ...


class _Stop(Exception):
    """Nothing more can be learnt. The report has the reason."""


class _Series(Generic[E]):
    """The builds of one route. Once two have come out the same, there are no more."""

    def __init__(self, first: Build[E], build: Callable[[], Build[E]], discard: Callable[[E], None]) -> None:
        self.first = self.latest = first
        self.varies = True
        self._build, self._discard = build, discard

    def renew(self) -> None:
        if self.varies:
            previous = self.latest
            if previous is not self.first:
                self._discard(previous.engine)
            self.latest = self._build()
            self.varies = previous is not self.first or self.latest.identity != previous.identity


class RouteCheck(Generic[E]):
    """Rebuilds a recorded route until its speed and accuracy are settled."""

    def __init__(self, recorded: RouteFile, builder: Builder[E], report: CheckResult) -> None:
        self._recorded, self._builder, self._report = recorded, builder, report
        self._gate = recorded.gate
        self._default: Build[E] | None = None
        self._default_failure: Failure | None = None
        self._lapse: Failure | None = None
        self.engine: E | None = None
        """The route's first sound build, which has been checked and, where there is a figure to hold, timed."""

    def run(self, shipped: E | None = None, default_gives_references: bool = False) -> None:
        recorded, report = self._recorded, self._report
        try:
            if recorded.measured.speedup or (recorded.route.changes and default_gives_references):
                self._build_first_default()
            route = _Series(self._sound_route(), self._sound_route, self._builder.discard)
            self.engine = route.first.engine
            self._check_size(route.first.size)
            failure = self._default_failure
            if failure:
                unknown = "accuracy" if default_gives_references else "speed-up"
                report.add("default-failed", f"The route's {unknown} is unknown: the default {_verb(failure)}")
            if shipped is not None and not self._is_usable(shipped, route.first):
                shipped = None
            self._time(route, shipped)
        except _Stop:
            return
        if self._lapse:
            report.add("failed-once", f"Other builds were sound, but one {_verb(self._lapse)}")

    def _check_size(self, size: int | None) -> None:
        settings = self._recorded.settings
        recorded = self._recorded.measured.engine_bytes
        report = self._report
        report.engine_bytes = size
        if not size:
            return
        if settings.max_engine_size and size > settings.max_engine_size:
            limit = megabytes(settings.max_engine_size)
            report.add("too-large", f"The engine takes {megabytes(size)}, above maxEngineSize = {limit}.")
        elif recorded and settings.goal.of_size and size * (1 - report.tolerance) > recorded:
            report.add("too-large", f"The engine took {megabytes(recorded)}, and now takes {megabytes(size)}.")

    def _time(self, route: _Series[E], shipped: E | None) -> None:
        measured, report = self._recorded.measured, self._report
        default = None
        if self._default and measured.speedup:
            default = _Series(self._default, self._default_again, self._builder.discard)
        # Later builds of the default are timed beside the first too, which doubles what is learnt of their spread.
        gains, defaults, ships = [], [LogRatio(0.0, 0.0)], []
        speed: Slowdown | None = None
        versus: Slowdown | None = None
        for round_ in range(MAX_ROUNDS):
            if round_:
                route.renew()
            if default and measured.speedup:
                gains.append(self._read(route.latest, default.first.engine))
                if round_:
                    default.renew()
                if round_ and default.varies:
                    defaults.append(self._read(default.latest, default.first.engine, is_default=True))
                recorded_gain = Recorded(math.log(measured.speedup), measured.error, measured.contenders)
                speed = measure_slowdown(recorded_gain, gains, defaults if default.varies else [], route.varies)
                report.speedup, report.interval = math.exp(speed.now.gain), interval(speed.now)
            if shipped is not None:
                ships.append(self._read(route.latest, shipped))
                versus = measure_slowdown(Recorded(0.0, 0.0, measured.contenders), ships, [], route.varies)
                report.against_speedup, report.against_interval = math.exp(versus.now.gain), interval(versus.now)
            if all(fall.is_settled(report.tolerance) for fall in (speed, versus) if fall):
                break
        report.reasons += timing_reasons(speed, versus, report, measured.under_load)

    def _build(self, route: Mapping[str, str], default: Build[E] | None) -> Build[E] | Failure:
        self._report.builds += 1
        return self._builder.build(route, default.engine if default else None)

    def _build_default(self) -> Build[E] | Failure:
        built = self._build(self._recorded.default, None)
        if isinstance(built, Failure):
            return self._build(self._recorded.default, None)  # one failure may be chance
        return built

    def _build_first_default(self) -> None:
        built = self._build_default()
        if isinstance(built, Failure):
            self._default_failure = built
        else:
            self._default = built

    def _default_again(self) -> Build[E]:
        built = self._build_default()
        if isinstance(built, Failure):
            raise self._machine_fault(f"The default worked a moment ago, and now it {_verb(built)}")
        return built

    def _sound_route(self) -> Build[E]:
        """A build that runs and is accurate. The second that is not ends the check."""
        while True:
            built = self._build(self._recorded.route, self._default)
            if isinstance(built, Build):
                self._report.loss = self._gate.loss(built.accuracy)
                why_unbounded = self._why_unbounded(built)
                why = self._gate.why(built.accuracy) or why_unbounded
                if why is None:
                    return built
                self._builder.discard(built.engine)
                built = Failure("inaccurate", why)
            if self._lapse:
                raise self._blame(built)
            self._lapse = built

    def _why_unbounded(self, built: Build[E]) -> str | None:
        """A route that won by its bound must still hold it. It is one fixed route, so the test costs no confidence."""
        if not self._recorded.measured.loss_bound or built.bound is None:
            return None
        self._report.loss_bound = limits_by_output(self._gate, built.bound)
        self._report.bounded = self._gate, built.bound
        if holds(self._gate, Checked(built.accuracy, bound=built.bound)):
            return None
        return why_not_shown(self._gate, built.bound)

    def _blame(self, failure: Failure) -> _Stop:
        message = f"The route {_verb(failure)}"
        if failure.code == "inaccurate":
            if self._default and not self._gate.passes(self._default.accuracy):
                message += " The default is inaccurate too."
        elif self._default:
            self._default_again()
        elif failure.code != "build-failed" and self._recorded.measured.verdict != "no-baseline":
            return self._machine_fault(f"No engine has worked on this machine. {message}")
        elif self._default_failure:
            message += " The default fails too."
        self._report.add(failure.code, message)
        return _Stop()

    def _is_usable(self, shipped: E, route: Build[E]) -> bool:
        try:
            self._block(shipped, None)
        except EngineError as error:
            self._require_alive(route.engine)
            self._report.add(
                "shipped-unusable",
                f"{self._report.against} does not run here on the route's samples: {str(error).rstrip('.')}. Give an "
                "engine with the same inputs, built for this device and back end version, or leave out --against.",
            )
            return False
        return True

    def _read(self, build: Build[E], against: E, is_default: bool = False) -> LogRatio:
        try:
            return read_blocks([self._block(build.engine, against) for _ in range(BLOCKS)])
        except EngineError as error:
            self._require_alive(against)
            failure = Failure("crashed", str(error))
            if is_default:
                raise self._machine_fault(f"The default worked a moment ago, and now it {_verb(failure)}") from None
            self._report.add(failure.code, f"While it is timed, the route {_verb(failure)}")
            raise _Stop from None

    def _block(self, engine: E, against: E | None) -> list[Pair]:
        try:
            return self._builder.block(engine, against)
        except EngineError:
            return self._builder.block(engine, against)

    def _require_alive(self, engine: E) -> None:
        try:
            self._block(engine, None)
        except EngineError as error:
            failure = Failure("crashed", str(error))
            raise self._machine_fault(f"An engine worked a moment ago, and now it {_verb(failure)}") from None

    def _machine_fault(self, message: str) -> _Stop:
        self._report.add("machine-fault", f"{message} Look at the machine and its back end, and check again.")
        return _Stop()


def _verb(failure: Failure) -> str:
    verb = {"build-failed": "does not build", "crashed": "crashes", "timed-out": "takes too long"}
    return f"{verb.get(failure.code, 'is inaccurate')}: {failure.message.rstrip('.')}."
