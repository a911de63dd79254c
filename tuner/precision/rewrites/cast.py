"""Computing in a short float."""

from collections.abc import Collection
from functools import partial

import ml_dtypes
import onnx_ir as ir

from tuner.backends.precision import Scheme
from tuner.graph.editing import standard_type
from tuner.precision.followers import follow
from tuner.precision.network import Network
from tuner.precision.rewrites.base import Rewrite

# Sub, Pow, Exp and the reductions are missing on purpose: a spelled-out normalisation overflows in fp16.
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_ALL_INPUTS = (*_PRODUCTS, "Add", "Clip", "Concat", "Div", "LayerNormalization", "Mul", "PRelu")
_ACTIVATIONS = ("Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Softmax", "Tanh")
_MOVES = ("Flatten", "Gather", "Identity", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_FIRST_INPUT = (*_ACTIVATIONS, *_MOVES, "AveragePool", "GlobalAveragePool", "MaxPool")


class Cast(Rewrite):
    """Casts at a region's edges, with the attention and the activations that follow inside."""

    scheme = Scheme.CAST

    def apply(self, network: Network, chosen: Collection[ir.Node]) -> None:
        largest = float(ml_dtypes.finfo(self.element.numpy()).max)  # type: ignore[no-untyped-call]
        narrow: dict[ir.Value | None, ir.Value] = {}
        for node, member in follow(network.model.graph, self.operators(network), _data_inputs).items():
            if member.leader not in chosen:
                continue
            for index in member.inputs:
                if fixed := network.fixed(value := node.inputs[index]):
                    narrow[value] = network.constant(fixed.read().clip(-largest, largest), self.element.numpy())
                node.replace_input_with(index, narrow.get(value) or network.add(node, "Cast", value, to=self.element))
            for value in node.outputs:
                # Pruned again where only converted nodes read the result.
                widen = partial(network.add, node, "Cast", value, to=ir.DataType.FLOAT)
                network.replace(value, widen)
                narrow[widen()] = value


def _data_inputs(node: ir.Node) -> list[int]:
    kind = standard_type(node)
    if len(node.outputs) > 1 and kind != "Split":
        return []
    if kind in _ALL_INPUTS:
        return [index for index, value in enumerate(node.inputs) if value]
    return [0] if kind in _FIRST_INPUT else []
