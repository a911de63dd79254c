"""Checking one route file, from its path to its report."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from routes import Knobs, RouteError
from routes.errors import suggestion
from routes.expression import literal_names
from routes.expression_edits import with_route
from routes.route import Route
from tuner.backends.families import PRECISION
from tuner.check.builds import MeasuredBuilder
from tuner.check.findings import CheckResult, exit_code
from tuner.check.renaming import Followed, follow
from tuner.check.retune import retune
from tuner.check.route_check import RouteCheck
from tuner.check.timing_reasons import allow_for_load
from tuner.core.errors import TunerError
from tuner.core.files import sha256
from tuner.core.progress import Progress
from tuner.core.write_gate import WriteGate
from tuner.data.samples.plan import DEFAULT_ROUTE
from tuner.execution.protocol import FileSet
from tuner.measure import fingerprint
from tuner.measure.options import input_paths
from tuner.measure.service import EngineFiles, Measurer, open_measurer
from tuner.settings import Settings
from tuner.settings.forms import Given
from tuner.settings.gathering import resolve_backend
from tuner.settings.paths import code_to_load
from tuner.store.migrations.regions import successors
from tuner.store.route_file import RouteFile, read_route, with_driver
from tuner.sweep.delivery import deliver, protect_surveyed
from tuner.sweep.engine_folder import EngineFolder, files_in
from tuner.sweep.file_kinds import engine_of


@dataclass(frozen=True)
class CheckOptions:
    """The flags of `tuner check`."""

    tolerance: float
    overrides: Given
    """Settings for this invocation, which a rewritten route file does not keep."""
    retune: bool = False
    update: bool = False
    strict: bool = False


def check_file(
    path: Path, against: Path | None, save: Path | None, options: CheckOptions, progress: Progress
) -> CheckResult:
    """An expected error becomes a reason in the report, so that other files are still checked."""
    started = time.monotonic()
    report = CheckResult(str(path), options.tolerance)
    if against:
        report.against = str(against)
    progress.say(f"Checking {path}")
    step = "cannot-check"
    try:
        recorded = read_route(path)
        _describe(recorded, report, progress)
        shipped = _shipped(against, recorded.settings) if against else None
        recorded, knobs = _examine(recorded, shipped, save, options, report, progress)
        if options.retune and report.calls_for_retune:
            step = "retune-failed"
            report.retune = retune(recorded, knobs, options.overrides, path if options.update else None, progress)
    except (TunerError, RouteError) as error:
        report.add(step, str(error))
    report.seconds = round(time.monotonic() - started, 2)
    return report


def files_read(path: Path) -> list[Path]:
    """A route file and the files that it names. What is wrong with it is reported when it is checked."""
    try:
        return [path, *chain(*input_paths(read_route(path).settings).values())]
    except TunerError:
        return [path]


def delivers_folder(path: Path) -> bool:
    """Whether a route file is for a recording."""
    try:
        return read_route(path).settings.recording is not None
    except TunerError:
        return False


def _describe(recorded: RouteFile, report: CheckResult, progress: Progress) -> None:
    """Report all that the file alone tells."""
    report.backend = recorded.settings.backend
    report.route = str(recorded.route)
    report.recorded_speedup = recorded.measured.speedup
    report.rule = recorded.gate.describe()
    for code in code_to_load(recorded.settings):
        progress.say(f"From the route file: it loads {code}")
    if recorded.measured.verdict == "unconfirmed":
        report.add(
            "route-unconfirmed",
            "The sweep that wrote this file ended before it had a verdict, so there is no speed-up to hold the route "
            "to. Finish that sweep with --continue, or put back the file that it replaced.",
        )


def _examine(
    recorded: RouteFile,
    shipped: EngineFiles | None,
    save: Path | None,
    options: CheckOptions,
    report: CheckResult,
    progress: Progress,
) -> tuple[RouteFile, Knobs]:
    """Gives the route file under today's names, and today's knobs."""
    settings = replace(recorded.settings, save_engine=save, **options.overrides)
    report.backend, _ = resolve_backend(settings)
    # Preparation calibrates, and lists the knobs that calibration brings, only where an expression calls for it.
    expression = with_route(settings.tune_build_routes, recorded.route)
    settings = replace(settings, backend=report.backend, tune_build_routes=expression)
    with (
        tempfile.TemporaryDirectory(prefix="tuner-") as work,
        open_measurer(settings, Path(work).resolve(), progress) as measurer,
    ):
        keep = None
        if save:
            keep = _claim(save, shipped, measurer)
        followed = _prepare(recorded, measurer, report)
        problems = _missing_knobs(followed, measurer.knobs)
        for problem in problems:
            report.add("knob-gone", problem)
        if not problems:
            engine = _build_and_time(followed.recorded, shipped, measurer, report)
            if keep and engine and exit_code([report], options.strict) == 0:
                keep(engine)
                report.engine = str(save)
        return followed.recorded, measurer.knobs


def _claim(save: Path, shipped: EngineFiles | None, measurer: Measurer[Settings]) -> Callable[[EngineFiles], object]:
    """Gives what writes an engine there."""
    gate = WriteGate()
    protect_surveyed(gate, measurer.files)
    if shipped:
        gate.protect(Path(shipped[1].folder, name) for name in shipped[1].hashes)
    if measurer.settings.recording:
        return EngineFolder(gate, save.absolute(), measurer.settings, measurer.files, stored=None).deliver
    return partial(deliver, destination=gate.claim("--saveEngine", save, engine_of(measurer.settings.backend)))


def _prepare(recorded: RouteFile, measurer: Measurer[Settings], report: CheckResult) -> Followed:
    """Prepare for the route under today's names, and report what has changed since it was recorded."""
    measurer.prepare()
    named = [*recorded.route, *literal_names(recorded.settings.expression)]
    followed = follow(recorded, measurer.prepared.regions, successors(named, recorded.rules, measurer))
    report.notes = list(followed.notes)
    if followed.is_renamed:
        report.route = str(followed.recorded.route)
        measurer.prepare([*followed.recorded.route, *followed.new_names])
    now = with_driver(measurer.fingerprint(), measurer.prepared.platform.driver)
    report.changed = fingerprint.changes(recorded.fingerprint, now)
    if not recorded.rules.are_current:
        report.notes.append(
            "Another release recorded this file. The route is built and its loss is judged by today's rules, "
            "and it is held to the recorded figures."
        )
    return followed


def _build_and_time(
    recorded: RouteFile, shipped: EngineFiles | None, measurer: Measurer[Settings], report: CheckResult
) -> EngineFiles | None:
    """Gives the engine that was checked, if one was sound."""
    default = Route(_spelled(recorded.default, measurer.knobs))
    route = default.with_changes(_spelled(recorded.route, measurer.knobs))
    check = RouteCheck(replace(recorded, default=default, route=route), MeasuredBuilder(measurer, recorded), report)
    check.run(shipped, DEFAULT_ROUTE in measurer.prepared.plan.reference)
    report.cpu_load = measurer.load
    threading_knob = measurer.settings.traits.load_knob(route.changes)
    report.reasons = allow_for_load(report.reasons, threading_knob, report.cpu_load)
    return check.engine


def _missing_knobs(followed: Followed, knobs: Knobs) -> list[str]:
    """A sentence for each knob or value of the route, or of its default, that there no longer is."""
    problems = []
    for name in followed.gone:
        problems.append(f"No region of today's model has the structure that {name} had. Tune again.")
    recorded = followed.recorded
    for name, value in dict.fromkeys([*recorded.route.items(), *recorded.default.items()]):
        problem = _why_missing(name, value, knobs)
        if problem and name not in followed.gone:
            problems.append(problem)
    return problems


def _why_missing(name: str, value: str, knobs: Knobs) -> str | None:
    knob = knobs.named(name)
    if knob is None and name.startswith(PRECISION):  # a region with a like name holds other layers
        return f"There is no knob {name} any more, and the file does not record what it held. Tune again."
    if knob is None:
        return f"There is no knob {name} any more.{suggestion(name, knobs)}"
    if knob.spelling(value) is None:
        return f"{name} does not take {value} any more. It takes {knob.allowed}."
    return None


def _spelled(route: Route, knobs: Knobs) -> dict[str, str]:
    """As the back end spells it, since it might silently ignore `ON`."""
    spelled = {}
    for name, value in route.items():
        knob = knobs.named(name)
        if knob:
            spelled[knob.name] = knob.spelling(value) or value
    return spelled


def _shipped(path: Path, settings: Settings) -> EngineFiles:
    engine = path.absolute()
    if settings.recording:
        if not engine.is_dir():
            raise TunerError(f"--against {path} is not a folder. Give the folder that was last shipped.")
        return engine, files_in(engine, settings)
    if not engine.is_file():
        raise TunerError(f"--against {path} is not a file. Give the engine that was last shipped.")
    try:
        return engine, FileSet(str(engine.parent), {engine.name: sha256(engine)})
    except OSError as error:
        raise TunerError(f"Cannot read --against {path}: {error.strerror}.") from None
