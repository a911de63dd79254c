"""Our Q/DQ placement for TensorRT beside NVIDIA Model Optimizer's: `precision_placement.py FOLDER PYTHON [FORMAT]`.

FOLDER holds model.onnx and samples/. PYTHON belongs to an environment of its own, made with `pip install torch
nvidia-modelopt onnx onnxruntime onnx-graphsurgeon onnxscript polygraphy onnxslim onnxconverter-common lief cppimport`.
"""

import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx

from tuner.backends.trt.precision import precision_traits
from tuner.precision.calibrated_model import CalibratedModel
from tuner.precision.conversion import write_model
from tuner.precision.formats import supported_formats
from tuner.precision.model_regions import ModelRegions
from tuner.settings import Settings

THEIRS = """
import sys, numpy
from modelopt.onnx.quantization import quantize
model, sample, mode, result = sys.argv[1:]
data = dict(numpy.load(sample))
shapes = ",".join(name + ":" + "x".join(map(str, array.shape)) for name, array in data.items())
options = dict(calibration_shapes=shapes, calibration_eps=["cpu"], output_path=result, log_level="ERROR")
quantize(model, mode, data, "max", **options)
"""


def placement(model: Path) -> tuple[set[tuple[str, int]], set[str]]:
    """Each operand that comes from a DequantizeLinear, and the types of the scales."""
    graph = onnx.load(model).graph
    types = {tensor.name: onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in graph.initializer}
    rounded = {node.output[0]: types.get(node.input[1]) for node in graph.node if node.op_type == "DequantizeLinear"}
    for node in graph.node:
        if node.op_type == "Cast" and node.input[0] in rounded:
            rounded[node.output[0]] = rounded[node.input[0]]
    nodes = [node for node in graph.node if node.op_type != "Cast"]
    operands = {(node.name, at) for node in nodes for at, name in enumerate(node.input) if name in rounded}
    return operands, set(filter(None, rounded.values()))


def main() -> None:
    folder, python, value = Path(sys.argv[1]), sys.argv[2], (*sys.argv[3:], "int8")[0]
    model, sample, traits = folder / "model.onnx", folder / "samples" / "0.npz", precision_traits(Settings())
    with tempfile.TemporaryDirectory() as temporary:
        scratch, samples = Path(temporary), [dict(np.load(sample))]
        regions = CalibratedModel(
            ModelRegions(model, traits, supported_formats(traits)), [value], samples.copy, scratch
        ).regions
        route = {region.name: value for region in regions if region.is_listed}
        ours, our_scales = placement(write_model(model, scratch, traits, route, scratch))
        subprocess.run([python, "-c", THEIRS, model, sample, value, scratch / "theirs.onnx"], check=True, cwd=scratch)
        theirs, their_scales = placement(scratch / "theirs.onnx")
    print(f"{value}: {len(ours & theirs)} operands in both. Scales: ours {our_scales}, theirs {their_scales}")
    for side, operands in (("ours", ours - theirs), ("theirs", theirs - ours)):
        alike = defaultdict(int)
        for name, index in operands:
            alike[re.sub(r"\.\d+", ".N", name), index] += 1
        for (name, index), count in sorted(alike.items()):
            print(f"  only {side}: {count} × input {index} of {name}")


if __name__ == "__main__":
    main()
