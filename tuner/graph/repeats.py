"""Removing what an exported transformer computes again in each layer: sizes, masks, and casts that change nothing."""

import math
from collections.abc import Hashable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tuner.graph.constants import constant
from tuner.graph.editor import Editor, attribute, standard_type, subgraphs
from tuner.graph.sizes import MAX_CONTENT, Sizes
from tuner.graph.symbols import Size

_PURE = ("Cast", "Concat", "Equal", "Expand", "Gather", "Range", "Reshape", "Shape", "Slice", "Unsqueeze", "Where")
"""Those with which a mask or a rotary table is fitted to a layer."""


def remove_repeats(editor: Editor, folder: Path) -> Sizes:
    """Gives what was learnt of each tensor on the way. `folder` holds the weights."""
    sizes = Sizes(editor.model, folder)
    _Walk(editor, sizes, folder).through(editor.model.graph)
    return sizes


class _Walk:
    """Points the readers of each node at an equal tensor that is there already. The node is left for pruning."""

    def __init__(self, editor: Editor, sizes: Sizes, folder: Path) -> None:
        self._editor = editor
        self._sizes = sizes
        self._folder = folder

    def through(self, graph: ir.Graph) -> None:
        seen: dict[Hashable, ir.Value] = {}
        for node in graph:
            for inner in subgraphs(node):
                self.through(inner)
            self._sizes.infer(node)
            if standard_type(node) == "Reshape":
                self._fix_target(node)
            if len(node.outputs) != 1:
                continue
            result = node.outputs[0]
            equal = self._as_constant(result) or self._unchanged_input(node) or seen.setdefault(self._key(node), result)
            if equal is not result:
                for use in tuple(result.uses()):
                    use.node.replace_input_with(use.idx, equal)

    def _as_constant(self, value: ir.Value) -> ir.Value | None:
        content = self._sizes[value].fixed_content
        stored = constant(value, self._folder)
        if content is None and stored and stored.dtype == ir.DataType.FLOAT and math.prod(stored.shape) <= MAX_CONTENT:
            content = stored.read()
        return None if content is None else self._editor.constant(content)

    def _unchanged_input(self, node: ir.Node) -> ir.Value | None:
        kind = standard_type(node)
        if kind == "Identity":
            return node.inputs[0]
        if kind not in ("Cast", "Expand", "Reshape"):
            return None
        before, after = self._sizes[node.inputs[0]], self._sizes[node.outputs[0]]
        is_same = before.dtype and before.dtype == after.dtype
        if kind != "Cast":
            is_same = before.shape is not None and before.shape == after.shape
        return node.inputs[0] if is_same else None

    def _key(self, node: ir.Node) -> Hashable:
        facts = self._sizes[node.outputs[0]]
        if facts.content is not None:
            return facts.dtype, facts.shape, *facts.content.flat
        if standard_type(node) in _PURE:
            return node.op_type, *node.inputs, repr([(name, given.value) for name, given in node.attributes.items()])
        return node

    def _fix_target(self, reshape: ir.Node) -> None:
        """Write a computed target as a constant, in which 0 keeps a size and -1 takes what is left."""
        data, target = (self._sizes[value] for value in (*reshape.inputs, None)[:2])
        if target.content is None or target.fixed_content is not None:
            return
        given = target.content.ravel().tolist()
        dims = list(given)
        for axis, dim in enumerate(dims):
            if isinstance(dim, Size):
                is_kept = data.shape is not None and data.shape[axis : axis + 1] == (dim,)
                dims[axis] = 0 if is_kept else -1
        # Beside a size that is 0, as a cache's may be, -1 has no meaning.
        is_ambiguous = -1 in dims and -1 not in given and 0 in dims[1:]
        if 0 in given or dims.count(-1) > 1 or is_ambiguous:
            return
        reshape.replace_input_with(1, self._editor.constant(dims, np.int64))
        if attribute(reshape, "allowzero"):
            del reshape.attributes["allowzero"]
