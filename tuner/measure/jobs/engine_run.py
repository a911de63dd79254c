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
from tuner.execution.worker import JobContext
from tuner.measure.layers import PROFILED_RUNS
from tuner.measure.messages import OUTPUTS, EngineRun, RunRequest

MAX_RUNS = 100_000
_MAX_SHOWN_VALUES = 50
_MAX_NAME_LENGTH = 100


def run(plain: Plain, context: JobContext) -> EngineRun:
    request = from_plain(plain, RunRequest)
    plan = request.shared.plan
    path = context.locate(request.engine)
    opened = request.shared.open(context)
    settings = opened.settings
    inputs = opened.subject.inputs(plan.timed)

    context.begin("running the engine on its own")
    opened.backend.describe()  # starts the runtime, which is no part of loading
    started = time.perf_counter()
    with closing(opened.subject.load(path)) as engine:
        load_ms = 1000 * (time.perf_counter() - started)
        outputs = engine.run(inputs)
        _time(engine, inputs, 1, settings.warm_up / 1000)
        times = _time(engine, inputs, settings.iterations, settings.duration)

    layers = []
    if request.layers:
        layers = opened.subject.layers(path, plan, PROFILED_RUNS)
    if request.outputs:
        _write_json(outputs, context.out / OUTPUTS)
    if request.raw_tensors:
        _write_raw(inputs, "input", context.out)
        _write_raw(outputs, "output", context.out)
    shown = {name: _describe(array) for name, array in outputs.items()}
    return EngineRun(plan.samples[plan.timed].shapes, load_ms, tuple(times), tuple(layers), shown, plan.profiles)


def _time(engine: Engine, inputs: Tensors, runs: int, seconds: float) -> list[float]:
    """At least so many runs, for at least so many seconds."""
    started = time.monotonic()
    times = engine.time(inputs, runs)
    while len(times) < MAX_RUNS:
        spent_seconds = max(time.monotonic() - started, sum(times) / 1000)
        if spent_seconds >= seconds:
            break
        times += engine.time(inputs, max(1, len(times) // 4))
    return times


def _describe(array: Array) -> str:
    values = np.array2string(_flat_values(array), max_line_width=10**9, threshold=_MAX_SHOWN_VALUES)
    return f"{format_shape(array.shape)} {array.dtype.name} {values}"


def _flat_values(array: Array) -> Array:
    """In a type that JSON has. A complex number becomes two real ones."""
    if family(array.dtype) == "complex":
        return array.astype(np.complex128).ravel().view(np.float64)
    if is_extension(array.dtype):
        return array.astype(np.float32).ravel()
    return array.ravel()


def _write_json(outputs: Tensors, path: Path) -> None:
    listed = []
    for name, array in outputs.items():
        listed.append({"name": name, "dimensions": format_shape(array.shape), "values": _flat_values(array).tolist()})
    path.write_text(to_json(listed) + "\n")


def _write_raw(tensors: Tensors, role: str, folder: Path) -> None:
    for name, array in tensors.items():
        if family(array.dtype) == "text":
            continue
        stem = re.sub(r"[^\w.-]|^[.-]", "_", name, flags=re.ASCII)[:_MAX_NAME_LENGTH]
        suffix = f".{role}.{format_shape(array.shape)}.{array.dtype.name}.raw"
        while (folder / (stem + suffix)).exists():
            stem += "_"
        (folder / (stem + suffix)).write_bytes(bytes_of(np.asarray(array, order="C")))
