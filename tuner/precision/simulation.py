"""A GPU's graph as the reference runtime can run it: each node computes in float32, and its result is then rounded.

ONNX Runtime's CPU provider lacks bf16 and fp4. It takes fp16, but carries float32 from node to node, and so shows a
fraction of the loss.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.graph.editor import Editor, operand, standard_type, subgraphs
from tuner.graph.ir_model import inferred_types
from tuner.precision.rewrites.blocks import quantiser_in_fp8

_SHORT = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_AS_THEY_ARE = ("Cast", "CastLike", "Constant", "ConstantOfShape", "Shape", "Size")
"""These compute nothing, or name a type of their own."""
_FLOAT = ir.DataType.FLOAT


def in_float32(model: ir.Model) -> ir.Model:
    """Edits the model."""
    types = {name: element for name, (element, _) in inferred_types(model).items()}
    for graph in model.graphs():
        for name, value in graph.initializers.items():
            assert value.const_value is not None
            types[name] = value.const_value.dtype
    editor = Editor(model)
    _fp4_as_fp8(editor)
    for node in list(model.graph.all_nodes()):
        kind = standard_type(node)
        is_ours = node.op_identifier() in model.functions
        if is_ours or (kind and kind not in _AS_THEY_ARE and not any(subgraphs(node))):
            _widen(editor, node, types)
    editor.finish()
    return model


def _widen(editor: Editor, node: ir.Node, types: dict[str, int]) -> None:
    results = [value for value in node.outputs if value.name]
    if "Sequence" in node.op_type or (not node.domain and not all(types.get(str(value.name)) for value in results)):
        return
    for index, given in enumerate(node.inputs):
        if given and types.get(str(given.name)) in _SHORT:
            node.replace_input_with(index, editor.add(node, "Cast", given, to=_FLOAT))
    for value in results:
        element = types.get(str(value.name))
        if element in _SHORT:
            editor.replace(value, partial(editor.add, node, "Cast", value, to=element))


def _fp4_as_fp8(editor: Editor) -> None:
    """fp8 holds every value of fp4."""
    model = editor.model
    quantiser = quantiser_in_fp8()
    if quantiser.identifier() not in model.functions:
        return
    model.functions[quantiser.identifier()] = quantiser
    for node in model.graph.all_nodes():
        if standard_type(node) != "DequantizeLinear":
            continue
        stored = operand(node, 0).const_value
        if isinstance(stored, ir.Tensor) and stored.dtype == ir.DataType.FLOAT4E2M1:
            wide = stored.numpy().astype(np.float32)
            node.replace_input_with(0, editor.constant(wide, ir.DataType.FLOAT8E4M3FN.numpy()))
