"""What one engine's layers do differently from another's."""

from tuner.core.plain import Plain, from_plain
from tuner.data.samples.store import read_inputs
from tuner.execution.worker import JobContext
from tuner.measure.jobs.source import open_source
from tuner.measure.layers import LayerChange, compare
from tuner.measure.messages import PRECISION, SAMPLES, ProfileRequest

_RUNS = 10


def run(plain: Plain, place: JobContext) -> tuple[LayerChange, ...]:
    request = from_plain(plain, ProfileRequest)
    shared = request.bench
    settings, backend = shared.setup.open(place)
    place.begin("profiling")
    source = open_source(settings, backend.precision, shared.path(place, PRECISION))
    inputs = read_inputs(shared.path(place, SAMPLES), shared.plan.timed)
    profiles = []
    for number, (engine, route) in enumerate((request.default, request.winner)):
        (folder := place.scratch / f"graph{number}").mkdir()
        profiles.append(backend.profile(place.locate(engine), source.graph(route, folder), inputs, _RUNS))
    return compare(*profiles)
