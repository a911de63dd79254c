"""The tensors whose values are fixed, however the exporter spelled them. Values are read only when asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from tuner.graph.editor import attribute, standard_type, subgraphs
from tuner.graph.ir_model import opset
from tuner.graph.onnx_files import embed, extent_of

Array = NDArray[Any]
_RANDOM = ("Bernoulli", "Multinomial", "Random")
_MAX_CHAIN = 16
_PLAIN_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_MIN_EVALUATED_OPSET = {"DequantizeLinear": 19, "QuantizeLinear": 19}
"""The evaluator lacks some earlier versions of these, which mean the same."""


@dataclass(frozen=True)
class Constant:
    """A fixed tensor."""

    shape: tuple[int, ...]
    dtype: ir.DataType
    read: Callable[[], Array]


def constant(value: ir.Value, folder: Path) -> Constant | None:
    """One that the file holds as it is. `folder` holds the external weights."""
    tensor = ir.convenience.get_const_tensor(value)
    return (
        None if tensor is None else Constant(tuple(tensor.shape.numpy()), tensor.dtype, partial(read, tensor, folder))
    )


def read(tensor: ir.TensorProtocol, folder: Path) -> Array:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    # onnx_ir's own reader refuses links, of which a download cache is made.
    proto = ir.serde.serialize_tensor(tensor)
    if tensor.dtype in _PLAIN_TYPES:
        return _read_plain(proto, tensor.dtype, folder)
    embed(proto, folder)
    return numpy_helper.to_array(proto)


def _read_plain(proto: TensorProto, dtype: ir.DataType, folder: Path) -> Array:
    """Straight into its array, where protobuf would hold two copies more."""
    path, offset, _ = extent_of(proto, folder)
    count = math.prod(proto.dims)
    values = np.fromfile(path, dtype.numpy(), count, offset=offset)
    if values.size < count:
        raise OSError(f"{path.name} ends before the tensor {proto.name} does")
    return values.reshape(proto.dims)


class Constants:
    """A model's stored tensors, and all that it computes from those alone."""

    def __init__(self, model: ir.Model, folder: Path) -> None:
        self._folder, self._opset = folder, opset(model)
        self._places: dict[ir.Node, int] = {}
        self._known: dict[ir.Value, Constant | None] = {}
        for place, node in enumerate(model.graph.all_nodes()):
            kind = standard_type(node)
            is_random = kind.startswith(_RANDOM) or (kind == "Dropout" and any(node.inputs[2:]))
            is_pure = kind and not is_random and next(subgraphs(node), None) is None
            if is_pure and (node.inputs or kind == "Constant") and all(value in self for value in node.inputs if value):
                self._places[node] = place

    def __contains__(self, value: ir.Value | None) -> bool:
        return value is not None and (value.is_initializer() or value.producer() in self._places)

    def get(self, value: ir.Value | None, depth: int = 0) -> Constant | None:
        """None also where an operator on the way is one that ONNX's own evaluator lacks."""
        if value is None or value not in self:
            return None
        if value not in self._known:
            self._known[value] = (
                constant(value, self._folder) or self._rearranged(value, depth) or self._computed(value)
            )
        return self._known[value]

    def _rearranged(self, value: ir.Value, depth: int) -> Constant | None:
        """The usual spellings, whose shape is known without reading the weight."""
        node = value.producer()
        if not node or node.op_type not in ("Identity", "Transpose", "Cast", "ConstantOfShape") or depth > _MAX_CHAIN:
            return None
        if not (source := self.get(node.inputs[0], depth + 1)) or node.op_type == "Identity":
            return source
        if node.op_type == "Cast" and attribute(node, "to") == ir.DataType.FLOAT:
            return Constant(source.shape, ir.DataType.FLOAT, lambda: source.read().astype(np.float32))
        if node.op_type == "Transpose":
            order = attribute(node, "perm") or range(len(source.shape))[::-1]
            if sorted(order) == list(range(len(source.shape))):
                shape = tuple(source.shape[axis] for axis in order)
                return Constant(shape, source.dtype, lambda: source.read().transpose(order))
        if (fill := attribute(node, "value")) is not None:
            shape = tuple(source.read().ravel().tolist())
            return Constant(shape, fill.dtype, lambda: np.full(shape, read(fill, self._folder).ravel()[0]))
        return None

    def _computed(self, value: ir.Value) -> Constant | None:
        # A copy of the steps, since the graph may be edited before the values are read.
        stored, nodes, pending = dict[str, Constant](), set[ir.Node](), [value]
        while pending:
            if found := constant(each := pending.pop(), self._folder):
                stored[str(each.name)] = found
            elif (node := each.producer()) and node not in nodes:
                nodes.add(node)
                pending += filter(None, node.inputs)
        steps = [ir.serde.serialize_node(node) for node in sorted(nodes, key=self._places.__getitem__)]
        evaluate = partial(_evaluate, steps, stored, str(value.name), self._opset)
        try:
            array = evaluate()
            return Constant(array.shape, ir.DataType.from_numpy(array.dtype), evaluate)
        except OSError:
            raise
        # Each operator of the evaluator raises what it likes.
        except Exception:
            return None


def _evaluate(steps: list[NodeProto], stored: dict[str, Constant], name: str, version: int) -> Array:
    from onnx.reference import ReferenceEvaluator

    arrays = {key: each.read() for key, each in stored.items()}
    for step in steps:
        given, wanted = {key: arrays[key] for key in step.input if key}, list(filter(None, step.output))
        # As a graph, since the evaluator takes a lone node to be of the newest opset whatever it is told.
        inputs, outputs = ([helper.make_empty_tensor_value_info(key) for key in keys] for keys in (given, wanted))
        graph = helper.make_graph([step], "step", inputs, outputs)
        opsets = {"": max(version, _MIN_EVALUATED_OPSET.get(step.op_type, 0))}
        results: Any = ReferenceEvaluator(graph, opsets=opsets).run(None, given)
        arrays.update(zip(wanted, results, strict=True))
    return np.asarray(arrays[name])
