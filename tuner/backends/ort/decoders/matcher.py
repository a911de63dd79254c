"""A graph in which patterns are being looked for."""

import math
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from tuner.graph.constants import Constants
from tuner.graph.editor import Editor, operand, prune, standard_type
from tuner.graph.repeats import remove_repeats
from tuner.graph.symbols import Dim


class Matcher(Editor):
    """An editor that knows shapes and constants. Making one clears the graph of repeated work, which hides patterns."""

    def __init__(self, model: ir.Model, folder: Path) -> None:
        super().__init__(model)
        self.finish()
        self.sizes = remove_repeats(self, folder)
        prune(model.graph)
        self.constants = Constants(model, folder)

    def nodes(self, kind: str) -> list[ir.Node]:
        """Those that give float32, the one type for which the runtime has all the kernels."""
        nodes = [node for node in self.model.graph.all_nodes() if standard_type(node) == kind]
        return [node for node in nodes if self.sizes[node.outputs[0]].dtype == ir.DataType.FLOAT]

    def shape(self, value: ir.Value | None) -> tuple[Dim, ...]:
        """Empty too where it is not known."""
        return self.sizes[value].shape or ()

    def number(self, value: ir.Value | None) -> float | None:
        """Of a constant that broadcasts to any tensor without changing its shape."""
        shape = self.sizes[value].shape
        constant = self.constants.get(value) if shape in ((), (1,)) else None
        return float(constant.read().item()) if constant else None

    def integers(self, value: ir.Value | None) -> list[int] | None:
        content = self.sizes[value].fixed_content
        return None if content is None else list(content.ravel().tolist())

    def unscaled(self, value: ir.Value) -> tuple[ir.Value, float]:
        """What was multiplied or divided by numbers to give this, and the whole factor."""
        node = maker(value, "Mul", "Div")
        if node:
            for data, other in either_way(node)[: 2 if node.op_type == "Mul" else 1]:
                number = self.number(other)
                if number and math.isfinite(number):
                    source, factor = self.unscaled(data)
                    return source, factor * (number if node.op_type == "Mul" else 1 / number)
        return value, 1.0

    def replace(self, old: ir.Value, make: Callable[[], ir.Value]) -> None:
        """What is known of the old tensor holds for the new one."""

        def with_facts() -> ir.Value:
            new = make()
            self.sizes[new] = self.sizes[old]
            return new

        super().replace(old, with_facts)


def maker(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    """The node that gives this tensor, if it is of one of these kinds."""
    node = value.producer() if value else None
    return node if node and standard_type(node) in kinds else None


def either_way(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """Its two inputs, in both orders."""
    first, second = operand(node, 0), operand(node, 1)
    return [(first, second), (second, first)]
