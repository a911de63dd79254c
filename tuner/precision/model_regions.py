"""A model's regions, with the formats that each can be converted to."""

import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from tuner.backends.families import PRECISION
from tuner.backends.precision import PrecisionTraits, Scheme
from tuner.graph.dependence import depths, shape_deciders
from tuner.graph.editor import attribute
from tuner.graph.functions import REVEALED
from tuner.graph.ir_model import open_graph
from tuner.graph.work import positions
from tuner.precision import names, products
from tuner.precision.cuts import Cut, cut
from tuner.precision.formats import Formats, first_taker, supported_formats
from tuner.precision.fused_nodes import take_apart
from tuner.precision.network import Network
from tuner.precision.operators import RECURRENT, Operator, why_none
from tuner.precision.region import WHOLE_MODEL_KNOBS, Region
from tuner.precision.rewrites.base import Rewrite
from tuner.precision.tables import tie_copies

_MAX_DECIDING_SHARE = 0.9
"""Where more of the work decides a shape, as in a detector that filters its boxes, nothing would be left to tune."""


class ModelRegions:
    """Regions follow from the graph and the back end alone. `formats` only limits their values."""

    def __init__(self, model: Path, traits: PrecisionTraits, formats: Formats, scope: str = "") -> None:
        self.model = model
        self.formats = formats
        self.notes: list[str] = []
        self.network = _normalised_network(model)
        self._prefix = PRECISION + scope
        self._converts_tables = Scheme.LOOKUP in traits.schemes
        self._work = _estimated_work(self.network)
        self._total_work = sum(self._work.values())
        self._places = _places(self.network)
        operators = self._without_deciders(_convertible(self.network, traits))
        cuts = cut({operator: self._work[operator] for operator in operators}, _kept_apart(operators, traits))
        self.regions = self._regions_of(cuts)
        """By knob name: the listed ones first, then each before its parts."""
        self._note_angles(operators)
        self._note_recurrent_layers()

    def why_none(self) -> str:
        if self.regions:
            return "its only products with fixed weights compute angles for Sin or Cos"
        return why_none(self.network.model, self.network.constants)

    def _without_deciders(self, operators: list[Operator]) -> list[Operator]:
        deciders = shape_deciders(self.network.model.graph)
        deciding = [operator for operator in operators if operator.node in deciders]
        if not deciding:
            return operators
        if self._share(deciding) > _MAX_DECIDING_SHARE:
            self.notes.append(
                "Nearly every layer helps to decide a shape or a length, so converting one may change that. "
                "If routes fail on an output's shape, judge them with --accuracyFunction."
            )
            return operators
        shown = names.first_few([operator.name for operator in deciding])
        self.notes.append(f"These decide a shape or a length, and stay in float: {shown}.")
        return [operator for operator in operators if operator.node not in deciders]

    def _note_angles(self, operators: list[Operator]) -> None:
        angles = [operator.name for operator in operators if operator.node in self.network.angle_nodes]
        if angles:
            self.notes.append(f"These compute angles for Sin or Cos, and stay in float: {names.first_few(angles)}.")

    def _note_recurrent_layers(self) -> None:
        converted = {node for region in self.regions.values() for node in region.nodes}
        nodes = self.network.model.graph.all_nodes()
        recurrent = [str(node.name) for node in nodes if node.op_type in RECURRENT and node.name not in converted]
        if recurrent and self.regions:
            shown = names.first_few(recurrent)
            self.notes.append(f"No format converts a recurrent layer, so these stay in float: {shown}.")

    def _regions_of(self, cuts: Sequence[Cut]) -> dict[str, Region]:
        regions: dict[str, Region] = {}
        parts = defaultdict(list)
        pending: deque[tuple[Cut, str | None]] = deque((each, None) for each in cuts)
        while pending:
            each, whole = pending.popleft()
            name = self._prefix + each.label
            while name in regions or name in WHOLE_MODEL_KNOBS:
                name += "_"
            regions[name] = self._region(name, each.operators, is_listed=whole is None)
            if each.alias:
                regions[name] = replace(regions[name], alias=self._prefix + each.alias)
            if whole and regions[name].nodes:
                parts[whole].append(name)
            for part in each.parts:
                pending.append((part, name))
        for name, own_parts in parts.items():
            regions[name] = replace(regions[name], parts=tuple(own_parts))
        return regions

    def _region(self, name: str, operators: Sequence[Operator], is_listed: bool) -> Region:
        formats = []
        for value, rewrites in self.formats.items():
            if any(first_taker(rewrites, operator) for operator in operators):
                formats.append(value)
        # Route files store the signature, so the way in which it is made must never change.
        places = sorted(self._places[operator] for operator in operators)
        # Angles leave only now, so that a stored route still finds each of its regions, even one that is left empty.
        operators = [operator for operator in operators if operator.node not in self.network.angle_nodes]
        tied = [table for operator in operators for table in self.network.ties.get(operator.node, ())]
        return Region(
            name=name,
            nodes=tuple(operator.name for operator in operators),
            formats=tuple(formats),
            summary=names.summary(operators, is_tied=bool(tied) and self._converts_tables),
            share=self._share(operators),
            signature=hashlib.sha256(str(places).encode()).hexdigest()[:16],
            is_listed=is_listed and bool(operators),
        )

    def _share(self, operators: Sequence[Operator]) -> float:
        return sum(self._work[operator] for operator in operators) / self._total_work


def _normalised_network(model: Path) -> Network:
    network = Network(open_graph(model), model.parent)
    if take_apart(network):
        network.finish()
        network = Network(network.model, model.parent)
    if products.normalise(network):
        network = Network(network.model, model.parent)
    if tie_copies(network, network.tables, network.operators.values()):
        network.finish()
        network = Network(network.model, model.parent)
    return network


def _convertible(network: Network, traits: PrecisionTraits) -> list[Operator]:
    """The operators that some format of the back end takes."""
    rewrites: list[Rewrite] = []
    for of_one_format in supported_formats(traits).values():
        rewrites.extend(of_one_format)
    return [operator for operator in network.all_operators.values() if first_taker(rewrites, operator)]


def _kept_apart(operators: Sequence[Operator], traits: PrecisionTraits) -> set[Operator]:
    """Those that get regions of their own, so that a stored route still finds the regions of the others."""
    apart = set()
    for operator in operators:
        is_widened = operator.is_convolution and operator.weight.dtype != ir.DataType.FLOAT
        if REVEALED in operator.node.metadata_props or (is_widened and Scheme.QLINEAR in traits.schemes):
            apart.add(operator)
    return apart


def _estimated_work(network: Network) -> dict[Operator, float]:
    """Weights times positions."""
    counts = positions(network.model.graph, network.constants)
    work = {}
    for node, operator in network.all_operators.items():
        # A convolution applies its weights once for each position of its result.
        counted = node.outputs[0] if node.op_type == "Conv" else operator.data
        work[operator] = operator.weights_read * counts.get(counted, 1.0)
    return work


def _places(network: Network) -> dict[Operator, str]:
    """What each operator is and how deep it lies, and which it is of those that agree in both."""
    places = {}
    seen = Counter[str]()
    depth = depths(network.model.graph, {node for node in network.operators if REVEALED not in node.metadata_props})
    for node, operator in network.all_operators.items():
        kind = operator.family or "product"
        if operator.is_convolution:
            kind = f"{node.op_type}{operator.weight.shape[2:]}"
        if REVEALED in node.metadata_props:
            kind = f"revealed {kind}"
        strides = [step for step in attribute(node, "strides", ()) if step != 1]
        place = f"{kind}{operator.channels}{operator.size}{strides}@{depth[node.outputs[0]]}"
        places[operator] = f"{place}#{seen[place]}"
        seen[place] += 1
    return places
