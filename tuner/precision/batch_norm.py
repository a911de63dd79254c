"""Batch normalisation, folded into the convolution before it, as both compilers do with float weights."""

import numpy as np
import onnx_ir as ir

from tuner.graph.constants import Array
from tuner.graph.editor import attribute, sole_reader, standard_type
from tuner.precision.network import Network
from tuner.precision.operators import Operator

_DEFAULT_EPSILON = 1e-5
"""ONNX's own."""


def fold_batch_norms(network: Network) -> None:
    for node, operator in network.operators.items():
        norm = sole_reader(node.outputs[0])
        if node.op_type != "Conv" or not norm or not _is_inference_norm(norm):
            continue
        parameters = _fixed_parameters(network, norm, channels=operator.weight.shape[0])
        if parameters:
            _fold(network, operator, norm, parameters)
    network.finish()


def _is_inference_norm(node: ir.Node) -> bool:
    if standard_type(node) != "BatchNormalization":
        return False
    return len(node.outputs) == 1 and not attribute(node, "training_mode")


def _fixed_parameters(network: Network, norm: ir.Node, channels: int) -> list[Array] | None:
    parameters = []
    for value in norm.inputs[1:]:
        constant = network.constants.get(value)
        if not constant or constant.shape != (channels,):
            return None
        parameters.append(constant.read().astype(np.float32))
    return parameters


def _fold(network: Network, convolution: Operator, norm: ir.Node, parameters: list[Array]) -> None:
    scale, shift, mean, variance = parameters
    factor = scale / np.sqrt(variance + np.float32(attribute(norm, "epsilon", _DEFAULT_EPSILON)))
    own_bias = convolution.bias.read() if convolution.bias else 0
    bias = (own_bias - mean) * factor + shift
    weight = (convolution.weight.read().T * factor).T
    dtype = convolution.weight.dtype.numpy()
    node = convolution.node
    node.resize_inputs(3)
    node.replace_input_with(1, network.constant(weight, dtype))
    node.replace_input_with(2, network.constant(bias, dtype))
    network.replace(norm.outputs[0], lambda: node.outputs[0])
