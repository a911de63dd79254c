"""What a graph does with integers: which values are valid for each input, and which outputs are indices."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx_ir as ir
from onnx import GraphProto

from tuner.core.tensors import TensorSpec
from tuner.graph.editor import attribute

# Operands are (operator, position).
_MOVES = {"Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose"}
_KEEPS_VALUES = {(operator, 0) for operator in (*_MOVES, "Split", "Unsqueeze")} | {("Where", 1), ("Where", 2)}
_FORGETS_VALUES = {"ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape", "Size"}
_SHAPES = {("Reshape", 1), ("Expand", 1), ("Tile", 1), ("ConstantOfShape", 0), ("Resize", 3)}
_COUNTS = {("TopK", 1), ("OneHot", 1), ("Range", 1), ("Range", 2), ("Slice", 2), ("Slice", 4), ("Loop", 0)}
_LENGTHS = {("ReverseSequence", 1), ("RNN", 4), ("GRU", 4), ("LSTM", 4)}
_DIVISORS = {("Div", 1), ("Mod", 1)}
_ARITHMETIC = {"Abs", "Add", "Clip", "Concat", "CumSum", "Div", "MatMul", "Max", "Min", "Mod", "Mul", "Neg", "Sub"}
_ARITHMETIC |= {"ReduceMax", "ReduceMin", "ReduceSum", "Relu", "Sign", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}
_AXES = {("CumSum", 1), ("ReduceMax", 1), ("ReduceMin", 1), ("ReduceSum", 1)}
_TAKES_ANY = {"ConvInteger", "DequantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"}
_SCATTERS = ("Scatter", "ScatterElements")
_INDEXES: dict[tuple[str, int], tuple[int, int | str]] = {
    **{(operator, 1): (0, "axis") for operator in ("Gather", "GatherElements", *_SCATTERS)},
    **{(operator, 1): (0, "batch_dims") for operator in ("GatherND", "ScatterND")},
    **{(operator, 1): (0, 1) for operator in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")},
    ("RoiAlign", 2): (0, 0),
    ("ArrayFeatureExtractor", 1): (0, -1),
    ("GatherBlockQuantized", 1): (0, "gather_axis"),
    ("RotaryEmbedding", 1): (2, 0),
    ("RotaryEmbedding", 3): (1, 0),
    ("EmbedLayerNormalization", 0): (2, 0),
    ("EmbedLayerNormalization", 1): (4, 0),
    ("EmbedLayerNormalization", 8): (3, 0),
}
"""The position of the operand that each one indexes, and the axis or the attribute that names it."""
_PICKS = {("ArgMax", 0): True, ("ArgMin", 0): True, ("TopK", 1): True, ("MaxPool", 1): True}
_PICKS |= {("NonMaxSuppression", 0): False}
"""The results that are indices, and whether each has a place of its own."""
_KEEPS_INDICES = _MOVES | {"Add", "Concat", "Div", "GatherElements", "GatherND", "Mod", "Mul", "Split", "Sub"}
_KEEPS_INDICES |= {"ArrayFeatureExtractor", "Unsqueeze", "Where"}


@dataclass
class Use:
    """The demands on one integer input."""

    is_shape: bool = False
    positive: bool = False
    """It is a count, a length or a divisor."""
    opaque: bool = False
    """It reaches an index, or an operator whose demands are unknown, by a way that changes or hides its range."""
    distinct: bool = False
    """It says where to write, and the order of two writes to one place is undefined."""
    indexed: list[tuple[str, int]] = field(default_factory=list)
    """The tensors, and their axes, that it indexes."""


def integer_uses(graph: GraphProto, inputs: Iterable[TensorSpec]) -> dict[str, Use]:
    integers = [spec for spec in inputs if "int" in spec.dtype]
    if not integers:
        return {}
    try:
        values = {value.name: value for value in ir.serde.deserialize_graph(graph).inputs}
    except (ir.serde.SerdeError, ValueError):
        # Saying what is wrong with such a graph is left to the back end.
        return {spec.name: Use(opaque=True) for spec in integers}
    return {spec.name: _trace(values[spec.name], spec) if spec.name in values else Use() for spec in integers}


def _trace(start: ir.Value, spec: TensorSpec) -> Use:
    use = Use()
    # Each tensor that depends on the input's values, and whether it still holds those very values.
    seen = {(start, True)}
    pending = list(seen)
    while pending:
        value, intact = pending.pop()
        for node, position in value.uses():
            onward = _follow(node, position, intact, use)
            reached = {(output, onward) for output in node.outputs if onward is not None} - seen
            seen |= reached
            pending += reached
    is_short_list = spec.dims is not None and len(spec.dims) <= 1 and all(isinstance(n, int) for n in spec.dims)
    use.is_shape &= is_short_list and spec.dtype in ("int32", "int64")
    return use


def _follow(node: ir.Node, position: int, intact: bool, use: Use) -> bool | None:
    """Record one use. Returns whether the node's outputs hold the values intact, or None to stop here."""
    operator, operand = node.op_type, (node.op_type, position)
    if operator in _FORGETS_VALUES | _TAKES_ANY or (operator == "Cast" and not _is_integer(attribute(node, "to"))):
        return None
    if operand in _KEEPS_VALUES or operator == "Concat":
        return intact
    use.is_shape |= intact and operand in _SHAPES
    use.positive |= operand in _SHAPES | _COUNTS | _LENGTHS | _DIVISORS
    use.distinct |= position == 1 and operator in (*_SCATTERS, "ScatterND")
    if operator in _ARITHMETIC and operand not in _AXES:
        return False
    table, axis = _INDEXES.get(operand, (len(node.inputs), 0))
    if intact and table < len(node.inputs) and (indexed := node.inputs[table]) is not None:
        first = attribute(node, axis, 0) if isinstance(axis, str) else axis
        use.indexed += [(str(indexed.name), first + step) for step in range(_axes_indexed(node))]
    else:
        use.opaque = True
    return None


def _is_integer(to: object) -> bool:
    return any(to == dtype and "INT" in dtype.name for dtype in ir.DataType)


def _axes_indexed(node: ir.Node) -> int:
    """Where an index's length is not declared, it may run over every axis."""
    if not node.op_type.endswith("ND"):
        return 1
    shape = node.inputs[1].shape if node.inputs[1] is not None else None
    return shape[-1] if shape and isinstance(shape[-1], int) else 8


def index_outputs(graph: ir.Graph) -> dict[str, bool]:
    """The outputs that are indices picked by comparing floats, which a rounding error can change outright.

    True where each has a place of its own, and False for a selection whose order and length may vary.
    """
    picked: dict[ir.Value, bool] = {}
    for node in graph:
        is_exact = any(value and value.dtype and _is_integer(value.dtype) for value in node.inputs[:1])
        onward = [picked[value] for value in node.inputs if value in picked and node.op_type in _KEEPS_INDICES]
        for position, output in enumerate(node.outputs):
            if (node.op_type, position) in _PICKS and not is_exact:
                picked[output] = _PICKS[node.op_type, position]
            elif onward and (node.inputs[0] in picked or (output.dtype and _is_integer(output.dtype))):
                is_scaled = node.op_type in _ARITHMETIC and output.dtype and not _is_integer(output.dtype)
                picked |= {} if is_scaled else {output: all(onward)}
    return {str(output.name): picked[output] for output in graph.outputs if output in picked}
