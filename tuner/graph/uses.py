"""What a graph does with each integer input, which says what values are valid for it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from onnx import GraphProto, NodeProto, TensorProto

from tuner.core.tensors import TensorSpec
from tuner.graph.onnx_files import all_nodes

# Operands are (operator, position).
_MOVES = {"Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose"}
_KEEPS_VALUES = {(operator, 0) for operator in (*_MOVES, "Split", "Unsqueeze")} | {("Where", 1), ("Where", 2)}
_FORGETS_VALUES = {"ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape", "Size"}
_INDEXES_AXIS = {(operator, 1) for operator in ("Gather", "GatherElements", "Scatter", "ScatterElements")}
_SHAPES = {("Reshape", 1), ("Expand", 1), ("Tile", 1), ("ConstantOfShape", 0), ("Resize", 3)}
_COUNTS = {("TopK", 1), ("OneHot", 1), ("Range", 1), ("Range", 2), ("Slice", 2), ("Slice", 4), ("Loop", 0)}
_DIVISORS = {("Div", 1), ("Mod", 1)}
_ARITHMETIC = {"Abs", "Add", "Clip", "Concat", "CumSum", "Div", "MatMul", "Max", "Min", "Mod", "Mul", "Neg", "Sub"}
_ARITHMETIC |= {"ReduceMax", "ReduceMin", "ReduceSum", "Relu", "Sign", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}
_TAKES_ANY = {"ConvInteger", "DequantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"}
_NOT_INTEGERS = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE, TensorProto.BOOL}


@dataclass
class Use:
    """The demands on one integer input."""

    is_shape: bool = False
    positive: bool = False
    """It is a count or a divisor."""
    opaque: bool = False
    """It reaches an index, or an operator whose demands are unknown, by a way that changes or hides its range."""
    limit: int | None = None
    """The length of the shortest table that it indexes."""
    indexed: list[tuple[str, int]] = field(default_factory=list)
    """The inputs, and their axes, that it indexes."""


def integer_uses(graph: GraphProto, inputs: Iterable[TensorSpec]) -> dict[str, Use]:
    specs = {spec.name: spec for spec in inputs}
    integers = [spec for spec in specs.values() if "int" in spec.dtype]
    if not integers:
        return {}
    tracer = _Tracer(graph, specs)
    return {spec.name: tracer.trace(spec) for spec in integers}


def _attribute(node: NodeProto, name: str) -> int:
    return next((int(attribute.i) for attribute in node.attribute if attribute.name == name), 0)


class _Tracer:
    """Follows an input's values through the graph."""

    def __init__(self, graph: GraphProto, inputs: dict[str, TensorSpec]) -> None:
        self._inputs = inputs
        self._readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        self._tables = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
        for node in all_nodes(graph.node):
            for position, name in enumerate(node.input):
                self._readers[name].append((node, position))
            if node.output and (dims := self._table_made_by(node)):
                self._tables[node.output[0]] = dims

    def _table_made_by(self, node: NodeProto) -> tuple[int, ...] | None:
        if node.op_type == "Constant" and node.attribute:
            return tuple(node.attribute[0].t.dims)
        if node.op_type in ("Cast", "DequantizeLinear", "Identity") and node.input:
            return self._tables.get(node.input[0])
        return None

    def trace(self, spec: TensorSpec) -> Use:
        use = Use()
        # Each tensor that depends on the input's values, and whether it still holds those very values.
        seen = {(spec.name, True)}
        pending = list(seen)
        while pending:
            name, intact = pending.pop()
            for node, position in self._readers[name]:
                onward = self._follow(node, position, intact, use)
                reached = {(output, onward) for output in node.output if output and onward is not None} - seen
                seen |= reached
                pending += reached
        is_short_list = spec.dims is not None and len(spec.dims) <= 1 and all(isinstance(n, int) for n in spec.dims)
        use.is_shape &= is_short_list and spec.dtype in ("int32", "int64")
        return use

    def _follow(self, node: NodeProto, position: int, intact: bool, use: Use) -> bool | None:
        """Record one use. Returns whether the node's outputs hold the values intact, or None to stop here."""
        operator, operand = node.op_type, (node.op_type, position)
        if operator in _FORGETS_VALUES | _TAKES_ANY or (operator == "Cast" and _attribute(node, "to") in _NOT_INTEGERS):
            return None
        if operand in _KEEPS_VALUES or operator == "Concat":
            return intact
        use.is_shape |= intact and operand in _SHAPES
        use.positive |= operand in _SHAPES or operand in _COUNTS or operand in _DIVISORS
        if operator in _ARITHMETIC:
            return False
        if not (intact and operand in _INDEXES_AXIS and self._bound(node, use)):
            use.opaque = True
        return None

    def _bound(self, node: NodeProto, use: Use) -> bool:
        table, axis = node.input[0], _attribute(node, "axis")
        dims = self._tables.get(table, ())
        if -len(dims) <= axis < len(dims):
            use.limit = min(dims[axis], use.limit or dims[axis])
            return True
        if table in self._inputs:
            use.indexed.append((table, axis))
            return True
        return False
