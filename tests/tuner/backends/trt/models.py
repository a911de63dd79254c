"""Small ONNX models, each with one trait that a back end must handle."""

import shutil
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx
from markupsafe import _speedups as small_library
from onnx import helper, numpy_helper

from tuner.core.tensors import Bounds

WEIGHTS = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)
BATCHES = {"x": Bounds((1, 16), (4, 16), (8, 16))}
node = helper.make_node


def save(path, nodes, inputs, outputs, weights=None, external=False, opset=20):
    """`inputs` and `outputs` map names to (dtype, dims)."""

    def values(tensors):
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims)
            for name, (dtype, dims) in tensors.items()
        ]

    constants = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "graph", values(inputs), values(outputs), constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="weights.bin", size_threshold=0)
    return path


def dense(path, batch=4, names=("x", "y"), external=False):
    nodes = [node("MatMul", [names[0], "w"], ["h"], "dense"), node("Relu", ["h"], [names[1]], "relu")]
    inputs, outputs = ({name: ("float32", [batch, 16])} for name in names)
    return save(path, nodes, inputs, outputs, {"w": WEIGHTS}, external)


def dense_sample(batch=4, seed=1):
    x = np.random.default_rng(seed).normal(size=(batch, 16)).astype(np.float32)
    return {"x": x}, {"y": np.maximum(x @ WEIGHTS, 0)}


def single(path, operator, dtype="float32"):
    return save(path, [node(operator, ["x"], ["y"], "only")], {"x": (dtype, [4])}, {"y": (dtype, [4])})


@dataclass
class Case:
    model: object
    samples: list
    """Pairs of inputs and expected outputs."""
    profiles: list = field(default_factory=list)


def plugin(folder, operator):
    """A library that, to the stand-in, provides the operator, and a model that needs it."""
    library = shutil.copy(small_library.__file__, folder / f"lib{operator}.so")
    return library, Case(single(folder / "plugin.onnx", operator), [])


def _doubling(dtype, values):
    def make(path):
        x = np.array(values, dtype)
        tensor = (dtype, list(x.shape))
        model = save(path, [node("Add", ["in:0", "in:0"], ["y"])], {"in:0": tensor}, {"y": tensor})
        return Case(model, [({"in:0": x}, {"y": np.asarray(x + x)})])

    return make


def _booleans(path):
    x = np.array([True, False, True])
    model = save(path, [node("Not", ["x"], ["y"])], {"x": ("bool", [3])}, {"y": ("bool", [3])})
    return Case(model, [({"x": x}, {"y": ~x})])


def _shape_input(path):
    x = np.arange(12, dtype=np.float32)
    inputs = {"x": ("float32", [12]), "shape": ("int64", [2])}
    model = save(path, [node("Reshape", ["x", "shape"], ["y"])], inputs, {"y": ("float32", ["a", "b"])})
    samples = [({"x": x, "shape": np.array(shape)}, {"y": x.reshape(shape)}) for shape in ((3, 4), (2, 6))]
    return Case(model, samples, [{"shape": Bounds((2, 2), (3, 4), (6, 6))}])


def _data_dependent(path):
    model = save(path, [node("NonZero", ["x"], ["y"])], {"x": ("float32", [8])}, {"y": ("int64", [1, "found"])})
    xs = np.array([[0, 1, 0, 2, 0, 0, 3, 0], [0] * 8, [1] * 8], np.float32)
    return Case(model, [({"x": x}, {"y": np.array(np.nonzero(x))}) for x in xs])


def convolution(path, dtype="float32", spatial=(4, 5)):
    """From 3 channels to 5, so that every vectorised format pads both."""
    random = np.random.default_rng(0)
    weights, x = (random.normal(size=shape).astype(dtype) for shape in ((5, 3), (2, 3, *spatial)))
    nodes = [node("Conv", ["x", "w"], ["h"], "conv"), node("Neg", ["h"], ["y"], "neg")]
    kernel = weights.reshape(5, 3, *[1] * len(spatial))
    model = save(path, nodes, {"x": (dtype, x.shape)}, {"y": (dtype, (2, 5, *spatial))}, {"w": kernel})
    return Case(model, [({"x": x}, {"y": -np.einsum("oc,nc...->no...", weights, x)})])


def attentions(path):
    nodes = [node("Attention", ["x"] * 3, ["h"], "/up"), node("Attention", ["h"] * 3, ["y"], "/down")]
    tensor = ("float16", [1, 2, 8, 16])
    return save(path, nodes, {"x": tensor}, {"y": tensor}, opset=23)


def kv_cache(path):
    """Its output is its first input, updated in place."""
    inputs = {"past": ("float32", [1, 2, 8, 16]), "new": ("float32", [1, 2, 1, 16]), "at": ("int64", [1])}
    model = save(
        path, [node("TensorScatter", list(inputs), ["present"])], inputs, {"present": inputs["past"]}, opset=24
    )
    past, new = np.arange(256, dtype=np.float32).reshape(1, 2, 8, 16), np.full((1, 2, 1, 16), -1, np.float32)
    samples = []
    for at in (2, 5):
        present = past.copy()
        present[:, :, at : at + 1] = new
        samples.append(({"past": past, "new": new, "at": np.array([at])}, {"present": present}))
    return Case(model, samples)


def _two_profiles(path):
    large = {"x": Bounds((32, 16), (32, 16), (64, 16))}
    return Case(dense(path, "batch"), [dense_sample(batch) for batch in (4, 64, 1, 32)], [BATCHES, large])


PROFILES_OF_EVERY_TRAIT = [
    *("--profile=0", "--minShapes=x:1x16,shape:3x4", "--maxShapes=x:8x16,shape:3x4"),
    *("--profile=1", "--optShapes=x:64x16,shape:2x6"),
]


def every_trait(path):
    nodes = [
        node("MatMul", ["x", "w"], ["product"]),
        node("Add", ["brain", "brain"], ["brains"]),
        node("Not", ["in:0"], ["negated"]),
        node("Add", ["ids", "ids"], ["doubled"]),
        node("Mul", ["product", "scale"], ["y"]),
        node("Reshape", ["flat", "shape"], ["folded"]),
    ]
    brain, mask, ids = (ml_dtypes.bfloat16, [2]), ("bool", [2]), ("int64", [2])
    inputs = {"x": ("float32", ["batch", 16]), "brain": brain, "in:0": mask, "ids": ids, "scale": ("float32", [])}
    inputs |= {"flat": ("float32", [12]), "shape": ("int64", [2])}
    outputs = {"y": inputs["x"], "brains": brain, "negated": mask, "doubled": ids, "folded": ("float32", ["a", "b"])}
    return save(path, nodes, inputs, outputs, {"w": WEIGHTS}, external=True)


def two_regions(path):
    """Its regions are named up and down."""
    random = np.random.default_rng(0)
    shapes = {"a": (64, 128), "b": (128, 64)}
    nodes = [
        node("MatMul", ["x", "a"], ["h"], "/up/MatMul"),
        node("Relu", ["h"], ["r"]),
        node("MatMul", ["r", "b"], ["y"], "/down/MatMul"),
    ]
    tensor = ("float32", ["batch", 64])
    weights = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    return save(path, nodes, {"x": tensor}, {"y": tensor}, weights)


CASES = {
    "dynamic": lambda path: Case(dense(path, "batch"), [dense_sample(batch) for batch in (4, 8, 1)], [BATCHES]),
    "two-profiles": _two_profiles,
    "external-weights": lambda path: Case(dense(path, external=True), [dense_sample()]),
    "float16": _doubling("float16", [1.5, -2]),
    "bfloat16": _doubling(ml_dtypes.bfloat16, [1.5, -2]),
    "int64": _doubling("int64", [1 << 40, -3]),
    "scalar": _doubling("float32", 1.25),
    "bool": _booleans,
    "shape-input": _shape_input,
    "data-dependent": _data_dependent,
}
