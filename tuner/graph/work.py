"""How many positions each tensor has, from strides and pooling alone, so that open shapes make no difference."""

import math

import onnx_ir as ir

from tuner.graph.constants import Constants
from tuner.graph.dependence import READS_ONLY_THE_SHAPE
from tuner.graph.editor import attribute, reads

_POOLED = 1e-5
"""One position, of an image of some 300 by 300."""


def positions(graph: ir.Graph, constants: Constants) -> dict[ir.Value, float]:
    """Pixels, frames or tokens, as a multiple of the input's. A layer's work is its weights times its positions."""
    found = dict.fromkeys(graph.inputs, 1.0)
    for node in graph.all_nodes():
        given = [found[value] for value in reads(node) if value in found]
        if given and node.op_type not in READS_ONLY_THE_SHAPE:
            count = _POOLED if _pools_everything(node, constants) else max(given) * _factor(node, constants)
            found.update(dict.fromkeys(node.outputs, count))
    return found


def _pools_everything(node: ir.Node, constants: Constants) -> bool:
    if node.op_type != "ReduceMean":
        return node.op_type.startswith("Global")
    axes = constants.get(node.inputs[1]) if len(node.inputs) > 1 else None
    return (math.prod(axes.shape) if axes else len(attribute(node, "axes", ()))) > 1


def _factor(node: ir.Node, constants: Constants) -> float:
    if node.op_type in ("Resize", "Upsample"):
        given = filter(None, map(constants.get, node.inputs[1:3][::-1]))
        scales = next((each.read() for each in given if math.prod(each.shape)), attribute(node, "scales", ()))
        return float(math.prod(scales)) or 1
    step = math.prod(attribute(node, "strides", ())) * attribute(node, "blocksize", 1) ** 2 or 1
    return float(step if node.op_type in ("ConvTranspose", "DepthToSpace") else 1 / step)
