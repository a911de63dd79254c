"""The ONNX model that a route's engine was built from."""

from tuner.core.plain import Plain, from_plain
from tuner.execution.worker import JobContext
from tuner.measure.messages import ExportRequest


def run(plain: Plain, context: JobContext) -> str:
    """Its name among the job's files, or nothing where it is the user's model unchanged."""
    request = from_plain(plain, ExportRequest)
    subject = request.shared.open(context).subject
    context.begin("writing the model")
    [graph] = subject.graphs(request.route, context.out)
    if not graph.is_relative_to(context.out):
        return ""
    return graph.name
