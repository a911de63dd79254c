"""What one engine's layers do differently from another's."""

from dataclasses import replace
from pathlib import Path

from tuner.backends.protocol import Backend
from tuner.core.errors import TunerError
from tuner.core.plain import Plain, from_plain
from tuner.data.samples.store import read_inputs
from tuner.execution.worker import JobContext
from tuner.measure.jobs.source import open_source
from tuner.measure.layers import LayerChange, compare
from tuner.measure.messages import SAMPLES, ProfileRequest
from tuner.measure.options import MeasureOptions
from tuner.precision.region import original_node

RUNS = 10


def run(plain: Plain, context: JobContext) -> tuple[LayerChange, ...]:
    request = from_plain(plain, ProfileRequest)
    shared = request.shared
    settings, backend = shared.setup.open(context)
    context.begin("profiling")
    model = original_model(settings, backend, context)
    inputs = read_inputs(shared.path(context, SAMPLES), shared.plan.timed)
    profiles = [
        backend.profile(context.locate(engine), model, inputs, RUNS) for engine in (request.default, request.winner)
    ]
    if any(layers and not any(each.nodes for each in layers) for layers in profiles):
        # Layers' own names differ between builds, so every one would seem to have changed.
        raise TunerError("An engine names no ONNX nodes, as where it was built without --profilingVerbosity=detailed.")
    default, winner = (
        [replace(each, nodes=tuple(dict.fromkeys(map(original_node, each.nodes)))) for each in layers]
        for layers in profiles
    )
    return compare(default, winner)


def original_model(settings: MeasureOptions, backend: Backend, context: JobContext) -> Path | None:
    """The graph whose nodes name the layers, whatever a route has made of them."""
    if not settings.workload:
        return settings.model
    (folder := context.scratch / "original").mkdir()
    return open_source(settings, backend.precision, folder).graph({}, folder)
