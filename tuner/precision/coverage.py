"""The large shares of a model's weights and of its time that no region holds, and that no search can therefore cut."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import onnx_ir as ir

from tuner.backends.protocol import Layer
from tuner.core.text import printable
from tuner.graph.constants import constant
from tuner.graph.dependence import DataFlow
from tuner.precision.network import Network

_MIN_SHARE = 0.25
"""With this much left as it is, halving all the rest gives only 1.6×."""
_MIN_SHARE_OF_A_KIND = 0.1
"""Every model has small shares of many kinds, and naming them would tell nothing."""
_MIN_BYTES = 1 << 20


def weight_notes(network: Network, in_regions: Collection[str], converts_ties: bool) -> list[str]:
    """`in_regions` names the heavy nodes of all regions."""
    covered = [node for node in network.all_operators if node.name in in_regions]
    if converts_ties:
        covered += [table.node for node in covered for table in network.ties.get(node, ())]
    weights = [value for node in covered for value in node.inputs if value in network.constants]
    held = DataFlow(network.model.graph).upstream(weights)
    total = 0
    left: dict[str, float] = defaultdict(float)
    for value in _stored_tensors(network.model):
        stored = constant(value, network.folder)
        if not stored or stored.dtype == ir.DataType.STRING:
            continue
        size = math.prod(stored.shape) * stored.dtype.bitwidth // 8
        total += size
        if value not in held:
            left[_reader(network, value)] += size
    return _notes(left, total, "the weights") if total >= _MIN_BYTES else []


def time_notes(layers: Iterable[Layer], in_regions: Collection[str]) -> list[str]:
    """For a profile of the default."""
    total = 0.0
    left: dict[str, float] = defaultdict(float)
    for layer in layers:
        total += layer.time_ms or 0.0
        # A layer with no node only changes a layout, for whichever layer comes next.
        if layer.nodes and not any(node in in_regions for node in layer.nodes):
            left[layer.kind] += layer.time_ms or 0.0
    return _notes(left, total, "the default's time") if total else []


def _stored_tensors(model: ir.Model) -> list[ir.Value]:
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    values += (node.outputs[0] for node in model.graph.all_nodes() if node.op_type == "Constant")
    return [value for value in values if value.uses()]


def _reader(network: Network, value: ir.Value) -> str:
    """The operator that applies a weight to data, after any that only prepare it."""
    node = next(iter(value.uses())).node
    while node.outputs[0] in network.constants and node.outputs[0].uses():
        node = next(iter(node.outputs[0].uses())).node
    return node.op_type


def _notes(amounts: Mapping[str, float], total: float, what: str) -> list[str]:
    shares = {kind: amount / total for kind, amount in amounts.items() if amount >= _MIN_SHARE_OF_A_KIND * total}
    if sum(shares.values()) < _MIN_SHARE:
        return []
    largest_first = sorted(shares, key=lambda kind: -shares[kind])
    listed = ", ".join(f"{shares[kind]:.0%} in {printable(kind)}" for kind in largest_first)
    return [f"No precision region covers this much of {what}: {listed}."]
