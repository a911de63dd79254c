"""Build every format with real TensorRT-RTX, each for a named GPU, and check each saved model on the CPU.

    python scripts/bench/precision_formats.py FOLDER [FORMAT ...]

FOLDER holds model.onnx and samples/. No engine is run: that would take a GPU. The loss is that of the saved model in
ONNX Runtime or, where that lacks a type, in `onnx.reference`, on a sample that was not calibrated on.
"""

import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import tensorrt_rtx as trt
from onnx.reference import ReferenceEvaluator

from tuner.backends.reference import reference_runner
from tuner.backends.trt.precision import precision_traits, set_target
from tuner.core.errors import EngineError
from tuner.precision.calibrated_model import CalibratedModel
from tuner.precision.conversion import write_model
from tuner.precision.formats import supported_formats
from tuner.precision.model_regions import ModelRegions
from tuner.settings import Settings

TARGETS = {"fp16": "7.5", "bf16": "8.0", "int8": "7.5", "fp8": "8.9", "fp4": "12.0", "w8": "7.5", "w4": "8.0"}
CALIBRATION_SAMPLES = 4


def engine_bytes(model: Path, sample: dict, capability: str) -> int:
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser, profile = trt.OnnxParser(network, logger), builder.create_optimization_profile()
    if not parser.parse_from_file(str(model)):
        sys.exit(str(parser.get_error(0)))
    for name, array in sample.items():
        profile.set_shape(name, *[array.shape] * 3)
    config.add_optimization_profile(profile)
    set_target(trt, config, Settings(compute_capability=capability))
    plan = builder.build_serialized_network(network, config)
    return plan.nbytes if plan is not None else sys.exit(f"{model} does not build for {capability}")


def first_output(model: Path, sample: dict) -> tuple[np.ndarray, str]:
    try:
        return next(iter(reference_runner(model)(sample).values())), "ONNX Runtime"
    except EngineError:
        with np.errstate(over="ignore"):
            return ReferenceEvaluator(str(model)).run(None, sample)[0], "`onnx.reference`"


def shrinkage(model: Path) -> float:
    """The 4-bit weights in float32, over what they and their scales now take."""
    graph = onnx.load(model).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    pairs = [[stored[name] for name in node.input] for node in graph.node if node.op_type == "DequantizeLinear"]
    return sum(4 * math.prod(pair[0].dims) for pair in pairs) / sum(
        len(part.raw_data) for pair in pairs for part in pair
    )


def main() -> None:
    folder, formats = Path(sys.argv[1]), sys.argv[2:] or list(TARGETS)
    paths = sorted((folder / "samples").glob("*.npz"))[: CALIBRATION_SAMPLES + 1]
    *samples, unseen = (dict(np.load(path)) for path in paths)
    model, traits = folder / "model.onnx", precision_traits(Settings())
    exact = first_output(model, unseen)[0].ravel().astype(np.float64)
    print("| Format | GPU | Engine | `cos` loss | Checked in |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as prepared, tempfile.TemporaryDirectory() as scratch:
        regions = CalibratedModel(
            ModelRegions(model, traits, supported_formats(traits)), formats, samples.copy, Path(prepared)
        ).regions
        for value in formats:
            route = {region.name: value for region in regions if region.is_listed and value in region.formats}
            saved = write_model(model, Path(prepared), traits, route, Path(scratch))
            size = f"{engine_bytes(saved, unseen, TARGETS[value]) / 1e6:.1f} MB"
            size += f", weights {shrinkage(saved):.1f}× smaller" if value == "w4" else ""
            found, runtime = first_output(saved, unseen)
            found = found.ravel().astype(np.float64)
            loss = 1 - found @ exact / np.linalg.norm(found) / np.linalg.norm(exact)
            print(f"| `{value}` | {TARGETS[value]} | {size} | {loss:.1e} | {runtime} |", flush=True)


if __name__ == "__main__":
    main()
