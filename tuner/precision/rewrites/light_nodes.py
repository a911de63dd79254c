"""The light nodes that take the precision of the heavy one before them, which saves converting to and fro."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir


class Attachment(NamedTuple):
    """Ties a node to the heavy one with which it is converted. A heavy node is tied to itself."""

    heavy: ir.Node
    inputs: Sequence[int]
    """Those of the node that carry data."""


def _outputs(node: ir.Node) -> Sequence[ir.Value]:
    return node.outputs


def attach(
    nodes: Iterable[ir.Node],
    heavy_nodes: Container[ir.Node],
    data_inputs: Callable[[ir.Node], Sequence[int]],
    results: Callable[[ir.Node], Sequence[ir.Value]] = _outputs,
    leaders: Mapping[ir.Node, ir.Node] | None = None,
) -> dict[ir.Node, Attachment]:
    """Tie each node to the latest heavy node of its own graph whose data reaches it through attached nodes alone.

    `data_inputs` is empty for a node that cannot be converted. A node in `leaders` goes with that earlier one.
    """
    attached: dict[ir.Node, Attachment] = {}
    places = {}
    origins: dict[ir.Value | None, ir.Node] = {}
    for place, node in enumerate(nodes):
        places[node] = place
        inputs = data_inputs(node)
        candidates = []
        if node in heavy_nodes:
            candidates.append(node)
        for index in inputs:
            origin = origins.get(node.inputs[index])
            if origin and origin.graph is node.graph:
                candidates.append(origin)
        if inputs and leaders and leaders.get(node) in attached:
            candidates = [attached[leaders[node]].heavy]
        if candidates:
            latest = max(candidates, key=places.__getitem__)
            attached[node] = Attachment(latest, inputs)
            origins.update(dict.fromkeys(results(node), latest))
    return attached
