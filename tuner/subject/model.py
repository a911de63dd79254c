"""The user's ONNX model, whose own knobs are its precision regions."""

import gc
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from routes.expression import read_terms
from tuner.backends.reference import reference_runner
from tuner.core.errors import EngineError, TunerError
from tuner.core.memory import release_freed
from tuner.core.pace import Pace
from tuner.core.tensors import Runner, Tensors
from tuner.data.accuracy.gate import make_gate
from tuner.data.accuracy.result import Accuracy
from tuner.data.accuracy.rules import refuse_generated
from tuner.data.elements import Array
from tuner.data.options import DataOptions
from tuner.data.samples.plan import SamplePlan
from tuner.data.samples.split import hold_out
from tuner.graph.ir_model import beginning
from tuner.graph.model import read_without_weights
from tuner.graph.noise import fix_noise
from tuner.graph.onnx_files import all_nodes, name_nodes
from tuner.precision.calibrated_model import Target
from tuner.precision.conversion import write_for_hint, write_model
from tuner.precision.coverage import time_notes
from tuner.precision.region import Region
from tuner.precision.request import PrecisionRequest
from tuner.precision.sensitivity import Judge, Sensitivity
from tuner.precision.space import PrecisionKnobs, PrecisionSpace, typical_first
from tuner.subject.protocol import Hinted, Preparation, SubjectKnobs
from tuner.subject.sections import partition, shares_by_section, with_original_nodes
from tuner.subject.single_graph import SingleGraph

MAX_DRY_RUN_NODES = 2000
"""A dry run converts only so many, which show which of the compiler's knobs conversion brings in."""
_SPLITTING_SHARE = 0.1
"""Of the time that the sweep has left. Regions are split before the first build, which waits for it."""
_JUDGED_SAMPLES = 3
"""A hint need only rank the regions, and each one costs a run of every such sample."""
_PROFILED_RUNS = 5
_GENERATED_DATA = "Precision is being set on generated data, which says little of real data. Give --loadInputs."


class Model(SingleGraph):
    """An ONNX file. A route's graph is that file with some regions converted."""

    scope = ""
    """Follows `-precision:` in the name of each region, where several models are tuned together."""

    @property
    def _file(self) -> Path:
        assert self.settings.model
        return self.settings.model

    @property
    def _precision_folder(self) -> Path:
        return self.workspace.prepared / "precision"

    @property
    def _sections_file(self) -> Path:
        return self.workspace.prepared / "sections.json"

    @property
    def _heavy_nodes_file(self) -> Path:
        return self.workspace.prepared / "heavy_nodes.json"

    def graph(self, route: Mapping[str, str], folder: Path) -> Path:
        traits = self.backend.precision
        return write_model(
            self._file, self._precision_folder, traits, route, folder, self.scope, kept=self.workspace.kept
        )

    def list_knobs(self) -> SubjectKnobs:
        self.refuse_bad_samples(self._file)
        request = precision_request(self.settings, scope=self.scope)
        # `tuner knobs` also asks for the regions, and is content with none.
        precision = self._open_precision(request, must_search=request.search and self.settings.dry_run)
        if precision is None:
            return self._all_knobs([], PrecisionKnobs())
        own = precision.knobs()
        converted = []
        if precision.is_used and precision.has_regions:
            start = beginning(self._file, MAX_DRY_RUN_NODES, self.workspace.new_folder())
            if start != self._file:
                precision = PrecisionSpace(start, self.backend.precision, request)
            converted = precision.uncalibrated_models(self.workspace.new_folder(), self.workspace.new_folder())
        return self._all_knobs(converted, own)

    def prepare(self, stored_knobs: Sequence[str]) -> Preparation:
        self.workspace.begin("starting the back end")
        platform = self.backend.describe()
        self.workspace.begin("reading the model")
        inspection = self.inspect(self._file)
        request = precision_request(self.settings, stored_knobs, self.scope)
        precision = self._open_precision(request, must_search=request.search)
        is_searched = precision is not None and precision.is_searched and bool(inspection.interface.inputs)
        if is_searched:
            refuse_generated(self.settings)
        plan = self.prepare_samples(self._file, inspection)
        plan = hold_out(plan, self.settings, self.samples_folder, searches_precision=is_searched)
        notes = [*inspection.notes, *plan.notes]

        converted = []
        if precision and precision.is_used:
            self.workspace.begin("calibrating")
            self._precision_folder.mkdir()
            seconds = _SPLITTING_SHARE * (self.workspace.ends_at - time.time())
            if plan.layout.caches:  # splitting goes by int8's losses, and a decoder's likely formats are others
                seconds = 0.0
            samples = partial(self._paced_calibration_inputs, plan)
            with ExitStack() as engines:
                precision.prepare(
                    samples, self._precision_folder, self._judge(plan), seconds, self._target(plan, engines)
                )
            converted = precision.typical_models(
                self._precision_folder, self.workspace.new_folder(), self.workspace.kept
            )
            if plan.generated:
                notes.append(_GENERATED_DATA)

        self.workspace.begin("listing the knobs")
        release_freed()
        own = PrecisionKnobs()
        if precision:
            own = precision.knobs()
        knobs = self._all_knobs(converted, own)
        notes += knobs.notes
        section_of = sections_of(self._file, own)
        self._sections_file.write_text(json.dumps(section_of))
        self._heavy_nodes_file.write_text(json.dumps(_heavy_nodes(own, section_of)))
        return Preparation(platform, knobs, plan, inspection.reduced_precision, tuple(notes), tuple(own.regions))

    def measure_hints(
        self, plan: SamplePlan, searched: Sequence[Region], formats: Sequence[str] | None, seconds: float
    ) -> Hinted:
        judge = self._judge(plan)
        if judge is None:
            return Hinted(tuple(searched))
        self.workspace.begin_limited("measuring what each region loses")
        if formats is None:
            formats = typical_first(dict.fromkeys(name for region in searched for name in region.formats))
        sensitivity = Sensitivity(searched, judge)
        is_complete = sensitivity.measure([region.name for region in searched], formats, seconds)
        return Hinted(tuple(sensitivity.regions), is_complete)

    def time_shares(self, engine: Path, plan: SamplePlan) -> dict[str, float]:
        section_of = json.loads(self._sections_file.read_text())
        if len(set(section_of.values())) < 2:
            return {}
        self.workspace.begin("profiling")
        try:
            layers = self.layers(engine, plan, _PROFILED_RUNS)
        except EngineError:  # the search can do with the total
            return {}
        layers = with_original_nodes(layers)
        heavy_nodes = set(json.loads(self._heavy_nodes_file.read_text()))
        if heavy_nodes:
            self.workspace.profile_notes.extend(time_notes(layers, heavy_nodes))
        shares = shares_by_section(layers, section_of)
        return {section: round(share, 5) for section, share in shares.items()}

    def _open_precision(self, request: PrecisionRequest, *, must_search: bool) -> PrecisionSpace | None:
        if not request.may_name_regions:
            return None
        precision = PrecisionSpace(self._file, self.backend.precision, request)
        precision.require_regions(must_search)
        return precision

    def _all_knobs(self, converted: Sequence[Path], own: PrecisionKnobs) -> SubjectKnobs:
        return SubjectKnobs.of(self.backend.knobs([self._file, *converted]), own.knobs, own.searched, own.notes)

    def _target(self, plan: SamplePlan, engines: ExitStack) -> Target:
        if self.backend.precision.is_reference:
            return Target(plan.profiles)

        def open_runner(graph: Path) -> Runner:
            self.workspace.begin("calibrating on the back end")
            try:
                built = self.backend.build(graph, {}, plan.profiles, self.workspace.new_folder())
                return engines.enter_context(closing(self.backend.load(built.engine))).run
            except TunerError as error:
                raise EngineError(str(error)) from None

        return Target(plan.profiles, open_runner)

    def _paced_calibration_inputs(self, plan: SamplePlan) -> Iterator[Tensors]:
        """So that a time limit which ends calibration can say how long it needs."""
        pace = Pace(sum(not sample.held_out for sample in plan.samples))
        try:
            for done, inputs in enumerate(self._calibration_inputs(plan)):
                self.workspace.begin_limited(f"calibrating on the samples{pace.remark(done)}")
                yield inputs
        finally:
            self.workspace.begin("calibrating")

    def _calibration_inputs(self, plan: SamplePlan) -> Iterator[Tensors]:
        for index, sample in enumerate(plan.samples):
            if not sample.held_out:
                yield self.inputs(index)

    def _judge(self, plan: SamplePlan) -> Judge | None:
        """Measures converted models on the first few samples. Only a search has any use for that."""
        first = _samples_to_judge(plan)
        if not (self.settings.tune_precision and first):
            return None
        few = replace(plan, only=tuple(first))

        @cache
        def unconverted() -> Runner:
            return self._reference_runner(self._file, plan)

        def run_unconverted(inputs: Mapping[str, Array]) -> Tensors:
            return unconverted()(inputs)

        def losses(values: Mapping[str, str]) -> Accuracy:
            with TemporaryDirectory(dir=self.workspace.scratch) as folder:
                traits, kept = self.backend.precision, self.workspace.kept
                converted = write_for_hint(self._precision_folder, traits, values, Path(folder), kept)
                gc.collect()  # the graph's nodes refer to each other, and hold its rounded weights
                return self.check(few, self._reference_runner(converted, plan), run_unconverted).overall

        gate = make_gate(self.settings, None, reduced_precision=False)
        return Judge(losses, gate.share, len(first))

    def _reference_runner(self, model: Path, plan: SamplePlan) -> Runner:
        if not plan.is_random:
            return reference_runner(model)
        with TemporaryDirectory(dir=self.workspace.scratch) as folder:
            return reference_runner(fix_noise(model, Path(folder), plan.random_nodes))


def precision_request(settings: DataOptions, stored_knobs: Sequence[str] = (), scope: str = "") -> PrecisionRequest:
    return PrecisionRequest(
        terms=read_terms(settings.expression),
        stored_knobs=tuple(stored_knobs),
        search=settings.tune_precision,
        format_flags=tuple(settings.format_flags),
        scope=scope,
    )


def _samples_to_judge(plan: SamplePlan) -> list[int]:
    """A decoder's step can be run only after all that lead to it, so these are one prompt and the earliest steps."""
    searched = [index for index, sample in enumerate(plan.samples) if not sample.held_out]
    depths = {index: len(list(plan.feedback.before(index))) for index in searched}
    starts = [index for index in searched if not depths[index]]
    steps = sorted((index for index in searched if depths[index]), key=depths.__getitem__)
    return [*starts[:1], *steps, *starts[1:]][:_JUDGED_SAMPLES]


def _heavy_nodes(precision: PrecisionKnobs, section_of: Mapping[str, str]) -> list[str]:
    """Those of the searched regions. None where some come from a function, as a profile names those otherwise."""
    nodes = [node for region in precision.regions if region.name in precision.searched for node in region.nodes]
    return nodes if all(node in section_of for node in nodes) else []


def sections_of(model: Path, precision: PrecisionKnobs) -> dict[str, str]:
    """The section of each of the model's nodes."""
    proto = read_without_weights(model)
    name_nodes(proto)
    nodes = [node.name for node in all_nodes(proto.graph.node) if node.op_type != "Constant"]
    searched = {region.name: region.nodes for region in precision.regions if region.name in precision.searched}
    return partition(nodes, searched)
