"""The one service through which sweeps and checks measure: it words each job, names its files and reads the answer."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

from routes import Knobs
from tuner.backends.families import PRECISION
from tuner.core.plain import Plain, to_plain
from tuner.core.progress import Progress
from tuner.core.shapes import parse_shapes
from tuner.core.tensors import TensorSpec
from tuner.execution.local import LocalExecutor
from tuner.execution.protocol import Executor, FileSet, Job, Outcome
from tuner.measure import fingerprint
from tuner.measure.file_watch import FileWatch
from tuner.measure.job_queue import JobQueue, answer_of
from tuner.measure.layers import LayerChange
from tuner.measure.messages import (
    FIRST_TIME_LIMIT,
    BlockRequest,
    BlockResult,
    EngineRun,
    ExportRequest,
    JobInputs,
    KnobListing,
    Mix,
    Prepared,
    ProfileRequest,
    RunRequest,
    Setup,
    TrialRequest,
    TrialResult,
    was_killed,
)
from tuner.measure.options import MeasureOptions, input_paths
from tuner.measure.timing.conditions import Conditions, widest
from tuner.measure.timing.cpu_load import CpuUse, busy_share

S = TypeVar("S", bound=MeasureOptions)
EngineFiles = tuple[Path, FileSet]
"""An engine's own file, and all the files that go with it."""

_PRELOAD = ("tuner.measure.jobs.trial", "tuner.measure.jobs.block")
_SHARED_GPU = "Another process was using the GPU, which disturbs timings and the choice of kernels. See nvidia-smi."
MIN_TIME_LIMIT, TIME_LIMIT_FACTOR = 60.0, 10


@contextmanager
def open_measurer(settings: S, work: Path, progress: Progress, deadline: float = math.inf) -> Iterator["Measurer[S]"]:
    """`settings.backend` is no longer auto, and `work` is an empty folder that the service may fill."""
    with ExitStack() as stack:
        measurer = Measurer(settings, stack.enter_context(closing(LocalExecutor(work, progress.note))), work, progress)
        measurer.deadline = deadline
        measurer.survey()
        if (settings.devices or settings.scheduler) and not settings.dry_run:
            from tuner.execution.cluster.opening import ClusterRequest, open_cluster

            measurer.executor.close()
            inputs = {str(path) for paths in input_paths(settings).values() for path in paths}
            request = ClusterRequest(settings.devices, settings.scheduler, inputs, settings.verbose)
            measurer.executor = stack.enter_context(closing(open_cluster(request, work, progress)))
        yield measurer


class Measurer(JobQueue, Generic[S]):
    """Prepares, builds and times through an executor."""

    prepared: Prepared
    knobs: Knobs
    _shared: JobInputs

    def __init__(self, settings: S, executor: Executor, work: Path, progress: Progress) -> None:
        super().__init__(executor, progress)
        self.settings, self.work = settings, work
        self.files: dict[str, FileSet] = {}
        self._trial_files: dict[str, FileSet] = {}
        self._watch = FileWatch()
        self._has_required = False
        self._next_round_at = 0.0
        self._cpu_use: list[CpuUse] = []
        self.conditions: Conditions | None = None
        """During the blocks so far."""

    @property
    def mix(self) -> Mix:
        return self._shared.mix

    def time_only(self, sample: int) -> None:
        """In place of the mix, to go on with figures that were taken on that sample alone, and built for it."""
        plan, used = self._shared.plan, self.settings.use_profile
        profiles, shapes = list(plan.profiles), plan.samples[sample].shapes
        any_sizes = [TensorSpec(name, "int64", None, is_shape=True) for name in profiles[used]]
        opt = parse_shapes(shapes, "--optShapes", any_sizes)
        profiles[used] = {name: replace(bounds, opt=opt[name]) for name, bounds in profiles[used].items()}
        plan = replace(plan, timed=sample, profiles=tuple(profiles), mix=((sample, 1.0),))
        self._shared = replace(self._shared, plan=plan, mix=plan.mix)
        self.progress.note(f"As for the stored figures, only {shapes} is timed, and --optShapes is that instead.")

    def build_as_for(self, expression: str) -> None:
        """Send the compiler all of each route, defaults included, as where the user gave this expression."""
        setup = self._shared.setup
        settings = setup.settings | {"tune_build_routes": expression}
        self._shared = replace(self._shared, setup=replace(setup, settings=settings))

    def sample_ms(self, figure_ms: float) -> float:
        """About how long one sample takes, of an engine that is timed at this figure."""
        return figure_ms * self.settings.goal.runs(len(self.mix), self.settings.streams)

    @property
    def load(self) -> float | None:
        """The share of the device that other programs took during the blocks so far, if it is enough to mislead."""
        return busy_share(self._cpu_use) if self.settings.traits.on_cpu else None

    def time_limit(self, usual_seconds: float | None, minimum: float = 0) -> float | None:
        """For one job, given what a trial has been seen to take."""
        if (chosen := self.settings.trial_time_out) is not None:
            return chosen if math.isfinite(chosen) else None
        if usual_seconds is None:
            return FIRST_TIME_LIMIT
        # The first route was timed alone, so its trial says nothing of how long paired timing takes.
        timing = self.settings.duration + self.settings.warm_up / 1000
        return max(minimum, MIN_TIME_LIMIT, TIME_LIMIT_FACTOR * (usual_seconds + timing))

    def pace(self) -> None:
        """Keep an engine's blocks apart, so that one bad moment of the machine's cannot touch them all."""
        time.sleep(max(0.0, min(self._next_round_at, self.deadline) - time.monotonic()))
        self._next_round_at = time.monotonic() + self.settings.duration

    def survey(self) -> None:
        """Hash the user's files."""
        if not input_paths(self.settings):
            return
        self.progress.begin("Reading the files")
        job = self._job("survey:run", self.settings, {})
        self.files = answer_of(self.run(job), dict[str, FileSet])
        read_by_trials = input_paths(
            replace(self.settings, load_inputs=(), load_ref_outputs=(), load_labels=())
        ).values()
        self._trial_files = {str(path): self.files[str(path)] for paths in read_by_trials for path in paths}
        self._watch = FileWatch(self._trial_files.values())

    def list_knobs(self) -> KnobListing:
        self.progress.begin("Listing the knobs")
        return answer_of(self.run(self._job("prepare:list_knobs", self._setup(), self.files)), KnobListing)

    def require(self, known: fingerprint.Fingerprint) -> None:
        """Use only workers that are like the sweep's own."""
        prefix = "environment variable "
        expected = {
            "version": known.get("back end version"),
            "device": known.get("device"),
            "environment": {name.removeprefix(prefix): text for name, text in known.items() if name.startswith(prefix)},
        }
        self._require(expected)

    def prepare(self, named: Iterable[str] = ()) -> None:
        """`named` are the knobs of stored routes. Some precision regions are knobs only once they are named."""
        self.progress.begin("Preparing samples, references and knobs")
        if not self._has_required:
            self._require({})  # a broken or odd worker must not be the one that defines the sweep
        folder, name = self.work / "prepared", "existing:prepare" if self.settings.load_engine else "prepare:run"
        outcome = self.run_and_fetch(self._job(name, self._setup(named), self.files), folder)
        self.prepared = answer_of(outcome, Prepared)
        self.knobs = listed_knobs(self.prepared.offer)
        self.require(self.fingerprint())
        self._trial_files[str(folder)] = FileSet(str(folder), outcome.files)
        self._shared = JobInputs(self._trial_setup(), self.prepared.plan, str(folder), self.prepared.plan.mix)
        for note in self.prepared.notes:
            self.progress.note(note)

    def fingerprint(self) -> fingerprint.Fingerprint:
        files = fingerprint.of_files(self.settings, self.files)
        return files | fingerprint.of_platform(self.prepared.platform, self.knobs)

    def trial_job(
        self,
        route: Mapping[str, str],
        against: EngineFiles | None,
        time_limit: float | None,
        known: str = "",
        usual_ms: float | None = None,
        seed: int = 0,
        by_part: bool = False,
    ) -> Job:
        request = TrialRequest(
            self._shared, dict(route), str(against[0]) if against else None, known, usual_ms, seed, by_part
        )
        return self._controlled(self._job("trial:run", request, self._with(against), time_limit), against)

    def trial_result(self, outcome: Outcome) -> TrialResult:
        """Raises TunerError for a failure that is not the route's."""
        self._watch.check()
        if outcome.state in ("crashed", "timed-out"):
            return TrialResult(outcome.state, outcome.error)
        result = answer_of(outcome, TrialResult)
        if result.conditions and result.conditions.other_processes:
            return replace(result, notes=(*result.notes, _SHARED_GPU))
        return result

    def block(
        self,
        engine: EngineFiles,
        against: EngineFiles | None,
        pairs: int,
        time_limit: float | None,
        *,
        mixes: Sequence[Mix] = (),
        check: bool = False,
        seed: int = 0,
        turn_seconds: float | None = None,
    ) -> BlockResult:
        """Time an engine afresh, on the search's mix unless others are given."""
        other = str(against[0]) if against else None
        timed = tuple(mixes or [self.mix])
        request = BlockRequest(self._shared, str(engine[0]), other, pairs, timed, check, seed, turn_seconds)
        job = self._job("block:run", request, self._with(engine, against), time_limit)
        outcome = self.run(self._controlled(job, against))
        self.executor.discard(outcome)
        if outcome.state in ("crashed", "timed-out"):
            is_short = outcome.state == "timed-out" or "out of memory" in (outcome.error or "")
            return BlockResult(outcome.error, was_stopped=is_short or was_killed(outcome.error))
        result = answer_of(outcome, BlockResult)
        self._cpu_use.append(result.cpu_use)
        self.conditions = widest(self.conditions, result.conditions)
        return result

    def compare_layers(
        self, default: EngineFiles, winner: EngineFiles, time_limit: float | None
    ) -> tuple[LayerChange, ...]:
        """Raises TunerError where the back end cannot profile them."""
        request = ProfileRequest(self._shared, str(default[0]), str(winner[0]))
        outcome = self.run(self._job("profile:run", request, self._with(default, winner), time_limit))
        self.executor.discard(outcome)
        return answer_of(outcome, tuple[LayerChange, ...])

    def run_alone(
        self, engine: EngineFiles, time_limit: float | None, *, layers: bool, outputs: bool, raw_tensors: bool
    ) -> tuple[EngineRun, FileSet]:
        request, folder = RunRequest(self._shared, str(engine[0]), layers, outputs, raw_tensors), self.work / "run"
        outcome = self.run_and_fetch(self._job("engine_run:run", request, self._with(engine), time_limit), folder)
        return answer_of(outcome, EngineRun), FileSet(str(folder), outcome.files)

    def export(self, route: Mapping[str, str]) -> EngineFiles:
        """The ONNX model that a route is built from."""
        self._watch.check()
        folder = self.work / "export"
        job = self._job("export:run", ExportRequest(self._shared, dict(route)), self._trial_files)
        outcome = self.run_and_fetch(job, folder)
        if name := answer_of(outcome, str):
            return folder / name, FileSet(str(folder), outcome.files)
        assert self.settings.model
        return self.settings.model, self.files[str(self.settings.model)]

    def _require(self, expected: Plain) -> None:
        self.executor.require(self._job("prepare:describe", self._trial_setup(), self._trial_files), expected)
        self._has_required = True

    def _controlled(self, job: Job, against: EngineFiles | None) -> Job:
        """A failure counts against a route only on a worker where the default's engine still runs."""
        if against is None:
            return job
        request = BlockRequest(self._shared, str(against[0]), None, 1, (self.mix,))
        return replace(job, control=self._job("block:run", request, self._with(against), job.time_limit))

    def _setup(self, named: Iterable[str] = ()) -> Setup:
        settings = self.settings
        if terms := [f"{name}=*" for name in named if name.startswith(PRECISION)]:
            settings = replace(settings, tune_build_routes="\n".join([settings.expression, *terms]))
        ends_at = time.time() + self.deadline - time.monotonic()
        return Setup(to_plain(settings), settings.traits.factory, ends_at)

    def _trial_setup(self) -> Setup:
        # Preparation has turned the sample files, which may be thousands, into its own.
        settings = replace(self.settings, load_inputs=(), load_ref_outputs=(), load_labels=())
        return Setup(to_plain(settings), settings.traits.factory)

    def _with(self, *engines: EngineFiles | None) -> dict[str, FileSet]:
        return self._trial_files | {str(engine[0]): engine[1] for engine in engines if engine}

    def _job(self, name: str, request: object, inputs: dict[str, FileSet], time_limit: float | None = None) -> Job:
        preload = () if self.settings.dry_run else (*_PRELOAD, *self.settings.traits.preload)
        function, verbose = f"tuner.measure.jobs.{name}", self.settings.verbose
        job = Job(function, to_plain(request), dict(inputs), time_limit, preload, verbose)
        if self.settings.dry_run or name in ("survey:run", "prepare:list_knobs"):
            return job
        return replace(job, device="cpu" if self.settings.traits.on_cpu else f"gpu:{self.settings.device or 0}")


def listed_knobs(offer: KnobListing) -> Knobs:
    return Knobs.from_json(offer.knobs) if '"option"' in offer.knobs else Knobs()
