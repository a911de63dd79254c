"""What one engine's layers do differently from another's."""

from pathlib import Path

from tuner.backends.protocol import Layer
from tuner.core.errors import TunerError
from tuner.core.plain import Plain, from_plain
from tuner.data.samples.plan import SamplePlan
from tuner.execution.worker import JobContext
from tuner.measure.layers import PROFILED_RUNS, LayerChange, compare
from tuner.measure.messages import ProfileRequest
from tuner.subject.protocol import Subject
from tuner.subject.sections import with_original_nodes


def run(plain: Plain, context: JobContext) -> tuple[LayerChange, ...]:
    request = from_plain(plain, ProfileRequest)
    subject = request.shared.open(context).subject
    context.begin("profiling")
    default = _layers(subject, context.locate(request.default), request.shared.plan)
    winner = _layers(subject, context.locate(request.winner), request.shared.plan)
    return compare(default, winner)


def _layers(subject: Subject, engine: Path, plan: SamplePlan) -> list[Layer]:
    layers = subject.layers(engine, plan, PROFILED_RUNS)
    if layers and not any(layer.nodes for layer in layers):
        # Layers' own names differ between builds, so every one would seem to have changed.
        raise TunerError("An engine names no ONNX nodes, as where it was built without --profilingVerbosity=detailed.")
    return with_original_nodes(layers)
