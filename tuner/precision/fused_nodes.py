"""The nodes of a model that ONNX Runtime has already optimised, taken apart again so that formats see their products.

The runtime fuses them anew when it opens the model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Constant
from tuner.graph.editor import attribute, operand
from tuner.graph.functions import REVEALED
from tuner.graph.ir_model import opset
from tuner.precision.enclosed import RUNTIME_DOMAIN, has_int8_kernel
from tuner.precision.network import Network

_MIN_OPSET = 11
"""From which Clip and Slice take their bounds as inputs."""
_PARAMETERS = {"Clip": ("min", "max"), "HardSigmoid": ("alpha", "beta"), "LeakyRelu": ("alpha",)}
"""The meaning of a FusedConv's `activation_params`."""


def take_apart(network: Network) -> bool:
    """Whether anything changed."""
    is_changed = False
    for node in list(network.model.graph.all_nodes()):
        if node.domain != RUNTIME_DOMAIN or node.op_type not in _SPELLINGS:
            continue
        weight = network.constants.get(node.inputs[1])
        if weight and _can_be_spelt(network, node, weight):
            network.replace(node.outputs[0], partial(_SPELLINGS[node.op_type], network, node, weight))
            is_changed = True
    return is_changed


def _can_be_spelt(network: Network, node: ir.Node, weight: Constant) -> bool:
    activation = attribute(node, "activation")
    if activation in ("ParametricSoftplus", "ScaledTanh"):  # ONNX has no such operators
        return False
    if opset(network.model) < _MIN_OPSET and (activation == "Clip" or node.op_type == "Attention"):
        return False
    if node.op_type == "Attention":
        _, _, _, _, past, *_ = (*node.inputs, None, None, None)
        has_state = past or any(value.name for value in node.outputs[1:])
        return not (has_int8_kernel(node) or has_state or attribute(node, "do_rotary"))
    if node.op_type.endswith("MatMul"):
        moves_axes = any(attribute(node, name) for name in ("transA", "transBatchA", "transBatchB"))
        return len(weight.shape) == 2 and not moves_axes
    return True


def _heavy(network: Network, node: ir.Node, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
    """It takes over the fused node's name, from which its region gets one."""
    result = network.add(node, kind, *inputs, **attributes)
    made = result.producer()
    assert made
    made.name = node.name
    made.metadata_props[REVEALED] = "1"
    return result


def _own_attributes(node: ir.Node) -> dict[str, Any]:
    return {name: given.value for name, given in node.attributes.items() if not name.startswith("activation")}


def _convolution(network: Network, node: ir.Node, weight: Constant) -> ir.Value:
    result = _heavy(network, node, "Conv", *node.inputs[:3], **_own_attributes(node))
    if any(node.inputs[3:]):
        result = network.add(node, "Add", result, node.inputs[3])
    kind = attribute(node, "activation")
    parameters = dict(zip(_PARAMETERS.get(kind, ()), attribute(node, "activation_params", ()), strict=False))
    if kind == "Clip":
        bounds = [network.constant(bound, weight.dtype.numpy()) for bound in parameters.values()]
        return network.add(node, kind, result, *bounds)
    return network.add(node, kind, result, **parameters) if kind else result


def _gemm(network: Network, node: ir.Node, weight: Constant) -> ir.Value:
    result = _heavy(network, node, "Gemm", *node.inputs, **_own_attributes(node))
    parameters = {}
    for name, given in node.attributes.items():
        if name.startswith("activation_"):
            parameters[name.removeprefix("activation_")] = given.value
    kind = attribute(node, "activation")
    return network.add(node, kind, result, **parameters) if kind else result


def _matmul(network: Network, node: ir.Node, weight: Constant) -> ir.Value:
    matrix = operand(node, 1)
    if attribute(node, "transB"):
        matrix = network.add(node, "Transpose", matrix, perm=[1, 0])
    result = _heavy(network, node, "MatMul", node.inputs[0], matrix)
    factor = attribute(node, "alpha", 1.0)
    if factor == 1:
        return result
    return network.add(node, "Mul", result, network.constant(factor, weight.dtype.numpy()))


def _attention(network: Network, node: ir.Node, weight: Constant) -> ir.Value:
    """For what `QAttention` lacks, such as a bias on the scores. `MultiHeadAttention` does the rest."""
    data, matrix, bias, mask, _, score_bias, *_ = (*node.inputs, None, None, None, None)
    integers = partial(network.constant, dtype=np.int64)
    joined = _heavy(network, node, "MatMul", data, matrix)
    sizes = attribute(node, "qkv_hidden_sizes", [weight.shape[1] // 3] * 3)
    parts = []
    for end, size in zip(np.cumsum(sizes), sizes, strict=True):
        parts.append(network.add(node, "Slice", joined, integers([end - size]), integers([end]), integers([-1])))
    kept = ("mask_filter_value", "num_heads", "scale", "unidirectional")
    attributes = {name: given.value for name, given in node.attributes.items() if name in kept}
    return network.add(node, f"{RUNTIME_DOMAIN}.MultiHeadAttention", *parts, bias, mask, score_bias, **attributes)


_SPELLINGS: dict[str, Callable[[Network, ir.Node, Constant], ir.Value]] = {
    "Attention": _attention,
    "FusedConv": _convolution,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "TransposeMatMul": _matmul,
}
