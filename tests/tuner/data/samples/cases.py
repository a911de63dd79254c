"""Small models, and a harness that prepares and checks samples as a sweep would."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tuner.backends.reference import reference_runner
from tuner.core.errors import TunerError
from tuner.data.checking import check
from tuner.data.elements import dtype_named
from tuner.data.samples.plan import SamplePlan
from tuner.data.samples.prepare import prepare_samples
from tuner.data.samples.store import read_inputs, read_references
from tuner.graph.model import read_interface
from tuner.settings import Settings
from tuner.settings.forms import read_settings

TYPES = [
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64)),
    *("bool", "float16", "float32", "float64", "bfloat16", "complex64", "complex128", "object"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn"),
]
node = helper.make_node


def save_model(folder, nodes, inputs, outputs, weights=None, **options):
    """Inputs and outputs map a name to its dimensions, or to (type, dimensions) where it is not float32."""

    def declare(name, entry):
        dtype, dims = entry if isinstance(entry, tuple) else ("float32", entry)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype_named(dtype)), dims)

    graph = helper.make_graph(
        nodes,
        "case",
        [declare(*item) for item in inputs.items()],
        [declare(*item) for item in outputs.items()],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("plugins", 1)]
    path = folder / "model.onnx"
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path, **options)
    return path


def unary(folder, dims=("batch", 4), operator="Neg", name="x", dtype="float32"):
    """`Plugin` is an operator that ONNX Runtime cannot run."""
    step = node(operator, [name], ["y"], domain="plugins" if operator == "Plugin" else None)
    return save_model(folder, [step], {name: (dtype, list(dims))}, {"y": (dtype, list(dims))})


def two_outputs(folder, dims=("batch", 4)):
    nodes = [node("Add", ["a", "b"], ["sum"]), node("Sub", ["a", "b"], ["gap"])]
    return save_model(folder, nodes, {"a": list(dims), "b": list(dims)}, {"sum": list(dims), "gap": list(dims)})


def ramp(*shape, start=1):
    return np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape)


def save_samples(folder, arrays, name="x"):
    folder.mkdir()
    for index, array in enumerate(arrays):
        np.savez(folder / f"sample{index}.npz", **{name: array})


@dataclass
class Prepared:
    model: Path
    settings: Settings
    plan: SamplePlan
    folder: Path

    @property
    def notes(self):
        return "\n".join(self.plan.notes)

    @property
    def shapes(self):
        return [sample.shapes for sample in self.plan.samples]

    def inputs(self, index=0):
        return read_inputs(self.folder, index)

    def references(self, index=0):
        return read_references(self.folder, index).tensors

    def check(self, run=None, default=None):
        return check(run or reference_runner(self.model), self.plan, self.folder, self.settings, default)


def prepare(model, supplied=None, **flags):
    """Paths in the flags are relative to the model's folder."""
    settings = read_settings(flags, model.parent)
    folder = Path(tempfile.mkdtemp(dir=model.parent))
    plan = prepare_samples(settings, model, read_interface(model), folder, supplied=supplied)
    return Prepared(model, settings, plan, folder)


def refusal(model, **flags):
    with pytest.raises(TunerError) as caught:
        prepare(model, **flags)
    return str(caught.value)
