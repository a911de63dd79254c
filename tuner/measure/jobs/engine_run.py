"""What trtexec's reporting flags ask of one engine: each run's time, its layers, and its tensors."""

import re
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from tuner.backends.protocol import Engine
from tuner.core.plain import Plain, from_plain, to_json
from tuner.core.shapes import format_shape
from tuner.core.tensors import Tensors
from tuner.data.elements import Array, bytes_of, family, is_extension
from tuner.data.samples.store import read_inputs
from tuner.execution.worker import JobContext
from tuner.measure.jobs.profile import RUNS, original_model
from tuner.measure.messages import OUTPUTS, SAMPLES, EngineRun, RunRequest

MAX_RUNS = 100_000


def run(plain: Plain, context: JobContext) -> EngineRun:
    request = from_plain(plain, RunRequest)
    plan, path = request.shared.plan, context.locate(request.engine)
    settings, backend = request.shared.setup.open(context)
    inputs = read_inputs(request.shared.path(context, SAMPLES), plan.timed)
    context.begin("running the engine on its own")
    backend.describe()  # starts the runtime, which is no part of loading
    started = time.perf_counter()
    with closing(backend.load(path)) as engine:
        load_ms = 1000 * (time.perf_counter() - started)
        outputs = engine.run(inputs)
        _times(engine, inputs, 1, settings.warm_up / 1000)
        times = _times(engine, inputs, settings.iterations, settings.duration)
    layers = backend.profile(path, original_model(settings, backend, context), inputs, RUNS) if request.layers else []
    if request.outputs:
        listed = [
            {"name": name, "dimensions": format_shape(array.shape), "values": _plain(array).ravel().tolist()}
            for name, array in outputs.items()
        ]
        (context.out / OUTPUTS).write_text(to_json(listed) + "\n")
    if request.raw_tensors:
        _write_raw(inputs, "input", context.out)
        _write_raw(outputs, "output", context.out)
    shown = {
        name: f"{format_shape(array.shape)} {array.dtype.name} "
        + np.array2string(_plain(array).ravel(), max_line_width=10**9, threshold=50)
        for name, array in outputs.items()
    }
    return EngineRun(plan.samples[plan.timed].shapes, load_ms, tuple(times), tuple(layers), shown, plan.profiles)


def _times(engine: Engine, inputs: Tensors, runs: int, seconds: float) -> list[float]:
    started = time.monotonic()
    times = engine.time(inputs, runs)
    while len(times) < MAX_RUNS and max(time.monotonic() - started, sum(times) / 1000) < seconds:
        times += engine.time(inputs, max(1, len(times) // 4))
    return times


def _plain(array: Array) -> Array:
    if family(array.dtype) == "complex":
        return array.astype(np.complex128).ravel().view(np.float64)
    return array.astype(np.float32) if is_extension(array.dtype) else array


def _write_raw(tensors: Tensors, role: str, folder: Path) -> None:
    for name, array in tensors.items():
        if family(array.dtype) != "text":
            stem = re.sub(r"[^\w.-]|^[.-]", "_", name, flags=re.ASCII)[:100]
            while (path := folder / f"{stem}.{role}.{format_shape(array.shape)}.{array.dtype.name}.raw").exists():
                stem += "_"
            path.write_bytes(bytes_of(np.asarray(array, order="C")))
