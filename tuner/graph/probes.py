"""Bringing tensors out of branches and loops, which a runtime otherwise keeps to itself."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from tuner.graph.editor import Editor, attribute, subgraphs
from tuner.graph.scans import scan_to_loop


def surface(editor: Editor, probes: Iterable[ir.Value]) -> dict[ir.Value, ir.Value]:
    """For each flat float32 tensor, one in the main graph: all its values on every pass, end to end.

    That is empty for a branch that is not taken. Tensors inside any other kind of subgraph are left out.
    """
    held: dict[object, dict[ir.Value, ir.Value]] = defaultdict(dict)
    for probe in probes:
        held[probe.graph][probe] = probe
    # Reversed, each node comes after all that lie inside it.
    for node in reversed(list(editor.model.graph.all_nodes())):
        for inner in list(subgraphs(node)):
            found = held[inner]
            # A scan's outputs must have one size on every pass, which those from a branch or loop inside it do not.
            if node.op_type == "Scan" and any(probe is not value for probe, value in found.items()):
                scan_to_loop(editor, node)
            lift = {"If": _out_of_branch, "Loop": _out_of_loop, "Scan": _out_of_scan}.get(node.op_type)
            if found and lift:
                held[node.graph].update(zip(found, lift(editor, node, inner, [*found.values()]), strict=True))
    return held[editor.model.graph]


def _out_of_branch(editor: Editor, node: ir.Node, branch: ir.Graph, values: list[ir.Value]) -> list[ir.Value]:
    start = len(node.outputs)
    for graph in subgraphs(node):
        for value in values:
            graph.outputs.append(_made(editor, graph, "Identity", value if graph is branch else _nothing(editor)))
    return _grow(editor, node, len(values))[start:]


def _out_of_loop(editor: Editor, node: ir.Node, body: ir.Graph, values: list[ir.Value]) -> list[ir.Value]:
    """As state, since scan outputs must have one size on every pass. State comes before those among the outputs."""
    carried, count = len(node.inputs) - 2, len(values)
    node.resize_inputs(carried + 2 + count)
    for index, value in enumerate(values, carried):
        node.replace_input_with(index + 2, _nothing(editor))
        body.inputs.append(_flat(editor))
        body.outputs.insert(index + 1, _made(editor, body, "Concat", body.inputs[-1], value, axis=0))
    outputs = _grow(editor, node, count)
    for index in reversed(range(carried, len(outputs) - count)):
        old, new = outputs[index], outputs[index + count]
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.type, new.shape, old.type, old.shape = old.type, old.shape, None, None
    return outputs[carried : carried + count]


def _out_of_scan(editor: Editor, node: ir.Node, body: ir.Graph, values: list[ir.Value]) -> list[ir.Value]:
    body.outputs.extend([_made(editor, body, "Identity", value) for value in values])
    for name in {"scan_output_axes", "scan_output_directions"} & node.attributes.keys():
        node.attributes[name] = ir.AttrInt64s(name, [*attribute(node, name), *[0] * len(values)])
    assert node.graph is not None
    stacks = _grow(editor, node, len(values))[-len(values) :]
    return [_made(editor, node.graph, "Reshape", stack, editor.constant([-1], np.int64)) for stack in stacks]


def _grow(editor: Editor, node: ir.Node, count: int) -> list[ir.Value]:
    node.resize_outputs(len(node.outputs) + count)
    for value in node.outputs[-count:]:
        value.name = editor.new_name("probe")
    return list(node.outputs)


def _made(editor: Editor, graph: ir.Graph, kind: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
    result = _flat(editor)
    graph.append(ir.node(kind, inputs, attributes, outputs=[result], name=editor.new_name(kind)))
    return result


def _flat(editor: Editor) -> ir.Value:
    return ir.val(editor.new_name("probe"), ir.DataType.FLOAT, [None])


def _nothing(editor: Editor) -> ir.Value:
    return editor.constant([], np.float32)
