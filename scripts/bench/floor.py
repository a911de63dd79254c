"""The least time that a model's products could take here in int8, from this machine's measured rates."""

import json
import math
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import numpy_helper, parser

TRIES = 15
STREAMED_SIDE = 8192
"""A float32 matrix of this side has 256 MiB, which no cache holds."""


@dataclass(frozen=True)
class Machine:
    """Rates per second, on all cores."""

    multiplications: float
    bytes: float


def measure_machine() -> Machine:
    rows, side = 512, 1024
    text = "g (uint8[m,k] x) => (int32[m,n] y) { y = MatMulInteger(x, w) }"
    product = _best_seconds(text, {"x": np.ones((rows, side), np.uint8)}, np.ones((side, side), np.int8))
    matrix = np.ones((STREAMED_SIDE, STREAMED_SIDE), np.float32)
    text = "g (float[k,n] x) => (float[k,1] y) { y = ReduceMax<axes=[1]>(x) }"
    return Machine(rows * side * side / product, matrix.nbytes / _best_seconds(text, {"x": matrix}))


def _best_seconds(text: str, feed: dict, weight: np.ndarray | None = None) -> float:
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    if weight is not None:
        model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    times = []
    for _ in range(TRIES):
        start = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - start)
    return min(times)


def work(model: Path, samples: list[dict]) -> list[tuple[float, float]]:
    """For each sample, the multiplications and the bytes: one for each weight, and those of the inputs and outputs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # The profile leaves out the shape of a weight that was packed.
    options.add_session_config_entry("session.disable_prepacking", "1")
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = onnxruntime.InferenceSession(model, options)
        moved = [sum(array.nbytes for array in (*each.values(), *session.run(None, each))) for each in samples]
        events = json.loads(Path(session.end_profiling()).read_text())
    found, multiplications, weights = [], 0, 0
    for event in events:
        if event["name"] == "model_run":
            found.append((multiplications, weights + moved[len(found)]))
            multiplications = weights = 0
        elif "input_type_shape" in event.get("args", ()):
            more_multiplications, more_weights = _node_work(event["args"])
            multiplications += more_multiplications
            weights += more_weights
    return found


def _node_work(node: dict) -> tuple[int, int]:
    kind = node["op_name"]
    if kind not in ("Conv", "ConvTranspose", "Gemm", "GRU", "LSTM", "MatMul"):
        return 0, 0
    data, weight, *others = (next(iter(each.values())) for each in node["input_type_shape"])
    result = next(iter(node["output_type_shape"][0].values()))
    size = math.prod(weight)
    if kind in ("GRU", "LSTM"):
        size += math.prod(others[0])
        return data[0] * data[1] * size, size
    if kind.startswith("Conv"):
        positions = result if kind == "Conv" else data
        return math.prod(positions) // positions[1] * size, size
    return math.prod(result) * data[-1], size if len(weight) == 2 else 0


def floor_seconds(machine: Machine, amounts: list[tuple[float, float]]) -> float:
    """The mean over the samples."""
    return float(np.mean([max(count / machine.multiplications, size / machine.bytes) for count, size in amounts]))
