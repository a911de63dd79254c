"""One route: make its graph, build it, check it, and time it beside the default."""

import json
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tuner.backends.protocol import Backend
from tuner.core.errors import BuildError, EngineError
from tuner.core.plain import Plain, from_plain
from tuner.data.accuracy.result import Accuracy, Checked
from tuner.data.samples.plan import DEFAULT_ROUTE
from tuner.data.samples.store import read_inputs
from tuner.execution.worker import JobContext, is_disk_full
from tuner.graph.noise import fix_noise
from tuner.measure.jobs.engine_pair import EnginePair
from tuner.measure.jobs.existing import take
from tuner.measure.jobs.source import open_source
from tuner.measure.layers import shares_by_part
from tuner.measure.messages import PARTS, PRECISION, SAMPLES, UNCHECKED, TrialRequest, TrialResult
from tuner.measure.options import MeasureOptions
from tuner.measure.timing.estimate import Estimate
from tuner.measure.timing.pairing import screen
from tuner.precision.region import original_node

_PROFILED_RUNS = 5
_UNCHECKED = Checked(Accuracy({}))


def run(plain: Plain, context: JobContext) -> TrialResult:
    request = from_plain(plain, TrialRequest)
    shared = request.shared
    settings, backend = shared.setup.open(context)
    context.begin("building")
    started = time.monotonic()
    try:
        if settings.load_engine:
            graph, built = settings.load_engine, take(settings.load_engine, context.out)
        else:
            source = open_source(settings, backend.precision, shared.path(context, PRECISION))
            (context.scratch / "graph").mkdir()
            graph = source.graph(request.route, context.scratch / "graph")
            built = backend.build(graph, request.route, shared.plan.profiles, context.out)
    except BuildError as error:
        if is_disk_full(error):
            raise
        return TrialResult("build-failed", str(error), build_seconds=time.monotonic() - started)
    result = TrialResult(
        engine=built.engine.name,
        identity=built.identity,
        build_seconds=time.monotonic() - started,
        notes=built.notes,
        engine_bytes=sum(path.stat().st_size for path in context.out.rglob("*") if path.is_file()),
    )
    if settings.skip_inference or f" {built.identity} " in request.known:
        return result
    with closing(EnginePair(backend, settings, shared, context, built.engine, request.against)) as engines:
        try:
            context.begin("checking the outputs")
            accuracy = _UNCHECKED if shared.plan.reference == UNCHECKED else engines.check()
            accuracy = accuracy or _check_with_fixed_noise(request, graph, context)
            context.begin("timing")
            if request.against:
                timing = screen(engines.paired(shared.mix, request.seed), settings.effort, request.usual_ms)
            else:
                timing = Estimate(0.0, 0.0, 0, engines.time_alone(shared.mix))
        except (BuildError, EngineError) as error:
            return TrialResult("crashed", str(error), build_seconds=result.build_seconds)
        result = replace(result, notes=result.notes + accuracy.notes, conditions=engines.conditions)
        result = replace(
            result, accuracy=accuracy, timing=timing, method=engines.method, load_seconds=engines.load_seconds
        )
    if not request.by_part:
        return result
    return replace(result, parts=_parts(request, backend, settings, built.engine, context))


def _parts(
    request: TrialRequest, backend: Backend, settings: MeasureOptions, engine: Path, context: JobContext
) -> dict[str, float]:
    path = request.shared.path(context, PARTS)
    part_of = json.loads(path.read_text()) if path.exists() else {}
    if len(set(part_of.values())) < 2:
        return {}
    context.begin("profiling")
    inputs = read_inputs(request.shared.path(context, SAMPLES), request.shared.plan.timed)
    try:
        layers = backend.profile(engine, settings.model, inputs, _PROFILED_RUNS)
    except EngineError:  # the search can do with the total
        return {}
    layers = [replace(layer, nodes=tuple(map(original_node, layer.nodes))) for layer in layers]
    return {part: round(share, 5) for part, share in shares_by_part(layers, part_of).items()}


def _check_with_fixed_noise(request: TrialRequest, graph: Path, context: JobContext) -> Checked:
    """An engine that draws its own noise cannot be compared with anything, so the route's twin stands in for it."""
    shared, plan = request.shared, request.shared.plan
    settings, backend = shared.setup.open(context)

    def twin(name: str, model: Path, route: Mapping[str, str]) -> Path:
        for folder in (name, f"{name} engine"):
            (context.scratch / folder).mkdir()
        fixed = fix_noise(model, context.scratch / name, plan.random_nodes)
        return backend.build(fixed, route, plan.profiles, context.scratch / f"{name} engine").engine

    context.begin("checking the outputs with fixed noise")
    has_default = request.against and DEFAULT_ROUTE in plan.reference
    against = str(twin("default", settings.model, {})) if has_default and settings.model else None
    with closing(EnginePair(backend, settings, shared, context, twin("route", graph, request.route), against)) as twins:
        return twins.compare()
