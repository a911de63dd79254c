"""Trying, on a real GPU, what this back end assumes of TensorRT and CUDA. Each try uses the code that sweeps use."""

import statistics
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np

from tuner.backends.trt import inspector, probe_models, releases
from tuner.backends.trt.backend import TensorRtBackend
from tuner.backends.trt.cache_probe import probe_and_record
from tuner.backends.trt.finding import Finding
from tuner.backends.trt.knobs import live_knobs
from tuner.backends.trt.probe_builder import ProbeBuilder
from tuner.backends.trt.probe_models import ProbeModel
from tuner.core.errors import BuildError, TunerError
from tuner.core.tensors import Tensors

MAX_TF32_ERROR = 0.02
MAX_TIMING_DISAGREEMENT = 1.3
MAX_TWIN_DISAGREEMENT = 1.05
_RUNS, _ROUNDS = 20, 5
STRUCTURAL_ROUTE = {"-kgen:fuse_reduction": "off"}
"""It splits a softmax over several kernels. Equal builds may differ in their tactics, but not in that."""
_NEED_ROUTES = ("route", "bad value", "cache key")


def examine(name: str, backend: TensorRtBackend, folder: Path) -> Finding:
    if backend.edition.is_rtx and name in _NEED_ROUTES:
        return Finding("skipped", "TensorRT-RTX has no build routes and no timing cache.")
    try:
        if name in _NEED_ROUTES and not live_knobs(backend.start()[0]):
            return Finding("skipped", "This TensorRT has no build routes.")
        return _TRIES[name](backend, folder)
    except TunerError as error:
        return Finding("failed", str(error))


def _set_up(backend: TensorRtBackend, folder: Path) -> Finding:
    platform, knobs = backend.describe(), backend.knobs([]).knobs
    variables = "".join(f" {name}={value}" for name, value in platform.environment.items())
    return Finding(
        "ok",
        f"{backend.edition.title} {platform.version} on {platform.device}, with a driver for {platform.driver}. "
        f"{len(knobs)} knobs{f' (list {knobs.version})' if knobs.version else ''}.{variables}",
    )


def _outputs(backend: TensorRtBackend, folder: Path) -> Finding:
    model = probe_models.dense(folder, rows=8, layers=1)
    inputs, expected = model.samples[0]
    with closing(backend.load(_plan(backend, model, folder))) as engine:
        error = _error(engine.run(inputs), expected)
    detail = f"The largest error is {error:.2g}, against a limit of {MAX_TF32_ERROR}."
    return Finding("ok" if error <= MAX_TF32_ERROR else "failed", detail)


def _route(backend: TensorRtBackend, folder: Path) -> Finding:
    builder = _dense_builder(backend, folder)
    if not _refusal(builder, {"-no_such_knob": "on"}):
        return Finding("failed", "TensorRT builds with an unknown knob, so it may not read routes at all.")
    ((name, value),) = STRUCTURAL_ROUTE.items()
    if name not in backend.knobs([]).knobs:
        return Finding("warning", f"This TensorRT has no {name}, so the effect of a route was not seen.")
    before, after = _softmax_kernels(builder, {}), _softmax_kernels(builder, STRUCTURAL_ROUTE)
    if not before or not after:
        return Finding("warning", "The inspector does not show the kernels, so the effect of a route was not seen.")
    if after <= before:
        return Finding("failed", f"{name}={value} does not split a softmax's kernel, so routes may have no effect.")
    if builder.notes:
        return Finding("warning", builder.notes[0])
    return Finding("ok", f"{name}={value} reads back, is logged, and takes a softmax from {before} to {after} kernels.")


def _dense_builder(backend: TensorRtBackend, folder: Path) -> ProbeBuilder:
    return ProbeBuilder(backend.start()[0], backend.settings, probe_models.dense(folder, rows=8, layers=1).path)


def _softmax_kernels(builder: ProbeBuilder, route: dict[str, str]) -> int:
    kernels = builder.kernels(route)
    if kernels is None:
        return 0
    return sum(probe_models.SOFTMAX_NODE in inspector.nodes_of(layer) for layer in kernels.layers)


def _bad_value(backend: TensorRtBackend, folder: Path) -> Finding:
    builder = _dense_builder(backend, folder)
    name = next(name for name, knob in backend.knobs([]).knobs.items() if "on" in knob.values)
    builder.kernels({name: "on"})
    if reason := _refusal(builder, {name: "maybe"}):
        return Finding("ok", reason)
    return Finding("failed", f"{name}=maybe builds with no complaint that we see, so an ignored value would be missed.")


def _cache_key(backend: TensorRtBackend, folder: Path) -> Finding:
    library, gpu = backend.start()
    assert gpu
    verdict = probe_and_record(library, gpu, backend.settings, folder)
    if verdict.is_safe:
        return Finding("ok", f"Routes will share one: {verdict.reason}.")
    return Finding("warning", f"Routes will share none, and build more slowly: {verdict.reason}.")


def _graph_capture(backend: TensorRtBackend, folder: Path) -> Finding:
    model = probe_models.dense(folder, rows=8, layers=1)
    inputs, _ = model.samples[0]
    with closing(backend.load(_plan(backend, model, folder))) as engine:
        plain = engine.run(inputs)
        error, method = _error(engine.run_as_timed(inputs), plain), engine.method
    if not error <= MAX_TF32_ERROR:
        return Finding("failed", "The graph does not compute what the engine does. Tune with --noCudaGraph.")
    if "cannot be captured" in method:
        return Finding("warning", "Capture fails, so the times of quick engines will include Python's overhead.")
    return Finding("ok", "The graph gives the engine's outputs.")


def _event_timing(backend: TensorRtBackend, folder: Path) -> Finding:
    model = probe_models.dense(folder, rows=1024, layers=12)
    inputs, plan = model.samples[0][0], _plan(backend, model, folder)
    with closing(backend.load(plan)) as engine, closing(backend.load(plan)) as twin:
        rounds = [
            (
                statistics.median(engine.time(inputs, _RUNS)),
                statistics.median(twin.time(inputs, _RUNS)),
                engine.time_streams(inputs, _RUNS, 1),
            )
            for _ in range(_ROUNDS)
        ]
    alone, copy, in_a_row = map(statistics.median, zip(*rounds, strict=True))
    figures = f"{alone:.4g} ms alone, {in_a_row:.4g} ms each for {_RUNS} in a row, and {copy:.4g} ms for a copy"
    if not _agree(alone, in_a_row, MAX_TIMING_DISAGREEMENT):
        return Finding("failed", f"Events do not span the work between them. A run takes {figures}.")
    if not _agree(alone, copy, MAX_TWIN_DISAGREEMENT):
        return Finding("warning", f"Timings are unsteady, so small gains will go unconfirmed. A run takes {figures}.")
    return Finding("ok", f"A run takes {figures}.")


def _aliasing(backend: TensorRtBackend, folder: Path) -> Finding:
    if not releases.has(backend.start()[0].trt, releases.ALIASED_OUTPUTS):
        return Finding("skipped", "This TensorRT updates no input in place.")
    model = probe_models.kv_cache(folder)
    with closing(backend.load(_plan(backend, model, folder))) as engine:
        if all(_error(engine.run(inputs), expected) == 0 for inputs, expected in model.samples):
            return Finding("ok", "A KV cache is updated, and each run starts from a fresh copy.")
    return Finding("failed", "A KV cache comes out wrong, so models with TensorScatter cannot be tuned.")


def _inspector(backend: TensorRtBackend, folder: Path) -> Finding:
    model = probe_models.dense(folder, rows=8, layers=1)
    layers = backend.profile(_plan(backend, model, folder), model.path, model.samples[0][0], runs=3)
    if not any(layer.nodes and layer.time_ms is not None for layer in layers):
        return Finding("warning", "No timed layer names a node, so reports cannot say what a winner changed.")
    return Finding("ok", f"The layers are {', '.join(layer.kind for layer in layers)}.")


def _clocks(backend: TensorRtBackend, folder: Path) -> Finding:
    if (state := backend.device_state()) is None:
        return Finding("warning", "Throttling and other processes will go unseen. Install nvidia-ml-py.")
    if state.other_processes:
        return Finding("warning", f"Other processes on the GPU: {state.other_processes}. They will disturb timings.")
    if state.throttled_by:
        return Finding("warning", f"The clock is held to {state.clock_mhz:g} MHz by {', '.join(state.throttled_by)}.")
    return Finding("ok", f"The clock is at {state.clock_mhz:g} MHz, and no other process computes on the GPU.")


def _plan(backend: TensorRtBackend, model: ProbeModel, folder: Path) -> Path:
    return backend.build(model.path, {}, [], folder).engine


def _refusal(builder: ProbeBuilder, route: dict[str, str]) -> str | None:
    try:
        builder.kernels(route)
    except BuildError as error:
        return str(error)
    return None


def _error(outputs: Tensors, expected: Tensors) -> float:
    return float(np.max([np.max(np.abs(outputs[name] - array)) for name, array in expected.items()]))


def _agree(first: float, second: float, factor: float) -> bool:
    return 0 < max(first, second) <= factor * min(first, second)


_TRIES: dict[str, Callable[[TensorRtBackend, Path], Finding]] = {
    "set-up": _set_up,
    "outputs": _outputs,
    "route": _route,
    "bad value": _bad_value,
    "cache key": _cache_key,
    "graph capture": _graph_capture,
    "event timing": _event_timing,
    "aliasing": _aliasing,
    "inspector": _inspector,
    "clocks": _clocks,
}
