"""The ONNX model that a route's engine was built from."""

from tuner.jobs.messages import PRECISION, ExportRequest
from tuner.jobs.source import open_source
from tuner.plain import Plain, from_plain
from tuner.workers.child import Workplace


def run(plain: Plain, place: Workplace) -> str:
    """Its name among the job's files, or nothing where it is the user's model unchanged."""
    request = from_plain(plain, ExportRequest)
    settings, backend = request.bench.setup.open(place)
    place.stage("writing the model")
    source = open_source(settings, backend.precision_style, request.bench.path(place, PRECISION))
    graph = source.graph(request.route, place.out)
    return "" if graph == settings.model else graph.name
