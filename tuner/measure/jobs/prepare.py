"""All that trials share, done once: the platform, the knobs, samples, references and precision regions."""

from collections.abc import Iterable
from pathlib import Path

from routes import Knobs
from routes.expression import named_knobs
from tuner import precision
from tuner.backends.families import PRECISION as PRECISION_FAMILY
from tuner.backends.protocol import Backend, Platform
from tuner.core.errors import TunerError
from tuner.core.plain import Plain, from_plain
from tuner.core.tensors import Tensors
from tuner.data.samples.prepare import prepare_samples
from tuner.data.samples.store import read_inputs
from tuner.execution.worker import JobContext
from tuner.graph.model import read_interface
from tuner.measure.jobs.source import Source, open_source
from tuner.measure.messages import PRECISION, SAMPLES, KnobListing, Prepared, Setup
from tuner.measure.options import MeasureOptions


def describe(request: Plain, place: JobContext) -> Platform:
    return from_plain(request, Setup).open(place)[1].describe()


def list_knobs(request: Plain, place: JobContext) -> KnobListing:
    """The knobs alone, which takes no samples and no device."""
    settings, backend = from_plain(request, Setup).open(place)
    place.begin("listing the knobs")
    if not (settings.model or settings.workload):
        listed = backend.knobs([])
        return KnobListing(listed.knobs.to_json(), listed.searched, listed.notes)
    source = open_source(settings, backend.precision, place.out / PRECISION)
    model = source.graph({}, _made(place.scratch / "default"))
    read_interface(model)
    return _offer(settings, backend, source, model, (), place)


def run(request: Plain, place: JobContext) -> Prepared:
    settings, backend = from_plain(request, Setup).open(place)
    place.begin("starting the back end")
    platform = backend.describe()
    place.begin("reading the model")
    source = open_source(settings, backend.precision, place.out / PRECISION)
    model = source.graph({}, _made(place.scratch / "default"))
    inspection = backend.inspect(model, read_interface(model))
    place.begin("making samples and references")
    folder = _made(place.out / SAMPLES)
    supplied = None if settings.load_inputs else source.samples()
    plan = prepare_samples(settings, model, inspection.interface, folder, supplied=supplied)
    place.begin("listing the knobs")
    calibration = (
        read_inputs(folder, at) for at, sample in enumerate(plan.samples) if sample.checked and not sample.held_out
    )
    offer = _offer(settings, backend, source, model, calibration, place)
    notes = [*inspection.notes, *plan.notes, *offer.notes]
    if plan.generated and (place.out / PRECISION).exists():
        notes.append("Precision is being set on generated data, which says little of real data. Give --loadInputs.")
    return Prepared(platform, offer, plan, inspection.reduced_precision, tuple(notes))


def _offer(
    settings: MeasureOptions,
    backend: Backend,
    source: Source,
    model: Path,
    samples: Iterable[Tensors],
    place: JobContext,
) -> KnobListing:
    own = source.knobs()
    variants = [model]
    expression = settings.expression
    if settings.model and (settings.tune_precision or named_knobs(expression, own)):
        if not own and not settings.dry_run:
            raise TunerError("The model has no float MatMul, Gemm or Conv to convert. Leave out --tunePrecision.")
        if own:
            precision.prepare(model, backend.precision, samples, _made(place.out / PRECISION))
            lowest = {name: knob.values[-1] for name, knob in own.items()}
            variants.append(source.graph(lowest, _made(place.scratch / "lowest")))
    listed = backend.knobs(variants)
    searched = [name for name in own if settings.tune_precision or not name.startswith(PRECISION_FAMILY)]
    knobs: Knobs = listed.knobs + own
    return KnobListing(knobs.to_json(), (*listed.searched, *searched), listed.notes)


def _made(folder: Path) -> Path:
    folder.mkdir()
    return folder
