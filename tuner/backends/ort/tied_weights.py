"""Products that read a weight transposed, as a language model's head reads its embedding table.

A session that does not optimise would transpose the whole table on every run, which takes several times as long as the
rest of a decoder's step.
"""

from collections import defaultdict

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from tuner.graph.onnx_files import all_graphs, keep_only

_DOMAIN = "com.microsoft"


def read_untransposed(model: ModelProto) -> bool:
    """Make each such product read the weight as it is stored, and say whether there was any."""
    matrices = set()
    for tensor in model.graph.initializer:
        if len(tensor.dims) == 2 and tensor.data_type == TensorProto.FLOAT:
            matrices.add(tensor.name)
    is_changed = False
    for graph in list(all_graphs(model.graph)):
        is_changed |= _rewrite(graph, matrices)
    if is_changed and not any(entry.domain == _DOMAIN for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    return is_changed


def _rewrite(graph: GraphProto, matrices: set[str]) -> bool:
    weights = {node.output[0]: node.input[0] for node in graph.node if _transposes(node, matrices)}
    if not weights:
        return False
    readers = defaultdict(list)
    for each in all_graphs(graph):
        for value in each.output:
            weights.pop(value.name, None)
        for node in each.node:
            for name in weights.keys() & set(node.input):
                readers[name].append(node)

    unread = set()
    for name, weight in weights.items():
        if all(_is_standard(node, "MatMul") and node.input[0] != name for node in readers[name]):
            unread.add(name)
            for node in readers[name]:
                node.op_type, node.domain, node.input[1] = "FusedMatMul", _DOMAIN, weight
                node.attribute.append(helper.make_attribute("transB", 1))
    keep_only(graph.node, lambda node: unread.isdisjoint(node.output))
    return bool(unread)


def _transposes(node: NodeProto, matrices: set[str]) -> bool:
    if not _is_standard(node, "Transpose") or node.input[0] not in matrices:
        return False
    return all(list(order.ints) == [1, 0] for order in node.attribute)


def _is_standard(node: NodeProto, kind: str) -> bool:
    return node.op_type == kind and node.domain in ("", "ai.onnx")
