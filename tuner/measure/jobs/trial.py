"""One route: build its engine, check it, and time it beside the default."""

import hashlib
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

from tuner.core.errors import BuildError, EngineError
from tuner.core.memory import release_freed
from tuner.core.plain import Plain, from_plain
from tuner.data.accuracy.result import Accuracy, Checked
from tuner.data.samples.plan import DEFAULT_ROUTE
from tuner.execution.worker import JobContext, is_disk_full
from tuner.measure.jobs.engine_pair import EnginePair
from tuner.measure.messages import TrialRequest, TrialResult
from tuner.measure.timing.estimate import Estimate
from tuner.measure.timing.pairing import screen
from tuner.subject.protocol import UNCHECKED


def run(plain: Plain, context: JobContext) -> TrialResult:
    return _Trial(from_plain(plain, TrialRequest), context).run()


class _Trial:
    """The steps of one trial."""

    def __init__(self, request: TrialRequest, context: JobContext) -> None:
        self._request = request
        self._context = context
        self._plan = request.shared.plan
        self._opened = request.shared.open(context)
        self._subject = self._opened.subject
        self._may_hide_code = False

    def run(self) -> TrialResult:
        result = self._build()
        if result.engine is None or self._opened.settings.skip_inference:
            return result
        if not self._may_hide_code and self._has_twin(result):
            return result
        engine = self._context.out / result.engine
        try:
            result = self._check_and_time(engine, result)
        except (BuildError, EngineError) as error:
            return TrialResult("crashed", str(error), build_seconds=result.build_seconds)
        if self._request.with_profile and result.timing:
            release_freed()
            result = replace(result, time_shares=self._subject.time_shares(engine, self._plan))
            if not self._request.against:
                result = replace(result, notes=(*result.notes, *self._opened.workspace.profile_notes))
        return result

    def _build(self) -> TrialResult:
        self._context.begin("building")
        folder = self._context.out
        started = time.monotonic()
        try:
            built = self._subject.build(self._request.route, self._plan, folder)
        except BuildError as error:
            if is_disk_full(error):
                raise
            return TrialResult("build-failed", str(error), build_seconds=time.monotonic() - started)
        self._may_hide_code = built.may_hide_code
        return TrialResult(
            engine=built.engine.name,
            identity=built.identity,
            build_seconds=time.monotonic() - started,
            notes=built.notes,
            engine_bytes=sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()),
        )

    def _has_twin(self, result: TrialResult) -> bool:
        return f" {result.identity} " in self._request.known

    def _check_and_time(self, engine: Path, result: TrialResult) -> TrialResult:
        default = None
        if self._request.against:
            default = self._context.locate(self._request.against)
        # Only a search's routes have a rule to stop at. Those win only once they are checked and timed again.
        is_searched = self._plan.stops_at is not None
        with closing(EnginePair(self._opened, self._plan, engine, default, quickly=is_searched)) as engines:
            if self._may_hide_code:
                engines.outputs_seen = hashlib.sha256(str(result.identity).encode())
            started = engines.working_clock()
            accuracy = self._check(engines)
            checked = engines.working_clock()
            if engines.outputs_seen is not None:
                result = replace(result, identity=engines.outputs_seen.hexdigest())
                if self._has_twin(result):
                    return result
            timing = self._time(engines, accuracy)
            return replace(
                result,
                accuracy=accuracy,
                timing=timing,
                method=engines.method,
                load_seconds=engines.load_seconds,
                check_seconds=checked - started,
                timing_seconds=engines.working_clock() - checked,
                reading_seconds=engines.reading_seconds,
                conditions=engines.conditions,
                notes=result.notes + accuracy.notes,
            )

    def _check(self, engines: EnginePair) -> Checked:
        self._context.begin("checking the outputs")
        if self._plan.reference == UNCHECKED:
            return Checked(Accuracy({}))
        accuracy = engines.check()
        if accuracy is None:
            return self._check_with_fixed_noise()
        return accuracy

    def _check_with_fixed_noise(self) -> Checked:
        """An engine that draws its own noise cannot be compared with anything, so one with fixed noise stands in."""
        self._context.begin("checking the outputs with fixed noise")
        default = None
        if self._request.against and DEFAULT_ROUTE in self._plan.reference:
            default = self._build_with_fixed_noise({})
        candidate = self._build_with_fixed_noise(self._request.route)
        with closing(EnginePair(self._opened, self._plan, candidate, default)) as engines:
            return engines.compare()

    def _build_with_fixed_noise(self, route: dict[str, str]) -> Path:
        folder = Path(mkdtemp(dir=self._context.scratch))
        return self._subject.build(route, self._plan, folder, fixed_noise=True).engine

    def _time(self, engines: EnginePair, accuracy: Checked) -> Estimate:
        self._context.begin("timing")
        request = self._request
        if not request.against:
            return Estimate(log_ratio=0.0, error=0.0, freedom=0, default_ms=engines.time_alone(request.shared.mix))
        timer = engines.paired(request.shared.mix, request.seed)
        to_beat = request.to_beat
        gate = self._plan.stops_at
        if to_beat is not None and gate and not gate.passes(accuracy.for_search):
            to_beat = 0.0
        shapes = engines.readings_in_one(request.shared.mix)
        return screen(timer, self._opened.settings.effort, request.usual_ms, to_beat, shapes)
