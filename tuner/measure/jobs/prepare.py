"""All that trials share, done once: the platform, the knobs, samples, references and precision regions."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

from routes.expression import read_terms
from tuner.backends.protocol import Backend, Platform
from tuner.backends.reference import reference_runner
from tuner.core.plain import Plain, from_plain
from tuner.core.shape_flags import ProfileText
from tuner.core.tensors import Runner, Tensors
from tuner.data.accuracy.gate import make_gate
from tuner.data.accuracy.result import Accuracy
from tuner.data.accuracy.rules import check_output_names
from tuner.data.checking import check
from tuner.data.samples.plan import SamplePlan
from tuner.data.samples.prepare import check_shape_flags, prepare_samples
from tuner.data.samples.store import read_inputs
from tuner.execution.worker import JobContext
from tuner.graph.model import read_interface, read_without_weights
from tuner.graph.noise import fix_noise
from tuner.graph.onnx_files import all_nodes, name_nodes
from tuner.graph.opening import beginning
from tuner.measure.jobs.source import Source, open_source
from tuner.measure.layers import partition
from tuner.measure.messages import PARTS, PRECISION, SAMPLES, KnobListing, Prepared, Setup
from tuner.measure.options import MeasureOptions
from tuner.precision.request import PrecisionRequest
from tuner.precision.sensitivity import Judge
from tuner.precision.space import PrecisionKnobs, PrecisionSpace

MAX_DRY_RUN_NODES = 2000
"""A dry run converts only so many, which show which of the compiler's knobs conversion brings in."""
_JUDGED_SAMPLES = 3
_JUDGING_SHARE = 0.2
"""Of the time that the sweep has left."""


def describe(request: Plain, context: JobContext) -> Platform:
    return from_plain(request, Setup).open(context)[1].describe()


def list_knobs(request: Plain, context: JobContext) -> KnobListing:
    """The knobs alone, which takes no device and never runs the model. It refuses the inputs that a run would."""
    settings, backend = from_plain(request, Setup).open(context)
    context.begin("listing the knobs")
    if not (settings.model or settings.workload):
        listed = backend.knobs([])
        return KnobListing(listed.knobs.to_json(), listed.searched, listed.notes)
    source = open_source(settings, backend.precision, context.out / PRECISION)
    model = source.graph({}, _made(context.scratch / "default"))
    interface = read_interface(model)
    check_output_names(settings, [spec.name for spec in interface.outputs])
    if settings.load_inputs or settings.shapes or settings.all_profiles != (ProfileText(),):
        prepare_samples(settings, model, interface, _made(context.scratch / SAMPLES))
    offering = _offering(settings, backend)
    offer = offering.knobs() if offering else PrecisionKnobs()
    variants = [model]
    if offering and offering.is_used and offering.has_regions:
        if (part := beginning(model, MAX_DRY_RUN_NODES, _made(context.scratch / "beginning"))) != model:
            offering = PrecisionSpace(part, backend.precision, _request(settings))
        variants += offering.uncalibrated_models(_made(context.scratch / PRECISION), _made(context.scratch / "typical"))
    return _listing(backend, source, offer, variants)


def run(request: Plain, context: JobContext) -> Prepared:
    setup = from_plain(request, Setup)
    settings, backend = setup.open(context)

    def begin(doing: str) -> None:
        context.begin(doing, setup.step_limit(settings))

    context.begin("starting the back end")
    platform = backend.describe()
    context.begin("reading the model")
    source = open_source(settings, backend.precision, context.out / PRECISION)
    model = source.graph({}, _made(context.scratch / "default"))
    interface = read_interface(model)
    check_shape_flags(settings, interface)
    inspection = backend.inspect(model, interface)
    offering = _offering(settings, backend)
    context.begin("making samples and references")
    folder = _made(context.out / SAMPLES)
    supplied = None if settings.load_inputs else source.samples()
    plan = prepare_samples(settings, model, inspection.interface, folder, supplied=supplied, begin=begin)
    variants, notes = [model], [*inspection.notes, *plan.notes]
    if offering and offering.is_used:
        context.begin("calibrating")
        prepared = _made(context.out / PRECISION)
        judge = _judge(settings, model, plan, folder, _JUDGING_SHARE * (setup.ends_at - time.time()))
        offering.prepare(partial(_calibration, plan, folder), prepared, judge)
        variants += offering.typical_models(prepared, _made(context.scratch / "typical"))
        if plan.generated:
            notes.append("Precision is being set on generated data, which says little of real data. Give --loadInputs.")
    context.begin("listing the knobs")
    offer = offering.knobs() if offering else PrecisionKnobs()
    listing = _listing(backend, source, offer, variants)
    notes += listing.notes
    if settings.model:  # a workload's nodes differ from route to route
        searched = {region.name: region.nodes for region in offer.regions if region.name in offer.searched}
        (context.out / PARTS).write_text(json.dumps(partition(_node_names(model), searched)))
    return Prepared(platform, listing, plan, inspection.reduced_precision, tuple(notes), tuple(offer.regions))


def _offering(settings: MeasureOptions, backend: Backend) -> PrecisionSpace | None:
    if not (settings.model and _request(settings).may_name_regions):
        return None
    offering = PrecisionSpace(settings.model, backend.precision, _request(settings))
    # `tuner knobs` asks for the regions with no ε, and is content with none.
    offering.require_regions(settings.tune_precision and settings.accuracy_threshold is not None)
    return offering


def _request(settings: MeasureOptions) -> PrecisionRequest:
    terms = read_terms(settings.expression)
    return PrecisionRequest(terms, search=settings.tune_precision, format_flags=tuple(settings.format_flags))


def _calibration(plan: SamplePlan, folder: Path) -> Iterator[Tensors]:
    return (read_inputs(folder, at) for at, sample in enumerate(plan.samples) if not sample.held_out)


def _judge(settings: MeasureOptions, model: Path, plan: SamplePlan, folder: Path, seconds: float) -> Judge | None:
    """Only a search has any use for one."""
    first = tuple(takewhile(lambda sample: not sample.held_out, plan.samples[:_JUDGED_SAMPLES]))
    if not (settings.tune_precision and first):
        return None

    def runner(path: Path) -> Runner:
        with TemporaryDirectory(dir=folder) as scratch:
            return reference_runner(fix_noise(path, Path(scratch), plan.random_nodes) if plan.is_random else path)

    default = cache(partial(runner, model))

    def losses(converted: Path) -> Accuracy:
        few = replace(plan, samples=first)
        return check(runner(converted), few, folder, settings, lambda inputs: default()(inputs)).overall

    return Judge(losses, make_gate(settings, None, reduced_precision=False).share, len(first), seconds)


def _listing(backend: Backend, source: Source, offer: PrecisionKnobs, variants: list[Path]) -> KnobListing:
    listed, own = backend.knobs(variants), source.knobs()
    knobs = listed.knobs + own + offer.knobs
    searched, notes = (*listed.searched, *own, *offer.searched), (*listed.notes, *offer.notes)
    return KnobListing(knobs.to_json(), searched, notes, listed.build_costs, listed.slowdowns)


def _node_names(model: Path) -> list[str]:
    proto = read_without_weights(model)
    name_nodes(proto)
    return [node.name for node in all_nodes(proto.graph.node) if node.op_type != "Constant"]


def _made(folder: Path) -> Path:
    folder.mkdir()
    return folder
