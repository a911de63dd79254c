"""Folding batch normalisation into the convolution before it, as both compilers do with float weights."""

from collections.abc import Iterable

import numpy as np
from onnx import GraphProto

from tuner.graph.onnx_files import keep_only
from tuner.precision.constants import Constants
from tuner.precision.graphs import attribute, sole_readers, standard_type
from tuner.precision.operators import Operator
from tuner.precision.plan import Store


def fold_batch_norms(graph: GraphProto, constants: Constants, operators: Iterable[Operator], store: Store) -> None:
    readers, folded = sole_readers(graph), set()
    for operator in operators:
        node, channels = operator.node, operator.weight.shape[:1]
        norm = readers.get(node.output[0]) if node.op_type == "Conv" else None
        if not norm or standard_type(norm) != "BatchNormalization" or len(norm.output) > 1:
            continue
        parameters = [constants[name] for name in norm.input[1:] if name in constants]
        if [parameter.shape for parameter in parameters] != [channels] * 4 or attribute(norm, "training_mode"):
            continue
        scale, shift, mean, variance = (parameter.read().astype(np.float32) for parameter in parameters)
        factor = scale / np.sqrt(variance + np.float32(attribute(norm, "epsilon", 1e-5)))
        bias = ((operator.bias.read() if operator.bias else 0) - mean) * factor + shift
        node.input[1:] = store.add((operator.weight.read().T * factor).T), store.add(bias)
        node.output[0] = norm.output[0]
        folded.add(norm.name)
    keep_only(graph.node, lambda node: node.name not in folded)
