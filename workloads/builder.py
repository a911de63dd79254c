"""A thin layer over `onnx.helper`, so that a formulation reads like the arithmetic it does."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper, numpy_helper

# The newest that both ONNX Runtime and TensorRT have long accepted; `onnx` defaults to newer ones.
OPSET = 18
IR_VERSION = 9


class Typed(NamedTuple):
    """A tensor at the edge of a graph or of a loop's body, where ONNX wants its type and shape."""

    name: str
    dtype: DTypeLike
    shape: Sequence[int]

    def renamed(self, name: str) -> Typed:
        return self._replace(name=name)

    def info(self) -> onnx.ValueInfoProto:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        return helper.make_tensor_value_info(self.name, element, [int(size) for size in self.shape])


class Builder:
    """Collects nodes. Tensors are their names, which stay unique across nested bodies."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self._numbers = numbers or itertools.count()
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[Typed] = []
        self._outputs: list[Typed] = []
        self._constants: list[onnx.TensorProto] = []

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int]) -> str:
        self._inputs.append(Typed(name, dtype, shape))
        return name

    def output(self, name: str, tensor: Typed) -> None:
        self._nodes.append(helper.make_node("Identity", [tensor.name], [name], self._fresh("output")))
        self._outputs.append(tensor.renamed(name))

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.int64) -> str:
        name = self._fresh("constant")
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def slices(self, array: NDArray[Any]) -> Typed:
        """A constant for `loop` or `scan` to slice."""
        return Typed(self.constant(array, array.dtype), array.dtype, array.shape[1:])

    def filled(self, value: float, shape: Sequence[int]) -> str:
        return self.op("Expand", self.constant(value, np.float32), self.constant(shape))

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self._node(kind, inputs, 1, attributes)[0]

    def reshape(self, tensor: str, *shape: int) -> str:
        return self.op("Reshape", tensor, self.constant(shape))

    def reduce(self, kind: str, tensor: str, axis: int, keep: bool = False) -> str:
        return self.op(f"Reduce{kind}", tensor, self.constant([axis]), keepdims=int(keep))

    def loop(self, trips: int, state: Sequence[Typed], step: Step, sliced: Sequence[Typed]) -> list[str]:
        """Run `step(body, state, slices)` on each leading slice of `sliced`, whose shapes are those of one slice.

        It returns the next state, then any tensors to be stacked; the result is the last state, then the stacks.
        """
        body = Builder(self._numbers)
        trip = body.input(self._fresh("trip"), np.int64, [])
        going = body.input(self._fresh("going"), np.bool_, [])
        body.output(self._fresh("going"), Typed(going, np.bool_, []))
        carried = body._take(state)
        count = body._give(step(body, carried, [body.op("Gather", whole.name, trip) for whole in sliced]))
        # TensorRT's parser fails on a Loop whose condition is left empty.
        inputs = [self.constant(trips), self.constant(True, np.bool_), *(tensor.name for tensor in state)]
        return self._node("Loop", inputs, count, {"body": body._graph(self._fresh("body"))})

    def scan(self, state: Sequence[Typed], step: Step, sliced: Sequence[Typed]) -> list[str]:
        """The same as `loop`, as a Scan."""
        body = Builder(self._numbers)
        count = body._give(step(body, body._take(state), body._take(sliced)))
        attributes = {"body": body._graph(self._fresh("body")), "num_scan_inputs": len(sliced)}
        return self._node("Scan", [tensor.name for tensor in (*state, *sliced)], count, attributes)

    def model(self, name: str) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(self._graph(name), opset_imports=opsets, ir_version=IR_VERSION)

    def _take(self, tensors: Sequence[Typed]) -> list[str]:
        return [self.input(self._fresh("taken"), tensor.dtype, tensor.shape) for tensor in tensors]

    def _give(self, tensors: Sequence[Typed]) -> int:
        for tensor in tensors:
            self.output(self._fresh("given"), tensor)
        return len(tensors)

    def _node(self, kind: str, inputs: Sequence[str], count: int, attributes: dict[str, Any]) -> list[str]:
        outputs = [self._fresh(kind.lower()) for _ in range(count)]
        self._nodes.append(helper.make_node(kind, inputs, outputs, self._fresh(kind), **attributes))
        return outputs

    def _graph(self, name: str) -> onnx.GraphProto:
        inputs, outputs = ([tensor.info() for tensor in side] for side in (self._inputs, self._outputs))
        return helper.make_graph(self._nodes, name, inputs, outputs, self._constants)

    def _fresh(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"


Step = Callable[[Builder, list[str], list[str]], Sequence[Typed]]
