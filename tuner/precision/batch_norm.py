"""Folding batch normalisation into the convolution before it, as both compilers do with float weights."""

import numpy as np

from tuner.graph.editor import attribute, sole_reader, standard_type
from tuner.precision.network import Network


def fold_batch_norms(network: Network) -> None:
    for node, operator in network.operators.items():
        norm = sole_reader(node.outputs[0]) if node.op_type == "Conv" else None
        if not norm or standard_type(norm) != "BatchNormalization" or len(norm.outputs) > 1:
            continue
        parameters = list(filter(None, map(network.constants.get, norm.inputs[1:])))
        if [each.shape for each in parameters] != [operator.weight.shape[:1]] * 4 or attribute(norm, "training_mode"):
            continue
        scale, shift, mean, variance = (parameter.read().astype(np.float32) for parameter in parameters)
        factor = scale / np.sqrt(variance + np.float32(attribute(norm, "epsilon", 1e-5)))
        bias = ((operator.bias.read() if operator.bias else 0) - mean) * factor + shift
        dtype = operator.weight.dtype.numpy()
        node.resize_inputs(3)
        node.replace_input_with(1, network.constant((operator.weight.read().T * factor).T, dtype))
        node.replace_input_with(2, network.constant(bias, dtype))
        network.replace(norm.outputs[0], lambda node=node: node.outputs[0])  # type: ignore[misc]
    network.finish()
