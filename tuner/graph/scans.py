"""Writing a Scan as a Loop, whose state may change its size from pass to pass."""

from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.graph.editor import Editor, attribute, operand


def scan_to_loop(editor: Editor, scan: ir.Node) -> None:
    """In place, from opset 11. The nodes are then out of order until the editor finishes."""
    body = attribute(scan, "body")
    state_count = len(scan.inputs) - attribute(scan, "num_scan_inputs")
    first_axis = _setting(scan, "scan_input_axes", 0)
    shape = editor.add(scan, "Shape", operand(scan, state_count))
    length = editor.add(scan, "Gather", shape, editor.constant(first_axis, np.int64))

    turn = ir.val(editor.new_name("turn"), ir.DataType.INT64, [])
    goes_on = ir.val(editor.new_name("goes_on"), ir.DataType.BOOL, [])
    still_goes_on = ir.val(editor.new_name("goes_on"), ir.DataType.BOOL, [])
    start = ir.node("Identity", [goes_on], outputs=[still_goes_on], name=editor.new_name("Identity"))
    body.append(start)
    for index, piece in enumerate(list(body.inputs[state_count:])):
        position = turn
        if _setting(scan, "scan_input_directions", index):
            position = editor.add(start, "Sub", editor.constant(-1, np.int64), turn)
        whole = operand(scan, state_count + index)
        gathered = editor.add(start, "Gather", whole, position, axis=_setting(scan, "scan_input_axes", index))
        body.inputs.remove(piece)
        editor.replace(piece, partial(editor.add, start, "Identity", gathered))
    body.inputs.insert(0, goes_on)
    body.inputs.insert(0, turn)
    body.outputs.insert(0, still_goes_on)

    for index, stack in enumerate(scan.outputs[state_count:]):
        is_reversed = _setting(scan, "scan_output_directions", index)
        axis = _setting(scan, "scan_output_axes", index)
        if is_reversed or axis:
            editor.replace(stack, partial(_restacked, editor, scan, stack, axis, is_reversed))

    inputs = [length, editor.constant(True), *scan.inputs[:state_count]]
    scan.op_type = "Loop"
    scan.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        scan.replace_input_with(index, value)
    for name in set(scan.attributes) - {"body"}:
        del scan.attributes[name]


def _setting(scan: ir.Node, name: str, index: int) -> int:
    """An axis or a direction, which is 0 unless given."""
    values = attribute(scan, name)
    return int(values[index]) if values else 0


def _restacked(editor: Editor, place: ir.Node, stack: ir.Value, axis: int, is_reversed: int) -> ir.Value:
    """A loop stacks its passes in order, along the first axis."""
    if is_reversed:
        start, end, first_axis, step = (editor.constant([n], np.int64) for n in (-1, np.iinfo(np.int64).min, 0, -1))
        stack = editor.add(place, "Slice", stack, start, end, first_axis, step)
    # Unlike Transpose, these need no rank.
    passes = editor.add(place, "SplitToSequence", stack, keepdims=0)
    return editor.add(place, "ConcatFromSequence", passes, axis=axis, new_axis=1)
