"""Builds and timings for a check, each in a worker."""

import math
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from routes.route import Route
from tuner.check.examination import Build, Failure
from tuner.errors import EngineError
from tuner.jobs.messages import effort_of
from tuner.sweep.lab import Engine, Lab
from tuner.sweep.trials import FIRST_TIME_LIMIT, LEAST_TIME_LIMIT, TIME_LIMIT_FACTOR
from tuner.timing.confirm import pairs_per_block
from tuner.timing.cpu_load import CpuUse
from tuner.timing.estimate import Pair
from tuner.workers.protocol import FileSet

LEAST_FIRST_TIME_LIMIT = 600.0
"""The recorded trial may have run on a far quicker machine."""


class LabWorkshop:
    def __init__(self, lab: Lab, recorded_seconds: float | None) -> None:
        self._lab, self._effort = lab, effort_of(lab.settings)
        self._recorded_seconds = recorded_seconds
        self._longest_seconds = 0.0
        self._slowest_ms = 0.0
        self._jobs = 0
        self._next_block_at = 0.0
        self.cpu_use: list[CpuUse] = []

    def build(self, route: Mapping[str, str], default: Engine | None) -> Build[Engine] | Failure:
        lab, name = self._lab, str(Route(route)) or "the default"
        lab.progress.begin(f"Building {name}")
        folder = lab.work / f"build{self._next_job()}"
        outcome = lab.run_and_fetch(lab.trial_job(route, default, self._time_limit), folder)
        result = lab.trial_result(outcome)
        lab.progress.say(f"{result.failure or 'built'} in {outcome.seconds:.1f} s: {name}")
        for note in result.notes:
            lab.progress.note(note)
        if result.failure:
            shutil.rmtree(folder, ignore_errors=True)
            return Failure(result.failure, (result.error or "no reason was given")[:2000])
        assert result.engine and result.identity and result.accuracy and result.timing
        self._longest_seconds = max(self._longest_seconds, outcome.seconds)
        self._slowest_ms = max(self._slowest_ms, result.timing.default_ms * max(1.0, result.timing.ratio))
        engine = folder / result.engine, FileSet(str(folder), outcome.files)
        return Build(engine, result.identity, result.accuracy.overall)

    def block(self, engine: Engine, against: Engine | None) -> list[Pair]:
        self._lab.progress.begin("Timing")
        # As in a sweep, blocks lie apart, so that one bad moment of the machine's cannot touch them all.
        time.sleep(max(0.0, self._next_block_at - time.monotonic()))
        self._next_block_at = time.monotonic() + self._effort.seconds
        pairs = pairs_per_block(self._effort, self._slowest_ms)
        result = self._lab.block(engine, against, pairs, self._time_limit, seed=self._next_job())
        if result.error:
            raise EngineError(result.error[:2000])
        self.cpu_use.append(result.cpu_use)
        return list(result.pairs[0])

    def discard(self, engine: Engine) -> None:
        shutil.rmtree(Path(engine[1].folder), ignore_errors=True)

    @property
    def _time_limit(self) -> float | None:
        chosen = self._lab.settings.trial_time_out
        if chosen is not None:
            return chosen if math.isfinite(chosen) else None
        if not self._longest_seconds and self._recorded_seconds is None:
            return FIRST_TIME_LIMIT
        usual = max(self._longest_seconds, self._recorded_seconds or 0.0)
        timing = self._effort.seconds + self._effort.warm_up_ms / 1000
        least = LEAST_TIME_LIMIT if self._longest_seconds else LEAST_FIRST_TIME_LIMIT
        return max(least, TIME_LIMIT_FACTOR * (usual + timing))

    def _next_job(self) -> int:
        self._jobs += 1
        return self._jobs
