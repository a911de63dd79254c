"""Rewriting a model's random operators to give the same noise in every run, on any back end.

A seed is not enough: TensorRT ignores it, and ONNX Runtime goes on drawing from one run to the next. So each operator
reads its noise from a table of its own, by the place of each element.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tuner.core.errors import TunerError
from tuner.graph.constants import constant
from tuner.graph.editor import Editor, attribute, operand, reads, standard_type, subgraphs
from tuner.graph.ir_model import open_graph, opset, save, upgraded
from tuner.graph.model import read_model
from tuner.graph.onnx_files import model_nodes

_NORMAL = {"RandomNormal", "RandomNormalLike"}
_UNIFORM = {"RandomUniform", "RandomUniformLike"}
_RANDOM = _NORMAL | _UNIFORM | {"Bernoulli", "Multinomial"}
_TABLE = 65521
"""Prime, so that the noise does not repeat in step with a tensor's rows."""
_TURN_STRIDES = (24989, 7919, 3571)
_RANGE_OPSET, _ALLOW_ZERO_OPSET, _CAST_LIKE_OPSET = 11, 14, 15
_FLOAT, _INT64 = int(ir.DataType.FLOAT), int(ir.DataType.INT64)


def random_nodes(model: Path) -> dict[str, set[str]]:
    """Each random operator's name, in order, with the model's outputs that depend on it."""
    opened = _open_if_random(model)
    if opened is None:
        return {}
    found: dict[str, set[str]] = {}
    sources: dict[ir.Value, frozenset[str]] = {}
    for node in opened.graph:
        own = [str(each.name) for each, _ in _random_within([node], model.parent)]
        found |= {name: set() for name in own}
        if reaching := frozenset(own).union(*(sources.get(value, ()) for value in reads(node))):
            sources |= dict.fromkeys(node.outputs, reaching)
    for output in opened.graph.outputs:
        for name in sources.get(output, ()):
            found[name].add(str(output.name))
    return found


def fix_noise(model: Path, folder: Path, order: Sequence[str] = ()) -> Path:
    """Write the model with fixed noise into `folder`. A model with no random operator is returned as it is.

    For a model that has been rewritten, `order` is the original's `random_nodes`. Operators get the noise of those
    with the same names there, and the others what is left, in order.
    """
    opened = _open_if_random(model)
    if opened is None or not any(_random_within(opened.graph, model.parent)):
        return model
    if opset(opened) < _RANGE_OPSET:
        try:
            opened = upgraded(opened, _RANGE_OPSET)
        except ValueError as error:
            raise TunerError(
                f"The model has random operators, and checking it under fixed noise takes opset {_RANGE_OPSET}: "
                f"{error}. Export it with a later opset."
            ) from None
    if opset(opened) < _CAST_LIKE_OPSET:
        opened = ir.from_proto(onnx.shape_inference.infer_shapes(ir.to_proto(opened)))
    found = list(_random_within(opened.graph, model.parent))
    names = [node.name for node, _ in found]
    spare = (seed for seed in range(len(order) + len(found)) if seed >= len(order) or order[seed] not in names)
    editor = Editor(opened)
    for node, loops in found:
        _Noise(editor, node, order.index(node.name) if node.name in order else next(spare), loops).fix()
    editor.finish()
    path = folder / "fixed-noise.onnx"
    save(opened, model.parent, path)
    return path


def _open_if_random(model: Path) -> ir.Model | None:
    """Most models have no such operator, which is quick to see."""
    nodes = model_nodes(read_model(model))
    may_be = any(node.op_type in _RANDOM or (node.op_type == "Dropout" and len(node.input) > 2) for node in nodes)
    del nodes
    return open_graph(model) if may_be else None


def _random_within(
    nodes: Sequence[ir.Node], folder: Path, loops: tuple[ir.Value, ...] = ()
) -> Iterator[tuple[ir.Node, tuple[ir.Value, ...]]]:
    """Each random operator, with the counters of the loops around it."""
    for node in nodes:
        kind = standard_type(node)
        if kind == "Dropout" and len(node.inputs) > 2 and node.inputs[2] is not None:
            training = constant(node.inputs[2], folder)
            if training is None or training.read().any():
                yield node, loops
        elif kind in _RANDOM:
            yield node, loops
        for graph in subgraphs(node):
            yield from _random_within(graph, folder, (*loops, graph.inputs[0]) if kind == "Loop" else loops)


class _Noise:
    """Replaces one random operator. The noise is only looked up, so every back end gets the same bits."""

    def __init__(self, editor: Editor, node: ir.Node, seed: int, loops: Sequence[ir.Value]) -> None:
        self._editor, self._node, self._loops = editor, node, loops
        self._add: Callable[..., ir.Value] = partial(editor.add, node)
        # Unlike Generator's, this class's streams are the same in every version of NumPy.
        self._draw = np.random.RandomState(seed)

    def fix(self) -> None:
        node = self._node
        if node.op_type == "Dropout":
            self._dropout()
        else:
            makers = {"Bernoulli": self._bernoulli, "Multinomial": self._multinomial}
            self._editor.replace(node.outputs[0], makers.get(node.op_type, self._random))

    def _random(self) -> ir.Value:
        get = partial(attribute, self._node)
        if self._node.op_type in _NORMAL:
            table = self._draw.normal(get("mean", 0.0), abs(get("scale", 1.0)), _TABLE)
        else:
            table = self._draw.uniform(get("low", 0.0), get("high", 1.0), _TABLE)
        if self._node.inputs:
            return self._as_declared(self._look_up(table, self._add("Shape", operand(self._node, 0))))
        return self._add("Cast", self._look_up(table, self._integers(get("shape"))), to=get("dtype", _FLOAT))

    def _bernoulli(self) -> ir.Value:
        chances = self._add("Cast", operand(self._node, 0), to=_FLOAT)
        return self._as_declared(self._add("Cast", self._add("Less", self._uniform(), chances), to=_FLOAT))

    def _multinomial(self) -> ir.Value:
        """The Gumbel-max trick, under which a small change in the scores seldom changes the draw."""
        add = self._add
        scores = add("Reshape", add("Cast", operand(self._node, 0), to=_FLOAT), self._integers([0, 1, -1]))
        shape = add("Mul", add("Shape", scores), self._integers([1, attribute(self._node, "sample_size", 1), 1]))
        perturbed = add("Add", scores, self._look_up(self._draw.gumbel(size=_TABLE), shape))
        drawn = add("ArgMax", perturbed, axis=2, keepdims=0)
        return add("Cast", drawn, to=attribute(self._node, "dtype", int(ir.DataType.INT32)))

    def _dropout(self) -> None:
        add, node, number = self._add, self._node, partial(self._editor.constant, dtype=np.float32)
        given = number(0.5) if node.inputs[1] is None else add("Cast", node.inputs[1], to=_FLOAT)
        ratio = add("Mul", given, add("Cast", node.inputs[2], to=_FLOAT))
        is_kept = add("Not", add("Less", self._uniform(), ratio))
        factors = add("Div", add("Cast", is_kept, to=_FLOAT), add("Sub", number(1), ratio))
        self._editor.replace(node.outputs[0], lambda: add("Mul", node.inputs[0], self._as_declared(factors)))
        if len(node.outputs) > 1 and node.outputs[1].name:
            self._editor.replace(node.outputs[1], lambda: add("Identity", is_kept))

    def _uniform(self) -> ir.Value:
        # Whole multiples of 2⁻²⁴ do not round up to 1 in float32.
        table = self._draw.randint(1 << 24, size=_TABLE) / (1 << 24)
        return self._look_up(table, self._add("Shape", operand(self._node, 0)))

    def _look_up(self, table: Any, shape: ir.Value) -> ir.Value:
        add, integers = self._add, self._integers
        if opset(self._editor.model) < _ALLOW_ZERO_OPSET:
            # Reshape reads a size of 0 as "unchanged", so an empty tensor is broadcast from one that is not.
            filled = add("Add", shape, add("Cast", add("Equal", shape, integers(0)), to=_INT64))
            return add("Expand", add("Reshape", self._flat(table, filled), filled), shape)
        return add("Reshape", self._flat(table, shape), shape, allowzero=1)

    def _flat(self, table: Any, shape: ir.Value) -> ir.Value:
        add, integers = self._add, self._integers
        count = add("ReduceProd", add("Concat", integers([1]), shape, axis=0), keepdims=0)
        places = add("Range", integers(0), count, integers(1))
        for depth, turn in enumerate(self._loops):
            places = add("Add", places, add("Mul", turn, integers(_TURN_STRIDES[depth % len(_TURN_STRIDES)])))
        return add("Gather", self._editor.constant(table, np.float32), add("Mod", places, integers(_TABLE)))

    def _as_declared(self, value: ir.Value) -> ir.Value:
        """In the type that the node names, else in its input's."""
        like = operand(self._node, 0)
        dtype = attribute(self._node, "dtype") or like.dtype or self._node.outputs[0].dtype
        if dtype is None and opset(self._editor.model) >= _CAST_LIKE_OPSET:
            return self._add("CastLike", value, like)
        return self._add("Cast", value, to=int(dtype or _FLOAT))

    def _integers(self, values: int | Sequence[int]) -> ir.Value:
        return self._editor.constant(values, np.int64)
