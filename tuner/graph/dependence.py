"""Which tensors and nodes depend on which."""

from collections.abc import Container, Iterator

import onnx_ir as ir

from tuner.graph.editing import reads, standard_type, subgraphs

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


def shape_deciders(graph: ir.Graph) -> set[ir.Node]:
    """The nodes whose values, if they changed a little, could change a shape, a length or the way through a branch."""
    pending: list[ir.Value | None] = []
    owners = {}
    for node in graph.all_nodes():
        pending += (node.inputs[at] for at in _DECIDING.get(standard_type(node), ()) if at < len(node.inputs))
        for inner in subgraphs(node):
            owners[inner] = node
            pending += inner.outputs[:1] if node.op_type == "Loop" else ()
    seen = set[ir.Value]()
    while pending:
        if (value := pending.pop()) and value not in seen:
            seen.add(value)
            pending += _sources(value, owners)
    return {maker for value in seen if (maker := value.producer())}


def _sources(value: ir.Value, owners: dict[ir.Graph, ir.Node]) -> Iterator[ir.Value | None]:
    if node := value.producer():
        index = value.index() or 0
        if node.op_type not in (*READS_ONLY_THE_SHAPE, "If", "Loop"):
            yield from node.inputs
        if node.op_type == "Loop":
            # A body's first output is its condition, and a loop's first two inputs are its count and condition.
            index += 1
            yield from node.inputs[index + 1 : index + 2]
        for inner in subgraphs(node):
            yield from inner.outputs[index : index + 1]
    elif (graph := value.graph) in owners and graph is not None and value.is_graph_input():
        owner, index = owners[graph], graph.inputs.index(value)
        yield from owner.inputs[index : index + 1]
        carried = index - (owner.op_type == "Loop")
        yield from graph.outputs[carried : carried + 1] if carried >= 0 else ()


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
