"""What a model's graph says without its weights and without a run: its tensors' sizes, and what its outputs are."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import onnx
import onnx.inliner
import onnx_ir as ir
from onnx import ModelProto, TensorProto

from tuner.backends.reference import reference_runner
from tuner.core.tensors import Runner, Shape, TensorSpec
from tuner.data.accuracy.heads import read_heads
from tuner.data.accuracy.layout import Head
from tuner.graph.model import read_without_weights
from tuner.graph.noise import fix_noise, random_nodes
from tuner.graph.onnx_files import all_graphs, all_nodes, all_tensors
from tuner.graph.uses import Use, index_outputs, integer_uses

Sizes = dict[str, tuple[int | None, ...]]
"""Each tensor's shape, as far as it is known."""
_MAX_KEPT_ELEMENTS = 1024
_DATA = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")
_PICKERS = {"ArgMax", "ArgMin", "TopK", "MaxPool", "NonMaxSuppression"}
_INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)


class Skeleton:
    """Reads the model when it is first asked."""

    def __init__(self, model: Path) -> None:
        self.model = model

    @cached_property
    def _bytes(self) -> bytes:
        proto = read_without_weights(self.model)
        for tensor in all_tensors(proto):
            if math.prod(tensor.dims) > _MAX_KEPT_ELEMENTS:
                for field in _DATA:
                    tensor.ClearField(field)
                tensor.data_location = TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="weights")
        with suppress(*_INFERENCE_ERRORS):
            if proto.functions:
                proto = onnx.inliner.inline_local_functions(proto)
        serialised: bytes = proto.SerializeToString()
        return serialised

    def has_operator(self, operator: str) -> bool:
        return any(node.op_type == operator for node in all_nodes(ModelProto.FromString(self._bytes).graph.node))

    def noise(self) -> Mapping[str, Iterable[str]]:
        return random_nodes(self.model)

    def reference(self, fixed_noise: bool, scratch: Path) -> "Callable[[], Runner]":
        model = self.model
        if fixed_noise:
            model = fix_noise(model, scratch)
        return partial(reference_runner, model)

    def uses(self, inputs: Iterable[TensorSpec]) -> dict[str, Use]:
        return integer_uses(ModelProto.FromString(self._bytes).graph, inputs)

    def heads(self, inputs: Mapping[str, Shape]) -> dict[str, Head]:
        """What the graph says of each output. `inputs` are the shapes of one sample."""
        proto = ModelProto.FromString(self._bytes)
        picks_indices = any(node.op_type in _PICKERS for node in proto.graph.node)
        try:
            if picks_indices:
                proto = onnx.shape_inference.infer_shapes(proto)
            graph = ir.serde.deserialize_graph(proto.graph)
        except (*_INFERENCE_ERRORS, ir.serde.SerdeError):
            # Saying what is wrong with such a graph is left to the back end.
            return {}
        heads = read_heads(graph, cache(partial(self._traced_shapes, inputs)))
        if picks_indices:
            for name, has_own_place in index_outputs(graph).items():
                heads[name] = replace(heads[name], index="placed" if has_own_place else "unordered")
        return heads

    def _traced_shapes(self, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
        # Imported here, since onnx's reference operators are slow to load.
        from tuner.data.samples.size_trace import MisfitError, trace_sizes

        shapes = {}
        with suppress(MisfitError):
            for name, shape, _ in trace_sizes(self.at(inputs)):
                shapes[name] = shape
        return shapes

    def sizes(self, inputs: Mapping[str, Shape]) -> Sizes:
        proto = self.at(inputs)
        with suppress(*_INFERENCE_ERRORS):
            proto = onnx.shape_inference.infer_shapes(proto)
        sizes: Sizes = {}
        for graph in all_graphs(proto.graph):
            sizes |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
            for value in (*graph.input, *graph.value_info, *graph.output):
                if value.type.tensor_type.HasField("shape"):
                    dims = value.type.tensor_type.shape.dim
                    sizes[value.name] = tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in dims)
        return sizes

    def at(self, inputs: Mapping[str, Shape]) -> ModelProto:
        """The model with these input shapes. Declared shapes of other tensors are dropped, as they may be stale."""
        proto: ModelProto = ModelProto.FromString(self._bytes)
        del proto.graph.value_info[:]
        for value in proto.graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        for value in proto.graph.input:
            if value.type.HasField("tensor_type") and value.name in inputs:
                tensor = value.type.tensor_type
                tensor.ClearField("shape")
                tensor.shape.SetInParent()
                for size in inputs[value.name]:
                    tensor.shape.dim.add(dim_value=size)
        return proto
