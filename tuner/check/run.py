"""Checking one route file, from its path to its report."""

import tempfile
import time
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from routes import Knobs, RouteError
from routes.errors import suggestion
from routes.route import Route
from tuner.backends.families import PRECISION
from tuner.check.builds import MeasuredBuilder
from tuner.check.findings import CheckResult, exit_code
from tuner.check.renaming import follow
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
from tuner.measure.service import EngineFiles, open_measurer
from tuner.settings.forms import Given
from tuner.settings.gathering import resolve_backend
from tuner.settings.paths import code_to_load
from tuner.store.route_file import RouteFile, read_route, with_driver
from tuner.sweep.delivery import deliver, protect_surveyed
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
    report = CheckResult(str(path), options.tolerance, against=str(against) if against else None)
    progress.say(f"Checking {path}")
    step = "cannot-check"
    try:
        recorded = read_route(path)
        report.backend, report.route = recorded.settings.backend, str(recorded.route)
        report.recorded_speedup, report.rule = recorded.measured.speedup, recorded.gate.describe()
        for code in code_to_load(recorded.settings):
            progress.say(f"From the route file: it loads {code}")
        recorded, knobs = _examine(recorded, _shipped(against) if against else None, save, options, report, progress)
        is_stale = any(why.verdict == "regression" or why.code == "default-caught-up" for why in report.reasons)
        if options.retune and is_stale:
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


def _examine(
    recorded: RouteFile,
    shipped: EngineFiles | None,
    save: Path | None,
    options: CheckOptions,
    report: CheckResult,
    progress: Progress,
) -> tuple[RouteFile, Knobs]:
    settings = replace(recorded.settings, save_engine=save, **options.overrides)
    # Preparation calibrates, and lists the knobs that calibration brings, only where an expression calls for it.
    settings = replace(settings, tune_build_routes=f"{settings.tune_build_routes or ''}\n{recorded.route}")
    report.backend = resolve_backend(settings)[0]
    with (
        tempfile.TemporaryDirectory(prefix="tuner-") as work,
        open_measurer(replace(settings, backend=report.backend), Path(work).resolve(), progress) as measurer,
    ):
        destination = None
        if save:
            gate = WriteGate()
            protect_surveyed(gate, measurer.files)
            destination = gate.claim("--saveEngine", save, engine_of(report.backend))
        measurer.prepare()
        named = recorded.regions
        recorded, report.notes, gone = follow(recorded, measurer.prepared.regions)
        if recorded.regions != named:
            report.route = str(recorded.route)
            measurer.prepare(dict.fromkeys([*recorded.route, *recorded.regions]))
        if not recorded.revision and len(measurer.mix) > 1:
            measurer.time_only(0)  # as the recorded speed-up was
        now = with_driver(measurer.fingerprint(), measurer.prepared.platform.driver)
        report.changed = fingerprint.changes(recorded.fingerprint, now)
        for name in gone:
            report.add("knob-gone", f"No region of today's model has the structure that {name} had. Tune again.")
        for name, value in dict.fromkeys((*recorded.route.items(), *recorded.default.items())):
            if name not in gone and (problem := _gone(name, value, measurer.knobs)):
                report.add("knob-gone", problem)
        if not report.reasons:
            default = Route(_spelled(recorded.default, measurer.knobs))
            current = replace(
                recorded, default=default, route=default.with_changes(_spelled(recorded.route, measurer.knobs))
            )
            builder = MeasuredBuilder(measurer, recorded.measured.trial_seconds)
            check = RouteCheck(current, builder, report)
            check.run(shipped, DEFAULT_ROUTE in measurer.prepared.plan.reference)
            report.cpu_load, knob = measurer.load, measurer.settings.traits.load_knob(current.route.changes)
            report.reasons = allow_for_load(report.reasons, knob, report.cpu_load)
            if destination and check.engine and exit_code([report], options.strict) == 0:
                deliver(check.engine, destination)
                report.engine = str(save)
        return recorded, measurer.knobs


def _gone(name: str, value: str, knobs: Knobs) -> str | None:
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
    found = ((knobs.named(name), value) for name, value in route.items())
    return {knob.name: knob.spelling(value) or value for knob, value in found if knob}


def _shipped(path: Path) -> EngineFiles:
    engine = path.absolute()
    if not engine.is_file():
        raise TunerError(f"--against {path} is not a file. Give the engine that was last shipped.")
    try:
        return engine, FileSet(str(engine.parent), {engine.name: sha256(engine)})
    except OSError as error:
        raise TunerError(f"Cannot read --against {path}: {error.strerror}.") from None
