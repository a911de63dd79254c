"""How `--tunePrecision --dryRun` grows with the graph: ten times the nodes may take twelve times as long."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SIZES, WIDTH = (500, 5000, 50_000), 16
FLAGS = ["--backend=onnxruntime", "--tunePrecision", "--dryRun", "--accuracyAlgorithm=cos", "--accuracyThreshold=1e-2"]


def write_chain(path: Path, nodes: int) -> None:
    """Products, each with a weight of its own and a Relu."""
    layers, weights, random = [], [], np.random.default_rng(0)
    for at in range(nodes // 2):
        weights.append(numpy_helper.from_array(random.standard_normal((WIDTH, WIDTH), np.float32), f"w{at}"))
        layers.append(helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"p{at}"]))
        layers.append(helper.make_node("Relu", [f"p{at}"], [f"x{at + 1}"]))
    x, y = (helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, [1, WIDTH]) for at in (0, nodes // 2))
    graph = helper.make_graph(layers, "chain", [x], [y], weights)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path)


def main() -> None:
    before = None
    print("| Nodes | Took | Times the row above |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for nodes in SIZES:
            write_chain(model := Path(folder) / "model.onnx", nodes)
            start = time.perf_counter()
            command = [sys.executable, "-m", "tuner", "run", f"--model={model}", *FLAGS]
            subprocess.run(command, check=True, capture_output=True)
            seconds = time.perf_counter() - start
            print(f"| {nodes:,} | {seconds:.1f} s | {f'{seconds / before:.1f}' if before else ''} |", flush=True)
            before = seconds


if __name__ == "__main__":
    main()
