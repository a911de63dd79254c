"""What a model's graph says without its weights and without a run: its tensors' sizes, and which are indices."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import onnx
import onnx.inliner
import onnx_ir as ir
from onnx import ModelProto, TensorProto

from tuner.core.tensors import Shape, TensorSpec
from tuner.graph.model import read_without_weights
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
        self._model = model

    @cached_property
    def _bytes(self) -> bytes:
        proto = read_without_weights(self._model)
        for tensor in all_tensors(proto):
            if math.prod(tensor.dims) > _MAX_KEPT_ELEMENTS:
                for field in _DATA:
                    tensor.ClearField(field)
                tensor.data_location = TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="weights")
        with suppress(*_INFERENCE_ERRORS):
            proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
        serialised: bytes = proto.SerializeToString()
        return serialised

    def has_operator(self, operator: str) -> bool:
        return any(node.op_type == operator for node in all_nodes(ModelProto.FromString(self._bytes).graph.node))

    def uses(self, inputs: Iterable[TensorSpec]) -> dict[str, Use]:
        return integer_uses(ModelProto.FromString(self._bytes).graph, inputs)

    def indices(self) -> dict[str, bool]:
        proto = ModelProto.FromString(self._bytes)
        if not any(node.op_type in _PICKERS for node in proto.graph.node):
            return {}
        with suppress(*_INFERENCE_ERRORS, ir.serde.SerdeError):
            return index_outputs(ir.serde.deserialize_graph(onnx.shape_inference.infer_shapes(proto).graph))
        return {}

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
        for value in (*proto.graph.output, *proto.graph.input):
            if value.type.HasField("tensor_type") and (value.name in inputs or value not in proto.graph.input):
                value.type.tensor_type.ClearField("shape")
                if value.name in inputs:
                    value.type.tensor_type.shape.SetInParent()
                    for size in inputs[value.name]:
                        value.type.tensor_type.shape.dim.add(dim_value=size)
        return proto
