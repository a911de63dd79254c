"""Small models, and a harness that prepares and checks samples as a sweep would."""

import json
import tempfile
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tuner.backends.reference import reference_runner
from tuner.core.errors import TunerError
from tuner.core.plain import from_plain, to_json
from tuner.data.accuracy.gate import make_gate
from tuner.data.accuracy.result import Checked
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


def parse_model(folder, graph, opset=17, **weights):
    """From ONNX's text form."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "local" : 1]>{graph}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def decoder(folder, calls, layers=1, lengths=("s", "p", "t")):
    """A model with a key-value cache, and in `in` a sample for each pair of new and past lengths."""
    new, past, total = lengths
    draw = np.random.default_rng(0)
    pasts = {f"past.{layer}.{part}": [1, past, 8] for layer in range(layers) for part in ("key", "value")}
    presents = {name.replace("past", "present"): [1, total, 8] for name in pasts}
    nodes = [node("Concat", [old, "x"], [name], axis=1) for old, name in zip(pasts, presents, strict=True)]
    nodes += [node("Mul", ["present.0.key", "mask"], ["seen"]), node("ReduceMean", ["seen"], ["context"])]
    nodes += [node("Add", ["x", "context"], ["hidden"]), node("MatMul", ["hidden", "w"], ["logits"])]
    inputs = {"x": [1, new, 8], "mask": [1, total, 1]} | pasts
    (folder / "in").mkdir()
    for index, (s, p) in enumerate(calls):
        sample = {name: draw.standard_normal((1, s if name == "x" else p, 8), "f") for name in inputs}
        np.savez(folder / "in" / f"{index}.npz", **sample | {"mask": np.ones((1, s + p, 1), "f")})
    weights = {"w": draw.standard_normal((8, 50), "f")}
    return save_model(folder, nodes, inputs, {"logits": [1, new, 50]} | presents, weights)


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

    def gate(self, default=None, reduced=False, **changes):
        return make_gate(replace(self.settings, **changes), default, reduced)

    def check_with(self, change):
        """`change` edits the model's own outputs, given those and the sample's number."""
        run, numbers = reference_runner(self.model), count()

        def changed(inputs):
            outputs = run(inputs)
            change(outputs, next(numbers))
            return outputs

        return from_plain(json.loads(to_json(self.check(changed))), Checked)

    def check(self, run=None, default=None):
        return check(run or reference_runner(self.model), self.plan, self.folder, self.settings, default)


def prepare(model, supplied=None, begin=lambda step: None, **flags):
    """Paths in the flags are relative to the model's folder."""
    settings = read_settings(flags, model.parent)
    folder = Path(tempfile.mkdtemp(dir=model.parent))
    plan = prepare_samples(settings, model, read_interface(model), folder, supplied=supplied, begin=begin)
    return Prepared(model, settings, plan, folder)


def refusal(model, **flags):
    with pytest.raises(TunerError) as caught:
        prepare(model, **flags)
    return str(caught.value)
