"""Attention as exporters spell it, and where TensorRT keeps it in one kernel once its products are quantised.

The limits are what the compiler in TensorRT-RTX 1.7.1 does for compute capabilities 7.5 to 12.0. Beyond them it falls
back on separate kernels, which write out every score, while in fp16 it still fuses.
"""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tuner.core.tensors import Profile, Shape, Tensors
from tuner.graph.dependence import data_tensors
from tuner.graph.editor import attribute, operand, standard_type
from tuner.precision.plan import Measured

_INT8_HEAD_SIZES = (16, 32, 64)
_MAX_INT8_LENGTH = 512
_FP8_HEAD_SIZES = range(16, 257, 8)
_MIN_FP8_KEYS = 32
_RANK = 4
"""Batch, heads, positions and features."""
_SCALING = ("Div", "Mul")
_BEFORE_SOFTMAX = (*_SCALING, "Add", "Cast", "Flatten", "Max", "Reshape", "Sub", "Where")
_AFTER_SOFTMAX = ("Cast", "Dropout", "Identity", "Reshape", "Where")
_UPGRADED_SOFTMAX = ["Flatten", "Softmax", "Reshape"]
"""What ONNX's converter makes of a Softmax from before opset 13."""
_MAX_STEPS = 8
"""Between a product and the softmax. Exporters' longest spellings scale, reshape, mask twice and reshape again."""
_MERGING_HEADS = ("Cast", "Reshape", "Transpose")


@dataclass(frozen=True)
class Attention:
    """softmax(query × key) × value."""

    scores: ir.Node
    """The product of query and key."""
    steps: tuple[ir.Node, ...]
    """From that product to the next, the softmax included."""
    mix: ir.Node
    """The product of the softmax and the value."""

    @property
    def operands(self) -> list[tuple[ir.Node, int]]:
        return [(self.scores, 0), (self.scores, 1), (self.mix, 0), (self.mix, 1)]

    @property
    def is_plain(self) -> bool:
        """Whether it at most scales the scores and adds one mask. No other spelling is known to fuse in 8 bits."""
        kinds = [node.op_type for node in self.steps]
        if kinds[0] in _SCALING:
            del kinds[0]
        if kinds[0] == "Add":
            del kinds[0]
        # A fused kernel never writes its scores out.
        for node in (self.scores, *self.steps):
            if len(readers(node.outputs[0])) != 1 or node.outputs[0].is_graph_output():
                return False
        if kinds == _UPGRADED_SOFTMAX:
            return attribute(self.steps[-len(kinds)], "axis") in (_RANK - 1, -1)
        return kinds == ["Softmax"]

    @property
    def result(self) -> ir.Value:
        """With its heads merged again."""
        value = self.mix.outputs[0]
        while True:
            found = readers(value)
            if len(found) != 1 or standard_type(found[0]) not in _MERGING_HEADS or value.is_graph_output():
                return value
            value = found[0].outputs[0]

    @property
    def unsplit_value(self) -> ir.Value | None:
        """The value before it is split into heads, where those are merged in the same order and read nowhere else."""
        swap = operand(self.mix, 1).producer()
        split = operand(swap, 0).producer() if swap and _swaps_heads(swap) else None
        merge = self.result.producer()
        if not (swap and split and merge and standard_type(split) == standard_type(merge) == "Reshape"):
            return None
        swap_back = operand(merge, 0).producer()
        if not (swap_back and _swaps_heads(swap_back) and operand(swap_back, 0).producer() is self.mix):
            return None
        for value in (operand(split, 0), *split.outputs, *swap.outputs):
            if len(readers(value)) != 1 or value.is_graph_output():
                return None
        return operand(split, 0)


def _swaps_heads(node: ir.Node) -> bool:
    return standard_type(node) == "Transpose" and tuple(attribute(node, "perm", ())) == (0, 2, 1, 3)


def readers(value: ir.Value) -> list[ir.Node]:
    """Of its values, and not just of its shape."""
    return [node for node in value.consumers() if node.op_type != "Shape"]


def find_attentions(graph: ir.Graph) -> list[Attention]:
    """In the graph as it is now, with the casts that another format of the route may have put before its products."""
    data = data_tensors(graph)
    found = []
    for node in graph.all_nodes():
        if _multiplies_data(node, data):
            attention = _attention_from(node, data)
            if attention:
                found.append(attention)
    return found


def _multiplies_data(node: ir.Node, data: Container[ir.Value]) -> bool:
    return standard_type(node) == "MatMul" and all(value in data for value in node.inputs)


def _attention_from(scores: ir.Node, data: Container[ir.Value]) -> Attention | None:
    before, softmax = _follow(scores, _BEFORE_SOFTMAX)
    if not softmax or standard_type(softmax) != "Softmax":
        return None
    after, mix = _follow(softmax, _AFTER_SOFTMAX)
    if not mix or not _multiplies_data(mix, data):
        return None
    return Attention(scores, (*before, softmax, *after), mix)


def _follow(start: ir.Node, kinds: Sequence[str]) -> tuple[list[ir.Node], ir.Node | None]:
    """The nodes of these kinds that its result passes through, and the one that it then reaches."""
    passed: list[ir.Node] = []
    node = start
    while len(passed) <= _MAX_STEPS:
        found = [reader for reader in readers(node.outputs[0]) if reader.op_type != "IsNaN"]
        if len(found) != 1:
            break
        node = found[0]
        if standard_type(node) not in kinds:
            return passed, node
        passed.append(node)
    return passed, None


def shaped_tensors(attention: Attention) -> list[ir.Value]:
    """Those whose shapes `fuses` needs: the query and the value."""
    return [operand(attention.scores, 0), operand(attention.mix, 1)]


def fuses(element: ir.DataType, query: Measured, value: Measured) -> bool:
    """Whether attention of these sizes stays one kernel in that type, at every length that the engine must take."""
    if len(query.shape) != _RANK or len(value.shape) != _RANK or not query.stretch:
        return False
    queries, head_size = query.shape[-2:]
    keys, value_size = value.shape[-2:]
    if value_size != head_size:
        return False
    least, most = query.stretch
    if element.is_floating_point():
        return head_size in _FP8_HEAD_SIZES and round(keys * least) >= _MIN_FP8_KEYS
    return head_size in _INT8_HEAD_SIZES and round(max(queries, keys) * most) <= _MAX_INT8_LENGTH


def add_stretches(measured: Iterable[Measured], samples: Iterable[Tensors], profiles: Sequence[Profile]) -> None:
    """An engine is compiled for its profiles, which may go well beyond the samples."""
    shaped = [found for found in measured if found.shape]
    if not shaped:
        return
    largest: dict[str, Shape] = {}
    for sample in samples:
        for name, array in sample.items():
            largest[name] = tuple(map(max, array.shape, largest.get(name, array.shape)))
    for found in shaped:
        found.stretch = stretch(largest, profiles, batch=found.shape[0])


def stretch(largest: Mapping[str, Shape], profiles: Sequence[Profile], batch: int) -> tuple[float, float] | None:
    """The least and the most that a length can be, over what it is at the `largest` shapes. None where that is unknown.

    A length is taken to grow no faster than some input does, over all its axes but the batch.
    """
    least = most = 1.0
    for profile in profiles:
        for name, bounds in profile.items():
            seen = largest.get(name, ())
            # A shape input's bounds are its values, which say nothing here.
            if len(seen) != len(bounds.max) or 0 in seen:
                return None
            first = 1 if len(seen) > 1 and seen[0] == batch else 0
            size = math.prod(seen[first:])
            least = min(least, math.prod(bounds.min[first:]) / size)
            most = max(most, math.prod(bounds.max[first:]) / size)
    return least, most
