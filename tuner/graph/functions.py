"""Inlining a model's local functions, those of another opset too."""

from contextlib import suppress

import onnx
import onnx.inliner
from onnx import FunctionProto, ModelProto, helper

from tuner.graph.onnx_files import all_nodes, keep_only, model_nodes

REVEALED = "tuner.revealed"
"""The metadata key of a node that the file hides in a fused node, or in a function of another opset."""


def inlined(model: ModelProto) -> ModelProto:
    """A function stays only where ONNX cannot convert it to the model's opset."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    if not model.functions:
        return model
    visible = {(node.op_type, *node.output) for node in all_nodes(model.graph.node)}
    for function in model.functions:
        _adopt_versions(function, model)
    model = onnx.inliner.inline_local_functions(model)
    # The converter's C++ raises several kinds. It needs the type of each argument.
    with suppress(Exception):
        if model.functions:
            model = onnx.inliner.inline_local_functions(_with_types(model), convert_version=True)
    for node in all_nodes(model.graph.node):
        if (node.op_type, *node.output) not in visible:
            node.metadata_props.add(key=REVEALED, value="1")
    called = {(node.domain, node.op_type) for node in model_nodes(model)}
    keep_only(model.functions, lambda function: (function.domain, function.name) in called)
    return model


def _with_types(model: ModelProto) -> ModelProto:
    typed: ModelProto = onnx.shape_inference.infer_shapes(model)
    declared = {value.name for value in (*typed.graph.input, *typed.graph.value_info)}
    for tensor in typed.graph.initializer:
        if tensor.name not in declared:
            typed.graph.value_info.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return typed


def _adopt_versions(function: FunctionProto, model: ModelProto) -> None:
    """Declare the model's version of each domain in which that gives the function's nodes the same meaning."""
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for entry in function.opset_import:
        wanted = versions.get(entry.domain, entry.version)
        kinds = {node.op_type for node in all_nodes(function.node) if node.domain == entry.domain}
        own = [_defined_in(kind, entry.domain, entry.version) for kind in kinds]
        if own == [_defined_in(kind, entry.domain, wanted) for kind in kinds]:
            entry.version = wanted


def _defined_in(kind: str, domain: str, version: int) -> int | None:
    """The opset that last changed an operator, or None for one that ONNX does not know there."""
    try:
        return int(onnx.defs.get_schema(kind, version, domain).since_version)
    except onnx.defs.SchemaError:
        return None
