"""Which tensors and nodes depend on which."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import product

import onnx_ir as ir

from tuner.graph.editor import attribute, reads, standard_type, subgraphs

READS_ONLY_THE_SHAPE = ("Shape", "Size")
# The operands whose values decide a shape or a length, or which nodes run.
_DECIDING = {
    **dict.fromkeys(("ConstantOfShape", "If", "NonZero", "Unique"), (0,)),
    **dict.fromkeys(("Compress", "Expand", "OneHot", "Pad", "Reshape", "Split", "SplitToSequence"), (1,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "DFT", "ReverseSequence", "Tile", "TopK", "Upsample"), (1,)),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (4,)),
    "Col2Im": (1, 2),
    "Loop": (0, 1),
    "MaxUnpool": (2,),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "SequenceAt": (1,),
    "Slice": (1, 2, 3, 4),
    "STFT": (1, 3),
}


class DataFlow:
    """Which tensors' values are computed from which, into and out of branches and round loops."""

    def __init__(self, graph: ir.Graph) -> None:
        self._sources: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._results: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for node in graph.all_nodes():
            for source, result in _edges(node):
                if source is not None:
                    self._sources[result].append(source)
                    self._results[source].append(result)

    def upstream(self, values: Iterable[ir.Value | None], stop_at: Container[ir.Value] = ()) -> set[ir.Value]:
        """These and all that they come from. Those in `stop_at` are left out, and not looked behind."""
        return _reachable(values, self._sources, stop_at)

    def downstream(self, values: Iterable[ir.Value]) -> set[ir.Value]:
        """These and all that come from them."""
        return _reachable(values, self._results, ())


def _edges(node: ir.Node) -> Iterator[tuple[ir.Value | None, ir.Value]]:
    """Each source with a tensor that the node makes from it."""
    if node.op_type in READS_ONLY_THE_SHAPE:
        return
    if node.op_type not in ("If", "Loop", "Scan"):
        yield from product(node.inputs, node.outputs)
    for inner in subgraphs(node):
        yield from zip(node.inputs, inner.inputs, strict=False)
        if node.op_type == "Loop":
            # A loop's inputs start with its count and condition, and its body's outputs with the condition.
            yield from zip(inner.outputs, inner.inputs[1:], strict=False)
            yield from zip(inner.outputs[1:], node.outputs, strict=False)
            yield from zip(node.inputs[2:], node.outputs, strict=False)
        else:
            yield from zip(inner.outputs, node.outputs, strict=False)
        if node.op_type == "Scan":
            state = slice(-attribute(node, "num_scan_inputs"))
            yield from zip(inner.outputs, inner.inputs[state], strict=False)
            yield from zip(node.inputs[state], node.outputs, strict=False)


def _reachable(
    starts: Iterable[ir.Value | None], neighbours: Mapping[ir.Value, list[ir.Value]], stop_at: Container[ir.Value]
) -> set[ir.Value]:
    found = set()
    pending = list(starts)
    while pending:
        value = pending.pop()
        if value is None or value in found or value in stop_at:
            continue
        found.add(value)
        pending += neighbours.get(value, ())
    return found


def shape_deciders(graph: ir.Graph) -> set[ir.Node]:
    """The nodes whose values, if they changed a little, could change a shape, a length or the way through a branch."""
    deciding: list[ir.Value | None] = []
    for node in graph.all_nodes():
        deciding += (node.inputs[at] for at in _DECIDING.get(standard_type(node), ()) if at < len(node.inputs))
        if standard_type(node) == "Loop":
            deciding += attribute(node, "body").outputs[:1]
    values = DataFlow(graph).upstream(deciding)
    return {node for node in graph.all_nodes() if not values.isdisjoint(node.outputs)}


def data_tensors(graph: ir.Graph) -> set[ir.Value]:
    """Those that depend on the values of the inputs, and not just on their shapes."""
    found = set(graph.inputs)
    for node in graph.all_nodes():
        inner = list(subgraphs(node))
        found.update(value for each in inner for value in each.inputs)
        if inner or (node.op_type not in READS_ONLY_THE_SHAPE and not found.isdisjoint(node.inputs)):
            found.update(node.outputs)
    return found


def depths(graph: ir.Graph, counted: Container[ir.Node]) -> dict[ir.Value, int]:
    """The most `counted` nodes on any path to each tensor. Unlike their order, no exporter changes this."""
    found: dict[ir.Value, int] = {}
    for node in graph:
        for inner in subgraphs(node):
            found.update(depths(inner, counted))
        if node.op_type not in READS_ONLY_THE_SHAPE:
            depth = max((found.get(value, 0) for value in reads(node)), default=0)
            found.update(dict.fromkeys(node.outputs, depth + (node in counted)))
    return found
