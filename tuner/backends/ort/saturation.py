"""Keeping int8 weights exact on x86 CPUs without VNNI.

Those add each pair of uint8 × int8 products in 16 bits, which saturate in silence where two weights add up to more
than 128. The same weights as uint8 take a kernel that is exact everywhere, but slower. So each node at risk becomes an
`If` on a product that saturates. The runtime folds that when it opens the model, and keeps the form that suits its CPU.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tuner.backends.ort.options import UNOPTIMISED
from tuner.backends.ort.session import NEVER_RUN, open_session
from tuner.graph.functions import inlined
from tuner.graph.model import read_in_place
from tuner.graph.onnx_files import all_graphs, embed, is_external, model_nodes, write_model
from tuner.graph.outline import read_outline

_MAX_PAIR_SUM = 128
"""255 × 128 is the last such product that fits in 16 bits."""
_MOVES = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_PREFIX = "tuner.saturation/"
_IS_EXACT = "is_exact"


@dataclass(frozen=True)
class _Weight:
    """Where an operator takes a weight and what goes with it, as positions among its inputs."""

    values: int
    zero_point: int
    scale: int | None = None
    is_matrix: bool = False
    """The kernel pairs neighbouring rows. In any other weight, any two values may be paired."""


_WEIGHTS = {
    # The runtime fuses it into the product or convolution that reads it.
    "DequantizeLinear": [_Weight(0, 2, scale=1)],
    "DynamicQuantizeLSTM": [_Weight(1, 9, scale=8, is_matrix=True), _Weight(2, 11, scale=10, is_matrix=True)],
    "DynamicQuantizeMatMul": [_Weight(1, 3, scale=2, is_matrix=True)],
    "MatMulInteger": [_Weight(1, 3, is_matrix=True)],
    "MatMulIntegerToFloat": [_Weight(1, 5, scale=3, is_matrix=True)],
    "ConvInteger": [_Weight(1, 3)],
    "QAttention": [_Weight(1, 7, scale=4, is_matrix=True)],
    "QGemm": [_Weight(3, 5, scale=4)],
    "QLinearConv": [_Weight(3, 5, scale=4)],
    "QLinearMatMul": [_Weight(3, 5, scale=4, is_matrix=True)],
}
_DATA_ZERO_POINT = {"ConvInteger": 2, "MatMulInteger": 2, "QGemm": 2, "QLinearConv": 2, "QLinearMatMul": 2}
"""The position of the input's zero point, in the operators that also take int8 inputs. Those kernels are exact."""


def nodes_at_risk(model: Path) -> set[int]:
    """Their positions among the nodes of all graphs, once its functions are inlined. A guarded one is safe."""
    outline = read_outline(model)
    if not any(node.op_type in _WEIGHTS for node in model_nodes(outline)):
        return set()
    graph = inlined(outline).graph
    nodes = _nodes(graph)
    weights = _StoredWeights(graph, model.parent)
    positions = set()
    for position, node in enumerate(nodes):
        if any(name.startswith(_PREFIX) for name in node.output):
            continue
        if node.op_type in _DATA_ZERO_POINT and weights.is_int8(_input(node, _DATA_ZERO_POINT[node.op_type])):
            continue
        for weight in _WEIGHTS.get(node.op_type, ()):
            if weights.can_saturate(node.input[weight.values], weight.is_matrix):
                positions.add(position)
    return positions


def guard(model: ModelProto, positions: set[int]) -> None:
    """Give each of the nodes that `nodes_at_risk` found a second form, for the CPUs that saturate."""
    if not positions:
        return
    if model.functions:  # each call may pass other weights, so each needs nodes of its own
        model.CopyFrom(inlined(model))
    nodes = _nodes(model.graph)
    # A model that was guarded before has used up the first names.
    own = _PREFIX
    while any(own + _IS_EXACT in node.output for node in nodes):
        own += "again/"
    for position in positions:
        node, prefix = nodes[position], f"{own}{position}/"
        signed = _branch(node, [], f"{prefix}int8/")
        unsigned = _unsigned_branch(node, f"{prefix}uint8/")
        results = [name for name in node.output if name]
        choice = helper.make_node("If", [own + _IS_EXACT], results, node.name, then_branch=signed, else_branch=unsigned)
        node.CopyFrom(choice)
    for probe_node in reversed(_probe(own)):
        model.graph.node.insert(0, probe_node)


def guard_file(model: Path) -> None:
    """In place, for a model that is alone in its folder with any file of its weights."""
    positions = nodes_at_risk(model)
    if not positions:
        return
    parsed = read_in_place(model)
    guard(parsed, positions)
    earlier = [model, *model.parent.glob("*.weights")]
    with TemporaryDirectory(dir=model.parent) as folder:
        write_model(parsed, model.parent, Path(folder, model.name))
        for path in earlier:
            path.unlink()
        for path in Path(folder).iterdir():
            path.rename(model.parent / path.name)


@cache
def this_cpu_saturates() -> bool:
    graph = helper.make_graph(_probe(_PREFIX), "probe", [], [helper.make_empty_tensor_value_info(_PREFIX + _IS_EXACT)])
    probe = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    (is_exact,) = open_session(probe.SerializeToString(), UNOPTIMISED | NEVER_RUN).run(None, {})
    return not is_exact


class _StoredWeights:
    """The fixed tensors of a graph and its subgraphs, by name."""

    def __init__(self, graph: GraphProto, folder: Path) -> None:
        self._folder = folder
        self._tensors = {tensor.name: tensor for each in all_graphs(graph) for tensor in each.initializer}
        self._quantisers: dict[str, NodeProto] = {}
        self._moved: set[str] = set()
        for node in _nodes(graph):
            if node.op_type in _MOVES and node.input[0] in self._tensors:
                self._tensors[node.output[0]] = self._tensors[node.input[0]]
                self._moved.add(node.output[0])
            elif node.op_type == "Constant" and node.attribute[0].HasField("t"):
                self._tensors[node.output[0]] = node.attribute[0].t
            elif node.op_type == "QuantizeLinear":
                self._quantisers[node.output[0]] = node

    def can_saturate(self, name: str, is_matrix: bool) -> bool:
        if name in self._quantisers:
            return self._quantises_a_weight_to_int8(self._quantisers[name])
        if not self.is_int8(name):
            return False
        if name in self._moved:
            is_matrix = False  # its rows are not the stored ones
        elif len(self._tensors[name].dims) < 2:
            return False
        tensor = TensorProto()
        tensor.CopyFrom(self._tensors[name])
        if is_external(tensor):
            embed(tensor, self._folder)
        values = numpy_helper.to_array(tensor).astype(np.int16)
        pair_sums = values[..., 1:, :] + values[..., :-1, :] if is_matrix else 2 * values
        return bool(np.abs(pair_sums).max(initial=0) > _MAX_PAIR_SUM)

    def _quantises_a_weight_to_int8(self, quantiser: NodeProto) -> bool:
        """Training with quantisation leaves float weights, which the runtime rounds to the whole of int8's range."""
        return quantiser.input[0] in self._tensors and self.is_int8(_input(quantiser, 2))

    def is_int8(self, name: str) -> bool:
        return name in self._tensors and self._tensors[name].data_type == TensorProto.INT8


def _nodes(graph: GraphProto) -> list[NodeProto]:
    return [node for each in all_graphs(graph) for node in each.node]


def _input(node: NodeProto, position: int) -> str:
    return str(node.input[position]) if position < len(node.input) else ""


def _constant(name: str, values: np.ndarray) -> NodeProto:
    return helper.make_node("Constant", [], [name], name, value=numpy_helper.from_array(values))


def _probe(prefix: str) -> list[NodeProto]:
    """The nodes that say whether this CPU multiplies the largest values exactly."""
    left, right, product, least, exact = (prefix + name for name in ("left", "right", "product", "least", "exact"))
    return [
        _constant(left, np.full((4, 4), 255, np.uint8)),
        _constant(right, np.full((4, 4), 127, np.int8)),
        _constant(exact, np.array(4 * 255 * 127, np.int32)),
        helper.make_node("MatMulInteger", [left, right], [product], product),
        helper.make_node("ReduceMin", [product], [least], least, keepdims=0),
        helper.make_node("Equal", [least, exact], [prefix + _IS_EXACT], prefix + _IS_EXACT),
    ]


def _branch(node: NodeProto, before: list[NodeProto], prefix: str) -> GraphProto:
    """A graph that ends in a copy of the node."""
    last = NodeProto()
    last.CopyFrom(node)
    outputs = []
    for position, name in enumerate(node.output):
        if name:  # an LSTM may leave out a result, which an If cannot
            last.output[position] = f"{prefix}output_{position}"
            outputs.append(helper.make_empty_tensor_value_info(last.output[position]))
    return helper.make_graph([*before, last], prefix, [], outputs)


def _unsigned_branch(node: NodeProto, prefix: str) -> GraphProto:
    """The node with 128 added to its weights and to their zero points."""
    unsigned = NodeProto()
    unsigned.CopyFrom(node)
    offset = f"{prefix}offset"
    steps = [_constant(offset, np.array(128, np.int32))]

    def add(kind: str, *inputs: str, **attributes: Any) -> str:
        result = f"{prefix}{len(steps)}"
        steps.append(helper.make_node(kind, inputs, [result], result, **attributes))
        return result

    def shifted(name: str) -> str:
        return add("Add", add("Cast", name, to=TensorProto.INT32), offset)

    for weight in _WEIGHTS[node.op_type]:
        if _input(node, weight.zero_point):
            zero_point = shifted(node.input[weight.zero_point])
        elif weight.scale is None:
            zero_point = offset
        else:
            zero_point = add("Expand", offset, add("Shape", node.input[weight.scale]))
        unsigned.input.extend([""] * (weight.zero_point + 1 - len(unsigned.input)))
        unsigned.input[weight.zero_point] = add("Cast", zero_point, to=TensorProto.UINT8)
        unsigned.input[weight.values] = add("Cast", shifted(node.input[weight.values]), to=TensorProto.UINT8)
    return _branch(unsigned, steps, prefix)
