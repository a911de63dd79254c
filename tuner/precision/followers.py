"""The light operators that take the precision of the heavy one before them, which saves converting to and fro."""

from collections.abc import Callable, Mapping

from onnx import GraphProto, NodeProto

from tuner.precision.constants import Constants
from tuner.precision.graphs import sole_readers, standard_type
from tuner.precision.plan import Step

Members = dict[str, tuple[str, tuple[int, ...]]]
"""By the name of a node: its region, and which of its inputs carry data."""

KEEPS_RANGE = ("MaxPool", "Resize")
_INT8_ALL_INPUTS = ("Add", "Concat", "Mul")
_INT8_FIRST_INPUT = (*KEEPS_RANGE, "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")
_FUSED_ACTIVATIONS = ("Clip", "Relu")

# Sub, Pow, Exp and the reductions are missing on purpose: a spelled-out normalisation overflows in fp16.
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_FP16_ALL_INPUTS = (*_PRODUCTS, "Add", "Clip", "Concat", "Div", "LayerNormalization", "Mul", "PRelu")
_ACTIVATIONS = ("Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Softmax", "Tanh")
_MOVES = ("Flatten", "Gather", "Identity", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_FP16_FIRST_INPUT = (*_ACTIVATIONS, *_MOVES, "AveragePool", "GlobalAveragePool", "MaxPool")


def fp16_members(graph: GraphProto, heavy: Mapping[str, str]) -> Members:
    """`heavy` gives the region of each heavy node."""

    def data_inputs(node: NodeProto) -> tuple[int, ...]:
        kind = standard_type(node)
        if len(node.output) > 1 and kind != "Split":
            return ()
        if kind in _FP16_ALL_INPUTS:
            return tuple(index for index, name in enumerate(node.input) if name)
        return (0,) if kind in _FP16_FIRST_INPUT else ()

    return _follow(graph, heavy, data_inputs, {})


def int8_steps(graph: GraphProto, constants: Constants, convolutions: Mapping[str, str]) -> dict[str, tuple[str, Step]]:
    """The region and step of each convolution, and of each node between two that ONNX Runtime can run in int8."""

    def data_inputs(node: NodeProto) -> tuple[int, ...]:
        kind = standard_type(node)
        if kind in _INT8_ALL_INPUTS and not any(name in constants for name in node.input):
            return tuple(range(len(node.input)))
        return (0,) if node.name in convolutions or (kind in _INT8_FIRST_INPUT and len(node.output) == 1) else ()

    readers = sole_readers(graph)
    results = {}
    for node in graph.node:
        reader = readers.get(node.output[0]) if node.op_type in ("Add", "Conv") else None
        if reader and standard_type(reader) in _FUSED_ACTIVATIONS and reader.input[0] == node.output[0]:
            results[node.output[0]] = reader.output[0]
    members = _follow(graph, convolutions, data_inputs, results)
    # What follows the last convolution stays in float: a detector's head, for one, joins values of unlike ranges.
    steps, wanted = {}, set[str]()
    for node in reversed(graph.node):
        if node.name in members:
            region, inputs = members[node.name]
            result = results.get(node.output[0], node.output[0])
            if node.name in convolutions or result in wanted:
                steps[node.name] = region, Step(inputs, result)
                wanted.update(node.input[index] for index in inputs)
    return dict(reversed(steps.items()))


def _follow(
    graph: GraphProto,
    heavy: Mapping[str, str],
    data_inputs: Callable[[NodeProto], tuple[int, ...]],
    results: Mapping[str, str],
) -> Members:
    """A node joins the region of the latest heavy node whose data reaches it through members alone."""
    members = {}
    origins: dict[str, tuple[int, str]] = {}
    for place, node in enumerate(graph.node):
        inputs = data_inputs(node)
        reaching = [origins[node.input[index]] for index in inputs if node.input[index] in origins]
        origin = (place, heavy[node.name]) if node.name in heavy else max(reaching, default=None)
        if origin:
            members[node.name] = origin[1], inputs
            origins.update((results.get(name, name), origin) for name in node.output)
    return members
