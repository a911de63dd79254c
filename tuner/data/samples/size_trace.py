"""Following concrete shapes through a graph, computing the small tensors from which other shapes are made.

ONNX's own inference stops at the first `Reshape` or `Slice` whose operands are computed, which in a transformer is at
its start.
"""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tuner.core.tensors import Shape
from tuner.graph.onnx_files import is_external, subgraphs

_MAX_COMPUTED_ELEMENTS = 64
"""Shapes, axes and indices into them are smaller than this. Anything larger is data."""
_INFERENCE_ERRORS = (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError)


class MisfitError(Exception):
    """The sizes of a node's operands do not go together."""


def trace_sizes(model: ModelProto) -> Iterator[tuple[str, Shape, int]]:
    """Each tensor whose size follows from the inputs': its name, shape and bytes. Raises MisfitError."""
    trace = _Trace(model)
    for node in model.graph.node:
        if not trace.can_follow(node):
            continue
        for name, kind in trace.infer(node).items():
            shape = _shape(kind)
            if shape is None:
                continue
            trace.types[name] = kind
            dtype = helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
            yield name, shape, math.prod(shape) * dtype.itemsize
        if all(map(trace.is_small, node.output)):
            # The reference operators raise any kind of error. What they cannot compute just stays unknown.
            with suppress(Exception):
                trace.compute(node)


def _shape(kind: TypeProto) -> Shape | None:
    tensor = kind.tensor_type
    if not (tensor.elem_type and tensor.HasField("shape")):
        return None
    if not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
        return None
    return tuple(dim.dim_value for dim in tensor.shape.dim)


def _operands(node: NodeProto) -> list[str]:
    return [name for name in node.input if name]


class _Trace:
    """The types of the tensors so far, and the values of the small ones."""

    def __init__(self, model: ModelProto) -> None:
        versions = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
        self._opset = max(versions, default=1)
        self.types = {value.name: value.type for value in model.graph.input}
        self._values: dict[str, TensorProto] = {}
        for tensor in model.graph.initializer:
            self.types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            if not is_external(tensor):
                self._values[tensor.name] = tensor

    def can_follow(self, node: NodeProto) -> bool:
        if node.domain or any(subgraphs(node)):
            return False
        return self.types.keys() >= set(_operands(node))

    def is_small(self, name: str) -> bool:
        if name not in self.types:
            return False
        shape = _shape(self.types[name])
        return shape is not None and math.prod(shape) <= _MAX_COMPUTED_ELEMENTS

    def infer(self, node: NodeProto) -> dict[str, TypeProto]:
        types = {name: self.types[name] for name in _operands(node)}
        known = {name: self._values[name] for name in types if name in self._values}
        imports = [helper.make_opsetid("", self._opset)]
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opset)
            return onnx.shape_inference.infer_node_outputs(schema, node, types, known, opset_imports=imports)
        except _INFERENCE_ERRORS as error:
            # Runtimes forgive much that inference does not, but never this.
            if "Incompatible dimensions" not in str(error):
                return {}
        shapes = [str(list(_shape(kind) or ())) for kind in types.values()]
        raise MisfitError(f"its {node.op_type} {node.name or node.output[0]!r} would be given {' and '.join(shapes)}")

    def compute(self, node: NodeProto) -> None:
        feeds = {name: numpy_helper.to_array(self._values[name]) for name in node.input if name in self._values}
        if node.op_type in ("Shape", "Size"):
            shape = _shape(self.types[node.input[0]])
            if shape is not None:
                feeds = {node.input[0]: np.broadcast_to(False, shape)}
        if "Random" in node.op_type or not feeds.keys() >= set(_operands(node)):
            return
        # Given a bare node, the evaluator takes its newest version whatever the opset.
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
        graph = helper.make_graph([node], "step", [], outputs)
        results = ReferenceEvaluator(graph, opsets={"": self._opset}).run(None, feeds)
        for name, result in zip(node.output, results, strict=True):
            self._values[name] = numpy_helper.from_array(np.asarray(result), name)
