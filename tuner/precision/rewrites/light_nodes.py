"""The light operators that take the precision of the heavy one before them, which saves converting to and fro."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir


class Member(NamedTuple):
    """A node that is converted whenever its leader is."""

    leader: ir.Node
    inputs: Sequence[int]
    """Those that carry data."""


def follow(
    nodes: Iterable[ir.Node],
    heavy: Container[ir.Node],
    data_inputs: Callable[[ir.Node], Sequence[int]],
    results: Callable[[ir.Node], Sequence[ir.Value]] = lambda node: node.outputs,
) -> dict[ir.Node, Member]:
    """A node's leader is the latest heavy node of its own graph whose data reaches it through members alone."""
    members = {}
    origins: dict[ir.Value | None, tuple[int, ir.Node]] = {}
    for place, node in enumerate(nodes):
        inputs = data_inputs(node)
        reaching = [origins[node.inputs[index]] for index in inputs if node.inputs[index] in origins]
        reaching = [origin for origin in reaching if origin[1].graph is node.graph]
        if origin := (place, node) if node in heavy else max(reaching, default=None):
            members[node] = Member(origin[1], inputs)
            origins.update(dict.fromkeys(results(node), origin))
    return members
