"""Attention with no mask, as encoders of sound and images have it, as one operator.

The runtime's kernel for that case works through the scores in blocks that fit the CPU's cache. As exported, all of them
are written to memory and read back twice: 54 MB for each layer of Whisper's smallest encoder.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx_ir as ir
from onnx import ModelProto

from tuner.backends.ort.decoders.matcher import Matcher, maker
from tuner.graph.editor import attribute, operand, sole_reader
from tuner.graph.ir_model import open_graph, save
from tuner.graph.outline import read_outline

_RANK = 4
"""Batch × heads × tokens × channels."""
_MIN_OPSET = 13
"""From which Softmax works along one axis."""
_TOKENS_FIRST, _TOKENS_FIRST_FROM_TRANSPOSED = (0, 2, 1, 3), (0, 3, 1, 2)


@dataclass(frozen=True)
class _Attention:
    """What its two products read."""

    queries: ir.Value
    transposed_keys: ir.Value
    values: ir.Value
    heads: int
    scale: float


def _may_have(model: ModelProto) -> bool:
    """A quick look: a Softmax reads a product or a scaled one, and none reads what may be a masked one."""
    if max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0) < _MIN_OPSET:
        return False
    makers = {name: node.op_type for node in model.graph.node for name in node.output}
    read = {makers.get(node.input[0]) for node in model.graph.node if node.op_type == "Softmax"}
    return bool(read & {"MatMul", "Mul", "Div"}) and not read & {"Add", "Where"}


def is_in(source: Path) -> bool:
    if not _may_have(read_outline(source)):
        return False
    graph = Matcher(open_graph(source), source.parent)
    return any(_ending_in(graph, node) for node in graph.nodes("MatMul"))


def fuse(source: Path, path: Path) -> bool:
    """Write the fused model to `path`, unless nothing fuses."""
    if not _may_have(read_outline(source)):
        return False
    model = open_graph(source)
    graph = Matcher(model, source.parent)
    is_changed = False
    for node in graph.nodes("MatMul"):
        attention = _ending_in(graph, node)
        if attention:
            graph.replace(node.outputs[0], partial(_fused, graph, node, attention))
            is_changed = True
    if is_changed:
        graph.finish()
        save(model, source.parent, path)
    return is_changed


def _ending_in(graph: Matcher, mixing: ir.Node) -> _Attention | None:
    """`mixing` may multiply probabilities and values."""
    softmax = maker(mixing.inputs[0], "Softmax")
    if not softmax or attribute(softmax, "axis", -1) not in (-1, _RANK - 1) or not sole_reader(softmax.outputs[0]):
        return None
    scores, later_factor = graph.unscaled(operand(softmax, 0))
    product = maker(scores, "MatMul")
    if not product:
        return None
    queries, query_factor = graph.unscaled(operand(product, 0))
    keys, key_factor = graph.unscaled(operand(product, 1))
    values = operand(mixing, 1)
    shapes = [graph.shape(value) for value in (queries, keys, values)]
    # The products may broadcast over the batch or the heads, and the operator cannot.
    if any(len(shape) != _RANK or shape[:2] != shapes[0][:2] for shape in shapes):
        return None
    heads = shapes[0][1]
    if not isinstance(heads, int):
        return None
    return _Attention(queries, keys, values, heads, query_factor * key_factor * later_factor)


def _fused(graph: Matcher, place: ir.Node, attention: _Attention) -> ir.Value:
    """The runtime cancels these transposes against the exporter's."""

    def with_heads_joined(value: ir.Value, order: tuple[int, ...]) -> ir.Value:
        return graph.reshape(place, graph.add(place, "Transpose", value, perm=order), [0, 0, -1])

    mixed = graph.add(
        place,
        "com.microsoft.MultiHeadAttention",
        with_heads_joined(attention.queries, _TOKENS_FIRST),
        with_heads_joined(attention.transposed_keys, _TOKENS_FIRST_FROM_TRANSPOSED),
        with_heads_joined(attention.values, _TOKENS_FIRST),
        num_heads=attention.heads,
        scale=attention.scale,
    )
    return graph.add(place, "Transpose", graph.reshape(place, mixed, [0, 0, attention.heads, -1]), perm=_TOKENS_FIRST)
