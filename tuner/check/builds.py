"""A check's builds and timings, as requests to the measuring service."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from routes.route import Route
from tuner.check.route_check import Build, Failure
from tuner.core.errors import EngineError
from tuner.execution.protocol import FileSet
from tuner.measure.service import EngineFiles, Measurer
from tuner.measure.timing.confirm import pairs_per_block
from tuner.measure.timing.estimate import Pair
from tuner.settings import Settings
from tuner.store.route_file import RouteFile

MIN_FIRST_TIME_LIMIT = 600.0
"""The recorded trial may have run on a far quicker machine."""
_FIRST_SAMPLE = ((0, 1.0),)


class MeasuredBuilder:
    """Builds and times real engines."""

    def __init__(self, measurer: Measurer[Settings], recorded: RouteFile) -> None:
        self._measurer = measurer
        self._effort = measurer.settings.effort
        self._recorded_seconds = recorded.measured.trial_seconds
        # A speed-up is held to the samples that it was recorded on.
        self._mix = measurer.mix if recorded.rules.times_mix else _FIRST_SAMPLE
        self._longest_seconds = 0.0
        self._slowest_ms = 0.0
        self._jobs = 0

    def build(self, route: Mapping[str, str], default: EngineFiles | None) -> Build[EngineFiles] | Failure:
        measurer = self._measurer
        name = str(Route(route)) or "the default"
        measurer.progress.begin(f"Building {name}")
        folder = measurer.work / f"build{self._next_job()}"
        outcome = measurer.run_and_fetch(measurer.trial_job(route, default, self._time_limit), folder)
        result = measurer.trial_result(outcome)
        measurer.progress.say(f"{result.failure or 'built'} in {outcome.seconds:.1f} s: {name}")
        for note in result.notes:
            measurer.progress.note(note)
        if result.failure:
            shutil.rmtree(folder, ignore_errors=True)
            return Failure(result.failure, (result.error or "no reason was given")[:2000])
        assert result.engine and result.identity and result.accuracy and result.timing
        self._longest_seconds = max(self._longest_seconds, outcome.seconds)
        self._slowest_ms = max(self._slowest_ms, result.timing.default_ms * max(1.0, result.timing.ratio))
        engine = folder / result.engine, FileSet(str(folder), outcome.files)
        return Build(engine, result.identity, result.accuracy.overall, result.engine_bytes, result.accuracy.bound)

    def block(self, engine: EngineFiles, against: EngineFiles | None) -> list[Pair]:
        self._measurer.progress.begin("Timing")
        self._measurer.pace()
        pairs = pairs_per_block(self._effort, self._measurer.reading_ms(self._slowest_ms))
        result = self._measurer.block(
            engine, against, pairs, self._time_limit, mixes=[self._mix], seed=self._next_job()
        )
        if result.error:
            raise EngineError(result.error[:2000])
        return list(result.pairs[0])

    def discard(self, engine: EngineFiles) -> None:
        shutil.rmtree(Path(engine[1].folder), ignore_errors=True)

    @property
    def _time_limit(self) -> float | None:
        if self._longest_seconds:
            return self._measurer.time_limit(max(self._longest_seconds, self._recorded_seconds or 0.0))
        return self._measurer.time_limit(self._recorded_seconds, MIN_FIRST_TIME_LIMIT)

    def _next_job(self) -> int:
        self._jobs += 1
        return self._jobs
