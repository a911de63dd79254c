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


class MisfitError(Exception):
    """The sizes of a node's operands do not go together."""


def trace_sizes(model: ModelProto) -> Iterator[tuple[str, Shape, int]]:
    """Each tensor whose size follows from the inputs': its name, shape and bytes. Raises MisfitError."""
    graph = model.graph
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=1)
    types = {value.name: value.type for value in graph.input}
    types |= {each.name: helper.make_tensor_type_proto(each.data_type, each.dims) for each in graph.initializer}
    values = {tensor.name: tensor for tensor in graph.initializer if not is_external(tensor)}
    for node in graph.node:
        operands = [name for name in node.input if name]
        if node.domain or any(subgraphs(node)) or not all(name in types for name in operands):
            continue
        for name, found in _infer(node, opset, {name: types[name] for name in operands}, values).items():
            if (shape := _shape(found)) is not None:
                types[name] = found
                yield (
                    name,
                    shape,
                    math.prod(shape) * helper.tensor_dtype_to_np_dtype(found.tensor_type.elem_type).itemsize,
                )
        shapes = [_shape(types[name]) if name in types else None for name in node.output]
        if all(shape is not None and math.prod(shape) <= _MAX_COMPUTED_ELEMENTS for shape in shapes):
            # The reference operators raise any kind of error. What they cannot compute just stays unknown.
            with suppress(Exception):
                values |= _compute(node, opset, types, values)


def _shape(kind: TypeProto) -> Shape | None:
    tensor = kind.tensor_type
    is_known = tensor.elem_type and tensor.HasField("shape") and all(d.HasField("dim_value") for d in tensor.shape.dim)
    return tuple(dim.dim_value for dim in tensor.shape.dim) if is_known else None


def _infer(
    node: NodeProto, opset: int, types: dict[str, TypeProto], values: dict[str, TensorProto]
) -> dict[str, TypeProto]:
    try:
        known = {name: values[name] for name in types if name in values}
        schema, imports = onnx.defs.get_schema(node.op_type, opset), [helper.make_opsetid("", opset)]
        return onnx.shape_inference.infer_node_outputs(schema, node, types, known, opset_imports=imports)
    except (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        # Runtimes forgive much that inference does not, but never this.
        if "Incompatible dimensions" not in str(error):
            return {}
    shapes = " and ".join(str(list(_shape(kind) or ())) for kind in types.values())
    raise MisfitError(f"its {node.op_type} {node.name or node.output[0]!r} would be given {shapes}")


def _compute(
    node: NodeProto, opset: int, types: dict[str, TypeProto], values: dict[str, TensorProto]
) -> dict[str, TensorProto]:
    feeds = {name: numpy_helper.to_array(values[name]) for name in node.input if name in values}
    if node.op_type in ("Shape", "Size") and (shape := _shape(types[node.input[0]])) is not None:
        feeds = {node.input[0]: np.broadcast_to(False, shape)}
    if "Random" in node.op_type or not all(name in feeds for name in node.input if name):
        return {}
    # Given a bare node, the evaluator takes its newest version whatever the opset.
    graph = helper.make_graph([node], "step", [], [helper.make_empty_tensor_value_info(name) for name in node.output])
    results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
    return {
        name: numpy_helper.from_array(np.asarray(each), name) for name, each in zip(node.output, results, strict=True)
    }
