"""Small models with known answers, on which to try what we assume of TensorRT."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

from tuner.core.tensors import Tensors

SOFTMAX_NODE = "probe_s0"
"""In the first layer of the dense model."""


@dataclass(frozen=True)
class ProbeModel:
    """A model, with pairs of inputs and right outputs."""

    path: Path
    samples: list[tuple[Tensors, Tensors]]


def dense(folder: Path, rows: int, layers: int) -> ProbeModel:
    """Products, for a library's kernels, and sigmoids of their sums, for generated ones."""
    random = np.random.default_rng(0)
    weights = (random.standard_normal((256, 256)) / 8).astype(np.float32)
    x = y = random.standard_normal((rows, 256)).astype(np.float32)
    nodes = []
    for index in range(layers):
        nodes.append(f"p{index} = MatMul(h{index}, w) s{index} = Softmax(p{index}) t{index} = Add(p{index}, s{index})")
        nodes.append(f"h{index + 1} = Sigmoid(t{index})")
        product = y @ weights
        powers = np.exp(product - product.max(-1, keepdims=True))
        y = 1 / (1 + np.exp(-product - powers / powers.sum(-1, keepdims=True)))
    graph = f"(float[{rows},256] h0) => (float[{rows},256] h{layers}) {{ {' '.join(nodes)} }}"
    path = _save(folder / "dense.onnx", graph, opset=17, weights={"w": weights})
    return ProbeModel(path, [({"h0": x}, {f"h{layers}": y})])


def choices(folder: Path) -> Path:
    """Layers that leave a choice of tactic: a product with a long inner axis, one in fp16, and a convolution."""
    random = np.random.default_rng(0)
    weights: Tensors = {
        "long": random.standard_normal((8192, 64)).astype(np.float32),
        "short": random.standard_normal((256, 256)).astype(np.float16),
        "filters": random.standard_normal((64, 64, 3, 3)).astype(np.float16),
    }
    graph = """(float[32,8192] a, float16[256,256] b, float16[1,64,28,28] c)
        => (float[32,64] gate, float16[256,256] product, float16[1,64,28,28] image) {
            sums = MatMul(a, long)  shares = Softmax(sums)  gate = Sigmoid(shares)
            product = MatMul(b, short)
            image = Conv<pads=[1,1,1,1]>(c, filters)
        }"""
    return _save(folder / "choices.onnx", graph, opset=17, weights=weights)


def kv_cache(folder: Path) -> ProbeModel:
    """TensorRT updates it in place. The second sample is wrong if the first has left its mark."""
    past = np.arange(256, dtype=np.float32).reshape(1, 2, 8, 16)
    new = np.full((1, 2, 1, 16), -1, np.float32)
    samples: list[tuple[Tensors, Tensors]] = []
    for position in (2, 5):
        present = past.copy()
        present[:, :, position : position + 1] = new
        samples.append(({"past": past, "new": new, "position": np.array([position], np.int64)}, {"present": present}))
    graph = """(float[1,2,8,16] past, float[1,2,1,16] new, int64[1] position) => (float[1,2,8,16] present)
        { present = TensorScatter(past, new, position) }"""
    return ProbeModel(_save(folder / "kv_cache.onnx", graph, opset=24, weights={}), samples)


def _save(path: Path, graph: str, opset: int, weights: Tensors) -> Path:
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> probe {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    for node in model.graph.node:
        node.name = f"probe_{node.output[0]}"
    onnx.save(model, path)
    return path
