"""The one service through which sweeps and checks measure: it words each job, names its files and reads the answer."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

from routes import Knobs
from tuner.backends.protocol import Platform
from tuner.core.errors import OutOfTimeError
from tuner.core.plain import Plain, to_plain
from tuner.core.progress import Progress
from tuner.data.accuracy.defaults import with_default_losses
from tuner.data.accuracy.gate import Gate
from tuner.execution.local import LocalExecutor
from tuner.execution.protocol import Executor, FileSet, Job, Outcome
from tuner.measure import fingerprint
from tuner.measure.file_watch import FileWatch
from tuner.measure.job_queue import JobQueue, answer_of
from tuner.measure.kept_preparation import KeptPreparation, Prepared, settings_key
from tuner.measure.layers import LayerChange
from tuner.measure.messages import (
    FIRST_TIME_LIMIT,
    BlockRequest,
    BlockResult,
    EngineRun,
    ExportRequest,
    HintsRequest,
    JobInputs,
    Mix,
    PrepareRequest,
    ProfileRequest,
    RunRequest,
    Setup,
    TrialRequest,
    TrialResult,
    was_killed,
)
from tuner.measure.options import MeasureOptions, input_paths, recorded_models
from tuner.measure.probe import Probe
from tuner.measure.timing.conditions import Conditions, widest
from tuner.measure.timing.cpu_load import CpuUse, busy_share
from tuner.measure.timing.pairing import TimingEffort
from tuner.precision.region import Region
from tuner.subject.kinds import kind_of
from tuner.subject.protocol import Hinted, Preparation, SubjectKnobs
from tuner.subject.recorded.pace import Pace

S = TypeVar("S", bound=MeasureOptions)
EngineFiles = tuple[Path, FileSet]
"""An engine's own file, and all the files that go with it."""

TIME_LIMIT_FACTOR = 10
"""A job that takes this many times as long as the default's trial counts as hung. Slow builds differ by a few times."""
MIN_TIME_LIMIT = 60.0
"""In seconds. The time of a shorter trial is mostly start-up, which a busy machine can stretch far more than that."""
_HINT_JOB_SECONDS = 5.0
"""A kill loses no more than this of the hints, and starting a job costs a few percent of it."""
_PROBE_SECONDS = 60.0
"""A dry run that takes longer is no longer a quick look."""
_STEP_ENDS_EARLIER = 1.0
"""In seconds. A worker stops a step just before the deadline, so that it can say which."""

_PRELOAD = ("tuner.measure.jobs.trial", "tuner.measure.jobs.block")
_JOBS_WITHOUT_DEVICE = ("survey:run", "prepare:list_knobs")
_FAILED_STATES = ("crashed", "timed-out")
_SHARED_GPU = "Another process was using the GPU, which disturbs timings and the choice of kernels. See nvidia-smi."


@contextmanager
def open_measurer(settings: S, work: Path, progress: Progress, deadline: float = math.inf) -> Iterator["Measurer[S]"]:
    """`settings.backend` is no longer auto, and `work` is an empty folder that the service may fill."""
    with ExitStack() as stack:
        local = stack.enter_context(closing(LocalExecutor(work, progress.note)))
        measurer = Measurer(settings, local, work, progress)
        measurer.deadline = deadline
        measurer.survey()
        if (settings.devices or settings.scheduler) and not settings.dry_run:
            local.close()
            measurer.executor = stack.enter_context(closing(_open_cluster(settings, work, progress)))
        yield measurer


def _open_cluster(settings: MeasureOptions, work: Path, progress: Progress) -> Executor:
    from tuner.execution.cluster.entry import open_cluster
    from tuner.execution.cluster.request import ClusterRequest

    inputs = set(_input_names(settings))
    request = ClusterRequest(settings.devices, settings.scheduler, inputs, settings.verbose)
    return open_cluster(request, work, progress)


class Measurer(JobQueue, Generic[S]):
    """Prepares, builds and times through an executor."""

    prepared: Preparation
    knobs: Knobs
    _shared: JobInputs

    def __init__(self, settings: S, executor: Executor, work: Path, progress: Progress) -> None:
        super().__init__(executor, progress)
        self.settings = settings
        self.work = work
        self.files: dict[str, FileSet] = {}
        """The user's files, by the path that names them."""
        self.conditions: Conditions | None = None
        """During the blocks so far."""
        self.kept: KeptPreparation | None = None
        """Where preparing is to outlast this run."""
        self._recorded_models = tuple(model for model in recorded_models(settings) if model.is_called)
        self._trial_files: dict[str, FileSet] = {}
        self._watch = FileWatch()
        self._has_required = False
        self._next_round_at = 0.0
        self._effort: TimingEffort | None = None
        self._cpu_use: list[CpuUse] = []

    @property
    def mix(self) -> Mix:
        return self._shared.mix

    @property
    def effort(self) -> TimingEffort:
        return self._effort or self.settings.effort

    def fit(self, effort: TimingEffort, mix: Mix) -> None:
        """From now on, time engines with this effort and on these samples, in place of the usual ones."""
        self._effort = effort
        self._shared = replace(self._shared, setup=self._trial_setup(), mix=mix)

    def reading_ms(self, figure_ms: float) -> float:
        """About how long one reading takes, of an engine that is timed at this figure."""
        return figure_ms * self.settings.goal.runs(len(self.mix), self.settings.streams)

    @property
    def load(self) -> float | None:
        """The share of the device that other programs took during the blocks so far, if it is enough to mislead."""
        if not self.settings.traits.on_cpu:
            return None
        return busy_share(self._cpu_use)

    def time_limit(self, usual_seconds: float | None, minimum: float = 0) -> float | None:
        """For one job, given what a trial has been seen to take."""
        chosen = self.settings.trial_time_out
        if chosen == math.inf:
            return None
        if chosen is not None:
            return chosen
        if usual_seconds is None:
            return FIRST_TIME_LIMIT
        # The first route was timed alone, so its trial says nothing of how long paired timing takes.
        timing_seconds = self.settings.duration + self.settings.warm_up / 1000
        return max(minimum, MIN_TIME_LIMIT, TIME_LIMIT_FACTOR * (usual_seconds + timing_seconds))

    def pace(self) -> None:
        """Keep an engine's blocks apart, so that one bad moment of the machine's cannot touch them all."""
        wake_at = min(self._next_round_at, self.deadline)
        time.sleep(max(0.0, wake_at - time.monotonic()))
        self._next_round_at = time.monotonic() + self.effort.seconds

    def survey(self) -> None:
        """Hash the user's files."""
        if not input_paths(self.settings):
            return
        self.progress.begin("Reading the files")
        job = self._job("survey:run", self.settings, {})
        self.files = answer_of(self.run(job), dict[str, FileSet])
        self._trial_files = {name: self.files[name] for name in _input_names(self._trial_settings())}
        self._watch = FileWatch(self._trial_files.values())

    def list_knobs(self) -> SubjectKnobs:
        self.progress.begin("Listing the knobs")
        job = self._job("prepare:list_knobs", self._setup(), self.files)
        return answer_of(self.run(job), SubjectKnobs)

    def probe(self) -> Probe | None:
        """For a dry run. None where the model cannot be run, or not soon: the sweep itself will say why."""
        self.progress.begin("Running the model once")
        limit = min(self.settings.trial_time_out or math.inf, _PROBE_SECONDS)
        outcome = self.run(self._job("probe:run", self._setup(), self.files, limit))
        if outcome.state != "done" or outcome.result is None:
            return None
        return answer_of(outcome, Probe)

    def require(self, known: fingerprint.Fingerprint) -> None:
        """Use only workers that are like the sweep's own."""
        self._require(fingerprint.platform_in(known))

    def prepare(self, stored_knobs: Iterable[str] = ()) -> None:
        """`stored_knobs` are those of stored routes. Some precision regions are knobs only once they are named.

        From here on, `settings` holds the losses that suit the outputs, where a search of precisions was given none.
        """
        self.progress.begin("Preparing samples, references and knobs")
        if not self._has_required:
            self._require({})  # a broken or odd worker must not be the one that defines the sweep
        folder = self.kept.files if self.kept else self.work / "prepared"
        knobs = tuple(stored_knobs)
        asked_under = settings_key(self.settings)
        whole = self._kept_preparation(knobs) or self._new_preparation(knobs, folder)
        self.prepared = whole.preparation
        self.settings = with_default_losses(self.settings, self.prepared.plan.layout.kinds)
        if self.prepared.plan.held_out:  # stored with the sweep, so that no later ε moves a sample to the other side
            self.settings = replace(self.settings, held_out_samples=self.prepared.plan.held_out.count)
        if self.kept and not whole.settings:
            self.kept.save(replace(whole, settings=(asked_under, settings_key(self.settings))))
        self.knobs = self.prepared.knob_list.parse()
        self.require(self.fingerprint())
        self._trial_files[str(folder)] = FileSet(str(folder), whole.hashes)
        self._shared = JobInputs(self._trial_setup(), self.prepared.plan, str(folder), self.prepared.plan.mix)
        for note in self.prepared.notes:
            self.progress.note(note)

    def _kept_preparation(self, stored_knobs: tuple[str, ...]) -> Prepared | None:
        if self.kept is None:
            return None
        self.kept.use_for(fingerprint.of_files(self.settings, self.files))
        whole = self.kept.load(self.settings, stored_knobs)
        if whole is None or whole.preparation.platform != self._platform():
            self.kept.forget_whole()
            return None
        self.progress.say("Using the samples, references and hints that an earlier run prepared.")
        return whole

    def _new_preparation(self, stored_knobs: tuple[str, ...], folder: Path) -> Prepared:
        request = PrepareRequest(self._setup(), stored_knobs)
        if self.kept and isinstance(self.executor, LocalExecutor):
            request = replace(request, kept_runs=str(self.kept.runs))
        outcome = self.run_and_fetch(self._job("prepare:run", request, self.files), folder)
        if outcome.state == "timed-out" and self.deadline - time.monotonic() < _STEP_ENDS_EARLIER:
            raise OutOfTimeError(
                f"--tuningTimeOut ran out while preparing: a worker {outcome.error}. "
                "Use --continue, with a longer limit if you can."
            )
        return Prepared(answer_of(outcome, Preparation), outcome.files, stored_knobs)

    def _platform(self) -> Platform:
        outcome = self.run(self._job("prepare:describe", self._trial_setup(), self._trial_files))
        self.executor.discard(outcome)
        return answer_of(outcome, Platform)

    def measure_hints(self, seconds: float = math.inf, formats: Sequence[str] | None = None) -> bool:
        """Add losses to the regions in `prepared` for about so long, while no job is out. True once none is missing.

        `formats` are those that matter, most promising first.
        """
        ends = time.monotonic() + seconds
        while self._searched_regions():
            seconds_left = ends - time.monotonic()
            if seconds_left <= 0:
                return False
            self.progress.begin("Measuring what each region loses")
            hinted = self._more_hints(min(seconds_left, _HINT_JOB_SECONDS), formats)
            if hinted is None:
                break
            measured = {region.name: region for region in hinted.regions}
            regions = tuple(measured.get(region.name, region) for region in self.prepared.regions)
            self.prepared = replace(self.prepared, regions=regions)
            if self.kept:
                self.kept.update(self.prepared)
            if hinted.is_complete:
                break
        return True

    def _searched_regions(self) -> tuple[Region, ...]:
        searched = self.prepared.knob_list.searched
        return tuple(region for region in self.prepared.regions if region.name in searched)

    def _more_hints(self, seconds: float, formats: Sequence[str] | None) -> Hinted | None:
        """None where the job failed, as the search can do without."""
        wanted = None if formats is None else tuple(formats)
        request = HintsRequest(self._shared, self._searched_regions(), wanted, seconds)
        outcome = self.run(self._job("prepare:hints", request, self._trial_files))
        self.executor.discard(outcome)
        if outcome.state in _FAILED_STATES:
            self.progress.say(f"The search goes on without further hints, as a worker {outcome.error}.")
            return None
        return answer_of(outcome, Hinted)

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
        with_profile: bool = False,
        stops_at: Gate | None = None,
        only: Sequence[int] = (),
        to_beat: float | None = None,
    ) -> Job:
        shared = replace(self._shared, plan=replace(self._shared.plan, stops_at=stops_at, only=tuple(only)))
        request = TrialRequest(shared, dict(route), _path_of(against), known, usual_ms, seed, with_profile, to_beat)
        job = self._job("trial:run", request, self._files_with(against), time_limit)
        return self._with_control(job, against)

    def trial_result(self, outcome: Outcome) -> TrialResult:
        """Raises TunerError for a failure that is not the route's."""
        self._watch.check()
        if outcome.state in _FAILED_STATES:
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
        others: Sequence[EngineFiles] = (),
        all_fit: bool = False,
        check: bool = False,
        only: Sequence[int] = (),
        seed: int = 0,
        turn_seconds: float | None = None,
        is_heat: bool = False,
    ) -> BlockResult:
        """Time an engine afresh, on the search's mix unless others are given. `only` limits the check's samples.

        In a heat, `against` is one more finalist, and so cannot show that a worker is sound.
        """
        timed = tuple(mixes or [self.mix])
        shared = replace(self._shared, plan=replace(self._shared.plan, only=tuple(only)))
        request = BlockRequest(shared, str(engine[0]), _path_of(against), pairs, timed, check, seed, turn_seconds)
        request = replace(request, others=tuple(str(path) for path, _ in others), all_fit=all_fit, quickly=is_heat)
        job = self._job("block:run", request, self._files_with(engine, against, *others), time_limit)
        outcome = self.run(job if is_heat else self._with_control(job, against))
        self.executor.discard(outcome)
        if outcome.state in _FAILED_STATES:
            return BlockResult(outcome.error, was_stopped=_was_stopped(outcome))
        result = answer_of(outcome, BlockResult)
        self._cpu_use.append(result.cpu_use)
        self.conditions = widest(self.conditions, result.conditions)
        return result

    def compare_layers(
        self, default: EngineFiles, winner: EngineFiles, time_limit: float | None
    ) -> tuple[LayerChange, ...]:
        """Raises TunerError where the back end cannot profile them."""
        request = ProfileRequest(self._shared, str(default[0]), str(winner[0]))
        outcome = self.run(self._job("profile:run", request, self._files_with(default, winner), time_limit))
        self.executor.discard(outcome)
        return answer_of(outcome, tuple[LayerChange, ...])

    def paces(self, default: EngineFiles, winner: EngineFiles, time_limit: float | None) -> tuple[Pace, ...]:
        """Of a recorded decoder: the winner's, then any other default's. Raises TunerError."""
        request = ProfileRequest(self._shared, str(default[0]), str(winner[0]))
        outcome = self.run(self._job("pace:run", request, self._files_with(default, winner), time_limit))
        self.executor.discard(outcome)
        return answer_of(outcome, tuple[Pace, ...])

    def run_alone(
        self, engine: EngineFiles, time_limit: float | None, *, layers: bool, outputs: bool, raw_tensors: bool
    ) -> tuple[EngineRun, FileSet]:
        folder = self.work / "run"
        request = RunRequest(self._shared, str(engine[0]), layers, outputs, raw_tensors)
        job = self._job("engine_run:run", request, self._files_with(engine), time_limit)
        outcome = self.run_and_fetch(job, folder)
        return answer_of(outcome, EngineRun), FileSet(str(folder), outcome.files)

    def export(self, route: Mapping[str, str]) -> EngineFiles:
        """The ONNX model that a route is built from."""
        self._watch.check()
        folder = self.work / "export"
        job = self._job("export:run", ExportRequest(self._shared, dict(route)), self._trial_files)
        outcome = self.run_and_fetch(job, folder)
        name = answer_of(outcome, str)
        if name:
            return folder / name, FileSet(str(folder), outcome.files)
        [unchanged] = input_paths(self.settings)["model"]
        return unchanged, self.files[str(unchanged)]

    def _require(self, expected: Plain) -> None:
        probe = self._job("prepare:describe", self._trial_setup(), self._trial_files)
        self.executor.require(probe, expected)
        self._has_required = True

    def _with_control(self, job: Job, default: EngineFiles | None) -> Job:
        """A failure counts against a route only on a worker where the default's engine still runs."""
        if default is None:
            return job
        request = BlockRequest(self._shared, str(default[0]), against=None, pairs=1, mixes=(self.mix,))
        control = self._job("block:run", request, self._files_with(default), job.time_limit)
        return replace(job, control=control)

    def _setup(self) -> Setup:
        ends_at = time.time() + self.deadline - time.monotonic()
        return replace(self._trial_setup(), settings=to_plain(self.settings), ends_at=ends_at)

    def _trial_setup(self) -> Setup:
        setup = Setup(to_plain(self._trial_settings()), self.settings.traits.factory)
        kind = kind_of(self.settings)
        if kind is None:
            return setup
        return replace(setup, subject=kind.factory, recorded_models=self._recorded_models)

    def _trial_settings(self) -> S:
        # Preparation has turned the sample files, which may be thousands, into its own.
        settings = replace(self.settings, load_inputs=(), load_ref_outputs=(), load_labels=())
        effort = self._effort
        if effort is None:
            return settings
        iterations = int(effort.pairs / settings.goal.pair_share)
        return replace(settings, warm_up=effort.warm_up_ms, iterations=iterations, duration=effort.seconds)

    def _files_with(self, *engines: EngineFiles | None) -> dict[str, FileSet]:
        """What every trial reads, and these engines."""
        files = dict(self._trial_files)
        for engine in engines:
            if engine:
                path, together = engine
                files[str(path)] = together
        return files

    def _job(self, name: str, request: object, inputs: dict[str, FileSet], time_limit: float | None = None) -> Job:
        function = f"tuner.measure.jobs.{name}"
        job = Job(function, to_plain(request), dict(inputs), time_limit, verbose=self.settings.verbose)
        if self.settings.dry_run:
            return job
        job = replace(job, preload=self._preload())
        if name in _JOBS_WITHOUT_DEVICE:
            return job
        if self.settings.traits.on_cpu:
            return replace(job, device="cpu")
        return replace(job, device=f"gpu:{self.settings.device or 0}")

    def _preload(self) -> tuple[str, ...]:
        """The modules that the fork server imports once for all jobs."""
        modules = [*_PRELOAD, *self.settings.traits.preload]
        if self.settings.accuracy_confidence and (self.settings.tune_precision or self.settings.held_out_samples):
            modules.append("scipy.special")  # for each trial's bound
        kind = kind_of(self.settings)
        if kind:
            modules.append(kind.module)
        return tuple(modules)


def _input_names(settings: MeasureOptions) -> Iterator[str]:
    for paths in input_paths(settings).values():
        yield from map(str, paths)
    for model in recorded_models(settings):
        if model.is_called:
            yield str(model.file)


def _path_of(engine: EngineFiles | None) -> str | None:
    if engine is None:
        return None
    return str(engine[0])


def _was_stopped(outcome: Outcome) -> bool:
    if outcome.state == "timed-out":
        return True
    return "out of memory" in str(outcome.error) or was_killed(outcome.error)
