"""The operators that the first release put into regions. This describes stored files, so it must never change."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from tuner.graph.editor import attribute, standard_type, subgraphs

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Operator:
    """A convolution or a matrix product with fixed float32 weights."""

    node: ir.Node
    weight_shape: Shape

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type.startswith("Conv")

    @property
    def size(self) -> int:
        return math.prod(self.weight_shape)

    @property
    def matrix_shape(self) -> Shape:
        """Inputs by outputs."""
        if attribute(self.node, "transB"):
            return self.weight_shape[::-1]
        return self.weight_shape


@dataclass(frozen=True)
class _Constant:
    """What is known of a fixed tensor without reading it."""

    shape: Shape
    dtype: ir.DataType


def heavy_operators(graph: ir.Graph, on_cpu: bool, is_nested: bool = False) -> list[Operator]:
    """Those of the graph itself, then those of its loops and branches."""
    found = []
    for node in graph:
        if standard_type(node) in _convertible(on_cpu, is_nested):
            operator = _operator(node)
            if operator:
                found.append(operator)
    for node in graph:
        for inner in subgraphs(node):
            found += heavy_operators(inner, on_cpu, is_nested=True)
    return found


def _convertible(on_cpu: bool, is_nested: bool) -> tuple[str, ...]:
    if on_cpu and is_nested:
        return "MatMul", "Gemm"
    if on_cpu:
        return "MatMul", "Gemm", "Conv"
    if is_nested:
        return ()
    return "MatMul", "Gemm", "Conv", "ConvTranspose"


def _operator(node: ir.Node) -> Operator | None:
    data, weight_value, bias = (*node.inputs, None, None, None)[:3]
    weight = _constant(weight_value)
    if data is None or _constant(data) or _is_dequantised(data):
        return None
    if weight is None or weight.dtype != ir.DataType.FLOAT or 0 in weight.shape:
        return None
    operator = Operator(node, weight.shape)
    if operator.is_convolution:
        has_fixed_bias = bias is None or _constant(bias) is not None
        is_taken = len(weight.shape) > 2 and has_fixed_bias
    else:
        is_taken = len(weight.shape) == 2 and not attribute(node, "transA")
    return operator if is_taken else None


def _is_dequantised(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and node.op_type == "DequantizeLinear"


def _constant(value: ir.Value | None) -> _Constant | None:
    if value is None:
        return None
    tensor = _stored_tensor(value)
    if tensor is not None:
        return _Constant(tuple(tensor.shape.numpy()), tensor.dtype)
    node = value.producer()
    if node is None or not node.inputs:
        return None
    kind = standard_type(node)
    if kind == "Identity":
        return _constant(node.inputs[0])
    if kind == "Transpose":
        return _transposed(_constant(node.inputs[0]), attribute(node, "perm"))
    if kind == "ConstantOfShape" and "value" in node.attributes:
        sizes = _stored_tensor(node.inputs[0])
        if sizes is not None:
            return _Constant(tuple(sizes.numpy().ravel().tolist()), node.attributes["value"].as_tensor().dtype)
    return None


def _stored_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    if value is None:
        return None
    node = value.producer()
    if node is None:
        return value.const_value
    if standard_type(node) == "Constant" and "value" in node.attributes:
        return node.attributes["value"].as_tensor()
    return None


def _transposed(source: _Constant | None, order: Shape | None) -> _Constant | None:
    if source is None:
        return None
    axes = list(range(len(source.shape)))
    chosen = order or axes[::-1]
    if sorted(chosen) != axes:
        return None
    return _Constant(tuple(source.shape[axis] for axis in chosen), source.dtype)
