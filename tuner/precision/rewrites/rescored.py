"""A vocabulary's head in few bits, whose highest scores are then computed again from the float weights.

The narrow product only has to bring the best tokens near the top. Which of them wins, and by how much, is exact. The
other scores keep their error.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from tuner.graph.editor import attribute, operand, sole_reader, standard_type
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.plan import Evening
from tuner.precision.rewrites.evened import Parts
from tuner.precision.rewrites.nbits import MatMulNBits
from tuner.precision.tables import scores_a_vocabulary, stored_table

_RESCORED = 64
"""More than the 50 that top-k sampling keeps by default."""


class Rescored(MatMulNBits):
    """`TopK` of the rough scores, a small float product for those tokens, and `ScatterElements`."""

    def takes(self, operator: Operator) -> bool:
        is_scaled = attribute(operator.node, "alpha", 1) != 1 or attribute(operator.node, "beta", 1) != 1
        return scores_a_vocabulary(operator) and not is_scaled

    def bits_stored(self, operator: Operator) -> float:
        return self.bits_read(operator) + operator.weight.dtype.bitwidth

    def tied_tables(self, network: Network, head: Operator) -> Sequence[Operator]:
        """The float weights stay in the file, so a table goes on reading those."""
        return ()

    def fold_offset(self, network: Network, operator: Operator, parts: Parts) -> Parts:
        """The exact scores need no offset, so it cannot be added after they are in place."""
        return parts

    def product(self, network: Network, operator: Operator, evening: Evening, parts: Parts, data: ir.Value) -> ir.Value:
        add = partial(network.add, operator.node)
        integers = partial(network.constant, dtype=np.int64)
        rough = super().product(network, operator, evening, parts, data)
        ranked = rough
        bias = _bias(network, operator)
        if bias:
            ranked = add("Add", rough, add("Cast", bias, to=ir.DataType.FLOAT))
        best = add("TopK", ranked, integers([_RESCORED]), outputs=2, sorted=0).producer()
        assert best
        tokens = best.outputs[1]
        rows = add("Cast", add("Gather", _row_for_each_token(network, operator), tokens), to=ir.DataType.FLOAT)
        column = add("Reshape", data, add("Concat", add("Shape", data), integers([1]), axis=0))
        exact = add("Reshape", add("MatMul", rows, column), add("Shape", tokens))
        return add("ScatterElements", rough, tokens, exact, axis=-1)


def _row_for_each_token(network: Network, head: Operator) -> ir.Value:
    # Where the weights are stored the other way round, the runtime transposes them once, as it opens the file.
    return stored_table(head) or network.add(head.node, "Transpose", operand(head.node, 1))


def _bias(network: Network, head: Operator) -> ir.Value | None:
    """What is added to each token's score, and so has a say in which are the best."""
    added = list(head.node.inputs[2:])
    reader = sole_reader(head.node.outputs[0])
    if reader and standard_type(reader) == "Add":
        added += reader.inputs
    for value in filter(None, added):
        constant = network.constants.get(value)
        if constant and constant.shape[-1:] == (head.channels[1],) == (math.prod(constant.shape),):
            return network.reshape(head.node, value, [-1])
    return None
