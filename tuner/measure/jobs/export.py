"""The ONNX model that a route's engine was built from."""

from tuner.core.plain import Plain, from_plain
from tuner.execution.worker import JobContext
from tuner.measure.jobs.source import open_source
from tuner.measure.messages import PRECISION, ExportRequest


def run(plain: Plain, context: JobContext) -> str:
    """Its name among the job's files, or nothing where it is the user's model unchanged."""
    request = from_plain(plain, ExportRequest)
    settings, backend = request.shared.setup.open(context)
    context.begin("writing the model")
    source = open_source(settings, backend.precision, request.shared.path(context, PRECISION))
    graph = source.graph(request.route, context.out)
    return "" if graph == settings.model else graph.name
