"""The shape of each tensor, and the content of each that holds a shape, in terms of the inputs' open sizes.

Two sizes compare equal only where they are equal for every input. ONNX's own inference does the plain operators, but
loses a size at the first computed Reshape, of which an exported transformer has several in each layer.
"""

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from tuner.graph.constants import Array, constant
from tuner.graph.editor import attribute, standard_type, subgraphs
from tuner.graph.symbols import Dim, Size, divided, product, shape_content, total

MAX_CONTENT = 8
"""Elements. No shape is longer."""
CACHE_RANK = 4
"""Batch × heads × tokens × channels."""
_ELEMENTWISE = ("Add", "Div", "Mul", "Sub", "Where")
_HOLD_SHAPES = (ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64)
_LIKE_FIRST_INPUT = (
    *("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "RotaryEmbedding"),
    *("SimplifiedLayerNormalization", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
)
"""ONNX Runtime's own operators whose first result has the type and the shape of their first input."""


@dataclass(frozen=True)
class Facts:
    """What is known of one tensor."""

    dtype: ir.DataType = ir.DataType.UNDEFINED
    shape: tuple[Dim, ...] | None = None
    content: Array | None = None
    """Of a few integers, each of which is a `Dim`."""

    @property
    def fixed_content(self) -> Array | None:
        if self.content is None or any(isinstance(each, Size) for each in self.content.flat):
            return None
        return self.content.astype(self.dtype.numpy())


def _open_size(tensor: str, rank: int, axis: int, name: str) -> Hashable:
    """What an input's open size stands for.

    Exporters give one name to sizes that differ. So a name is trusted only for the batch, and from one layer's cache
    to the next. Callers often give positions once for a whole batch, whatever the model declares.
    """
    if not name.isidentifier() or name == "None" or "position" in tensor:
        return tensor, axis
    if axis == 0 and rank > 1:
        return name
    if rank == CACHE_RANK:
        return re.sub(r"\d+", "", tensor), axis, name
    return tensor, axis


class Sizes:
    """Is told of each node in turn, after those that it reads. `folder` holds the weights."""

    def __init__(self, model: ir.Model, folder: Path) -> None:
        self._model = model
        self._folder = folder
        self._symbols: dict[Hashable, Size] = {}
        self._mixes: dict[Dim, frozenset[Dim]] = {}
        self._by_text: dict[str, Size] = {}
        self._facts = {value: self._declared(value) for value in model.graph.inputs}

    def __getitem__(self, value: ir.Value | None) -> Facts:
        if value is None:
            return Facts()
        if value not in self._facts:
            self._facts[value] = self._stored(value)
        return self._facts[value]

    def __setitem__(self, value: ir.Value, facts: Facts) -> None:
        self._facts[value] = facts

    def infer(self, node: ir.Node) -> None:
        """For an If, after the nodes of its branches."""
        if standard_type(node) != "Constant":
            self._facts.update(zip(node.outputs, self._results(node), strict=False))

    def symbol(self, key: Hashable) -> Size:
        """An unknown size, which is the same for the same key."""
        return self._symbols.setdefault(key, Size(1, (len(self._symbols),)))

    def _declared(self, value: ir.Value) -> Facts:
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return Facts(value.dtype or ir.DataType.UNDEFINED)
        shape: list[Dim] = []
        for axis, dim in enumerate(value.shape):
            if isinstance(dim, int) and dim >= 0:
                shape.append(dim)
            else:
                shape.append(self.symbol(_open_size(str(value.name), len(value.shape), axis, str(dim))))
        return Facts(value.type.dtype, tuple(shape))

    def _stored(self, value: ir.Value) -> Facts:
        stored = constant(value, self._folder)
        if not stored:
            return Facts()
        if stored.dtype in _HOLD_SHAPES and math.prod(stored.shape) <= MAX_CONTENT:
            return Facts(stored.dtype, stored.shape, stored.read().astype(object))
        return Facts(stored.dtype, stored.shape)

    def _results(self, node: ir.Node) -> list[Facts]:
        inputs = [self[value] for value in node.inputs]
        kind = standard_type(node)
        if kind == "Shape" and inputs[0].shape is not None:
            dims = inputs[0].shape[attribute(node, "start", 0) : attribute(node, "end")]
            return [Facts(ir.DataType.INT64, (len(dims),), np.array(dims, object))]
        if kind == "If":
            branches = [[self[value] for value in graph.outputs] for graph in subgraphs(node)]
            return [self._either(*each) for each in zip(node.outputs, *branches, strict=False)]
        shapes = [each.shape for each in inputs if each.shape is not None]
        has_shapes = len(shapes) == len(inputs)
        target = inputs[-1].content if inputs else None
        if kind == "Reshape" and len(inputs) == 2 and target is not None:
            results = [self._facts_of(node.outputs[0], inputs[0].dtype, self._reshaped(node, *inputs))]
        elif kind == "Expand" and has_shapes and target is not None:
            results = [Facts(inputs[0].dtype, self._broadcast([shapes[0], target.ravel().tolist()]))]
        elif kind in _ELEMENTWISE and has_shapes:
            results = [Facts(inputs[-1].dtype, self._broadcast(shapes))]
        elif kind == "MatMul" and has_shapes and min(map(len, shapes)) > 1:
            batch = self._broadcast([shape[:-2] for shape in shapes])
            results = [Facts(inputs[0].dtype, (*batch, shapes[0][-2], shapes[1][-1]))]
        elif kind and onnx.defs.has(kind, self._model.opset_imports[""]):
            results = self._by_onnx(node, inputs)
        else:
            return self._of_the_runtime(node, inputs)
        if not results:
            return results
        if kind == "Concat":
            return [self._with_content(node, inputs, self._joined(node, inputs, results[0]))]
        return [self._with_content(node, inputs, results[0]), *results[1:]]

    def _with_content(self, node: ir.Node, inputs: Sequence[Facts], result: Facts) -> Facts:
        if result.dtype not in _HOLD_SHAPES or any(each.content is None for each in inputs):
            return result
        if result.shape is None or not isinstance(count := product(result.shape), int) or count > MAX_CONTENT:
            return result
        content = shape_content(node, [each.content for each in inputs], result.shape, self.symbol)
        return Facts(result.dtype, result.shape, content)

    def _facts_of(self, value: ir.Value, dtype: ir.DataType, dims: Sequence[Dim | None] | None) -> Facts:
        """With a new symbol for each size that is None."""
        if dims is None:
            return Facts(dtype)
        return Facts(dtype, tuple(self.symbol((value, axis)) if dim is None else dim for axis, dim in enumerate(dims)))

    def _either(self, value: ir.Value, first: Facts, second: Facts) -> Facts:
        if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
            return Facts(first.dtype)
        dims = [one if one == other else None for one, other in zip(first.shape, second.shape, strict=True)]
        return self._facts_of(value, first.dtype, dims)

    def _reshaped(self, node: ir.Node, data: Facts, target: Facts) -> list[Dim | None]:
        """An open size in the target is taken to be no 0, as no batch and no sequence of new tokens is empty."""
        assert target.content is not None
        dims: list[Any] = target.content.ravel().tolist()
        for axis, dim in enumerate(dims):
            if dim == 0 and not attribute(node, "allowzero"):
                dims[axis] = data.shape[axis] if data.shape and axis < len(data.shape) else None
        if -1 in dims:
            axis = dims.index(-1)
            others = dims[:axis] + dims[axis + 1 :]
            is_known = data.shape is not None and None not in others
            dims[axis] = divided(product(data.shape or ()), product(others)) if is_known else None
        return dims

    def _broadcast(self, shapes: Sequence[Sequence[Dim]]) -> tuple[Dim, ...]:
        rank = max(map(len, shapes))
        padded = [(*[1] * (rank - len(shape)), *shape) for shape in shapes]
        return tuple(self._widest(set(dims) - {1}) for dims in zip(*padded, strict=True))

    def _widest(self, dims: set[Dim]) -> Dim:
        """The size to which these broadcast. An open one may be 1, so a mix of them is a size of its own."""
        fixed = [dim for dim in dims if isinstance(dim, int)]
        if fixed or len(dims) < 2:
            return next(iter(fixed or dims), 1)
        parts = frozenset(part for dim in dims for part in self._mixes.get(dim, [dim]))
        mix = self.symbol(("mix", parts))
        self._mixes[mix] = parts
        return mix

    def _joined(self, node: ir.Node, inputs: Sequence[Facts], result: Facts) -> Facts:
        """ONNX has no word for the sum of two open sizes."""
        shapes = [each.shape for each in inputs if each.shape is not None]
        if result.shape is None or len(shapes) < len(inputs):
            return result
        axis = attribute(node, "axis")
        dims = list(result.shape)
        if isinstance(dims[axis], Size):
            dims[axis] = total([shape[axis] for shape in shapes], self.symbol)
        return Facts(result.dtype, tuple(dims))

    def _of_the_runtime(self, node: ir.Node, inputs: Sequence[Facts]) -> list[Facts]:
        kind = node.op_type
        if node.domain not in ("", "com.microsoft") or not inputs or inputs[0].shape is None:
            return []
        first = inputs[0]
        assert first.shape is not None
        if kind in _LIKE_FIRST_INPUT:
            # The fourth result of a norm with a skip is its sum.
            return [first, Facts(), Facts(), first]
        if kind == "MatMulNBits":
            return [Facts(first.dtype, (*first.shape[:-1], attribute(node, "N")))]
        if kind in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat") and len(inputs[1].shape or ()) == 2:
            return [Facts(inputs[2].dtype, first.shape[:-1] + (inputs[1].shape or ())[1:])]
        if kind == "GatherBlockQuantized" and inputs[1].shape is not None and not attribute(node, "gather_axis"):
            per_element = 8 // attribute(node, "bits", 4) if first.dtype == ir.DataType.UINT8 else 1
            row = (*first.shape[1:-1], product([first.shape[-1], per_element]))
            return [Facts(inputs[2].dtype, inputs[1].shape + row)]
        return []

    def _by_onnx(self, node: ir.Node, inputs: Sequence[Facts]) -> list[Facts]:
        if next(subgraphs(node), None) is not None:
            return []
        types = {}
        data = {}
        for value, facts in zip(node.inputs, inputs, strict=True):
            if value is None:
                continue
            if not facts.dtype:
                return []
            types[str(value.name)] = helper.make_tensor_type_proto(facts.dtype, self._as_text(facts.shape))
            if facts.fixed_content is not None:
                data[str(value.name)] = numpy_helper.from_array(facts.fixed_content)
        version = self._model.opset_imports[""]
        schema, opsets = onnx.defs.get_schema(node.op_type, version), [helper.make_opsetid("", version)]
        try:
            found = onnx.shape_inference.infer_node_outputs(
                schema, ir.serde.serialize_node(node), types, data, opset_imports=opsets
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
            return []
        return [self._from_onnx(value, found.get(str(value.name), onnx.TypeProto())) for value in node.outputs]

    def _as_text(self, shape: tuple[Dim, ...] | None) -> list[int | str] | None:
        if shape is None:
            return None
        self._by_text.update((str(dim), dim) for dim in shape if isinstance(dim, Size))
        return [dim if isinstance(dim, int) else str(dim) for dim in shape]

    def _from_onnx(self, value: ir.Value, found: onnx.TypeProto) -> Facts:
        tensor = found.tensor_type
        dtype = ir.DataType(tensor.elem_type)
        if not tensor.HasField("shape"):
            return Facts(dtype)
        dims = [
            dim.dim_value if dim.HasField("dim_value") else self._by_text.get(dim.dim_param) for dim in tensor.shape.dim
        ]
        return self._facts_of(value, dtype, dims)
