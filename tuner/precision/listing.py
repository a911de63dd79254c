"""A model's regions, with what each can be converted to."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tuner.backends.families import PRECISION
from tuner.backends.precision import PrecisionTraits
from tuner.graph.dependence import shape_deciders
from tuner.graph.editing import attribute
from tuner.graph.opening import open_graph
from tuner.graph.work import positions
from tuner.precision import naming, products, version_1
from tuner.precision.cutting import Cut, cut
from tuner.precision.formats import Formats, offered
from tuner.precision.network import Network
from tuner.precision.operators import RECURRENT, Operator, why_none
from tuner.precision.region import CALIBRATION, Region

_MAX_DECIDING_SHARE = 0.9
"""Where more of the work decides a shape, as in a detector that filters its boxes, nothing would be left to tune."""


class Listing:
    """Regions follow from the graph and the back end alone. `formats` only limits their values."""

    def __init__(self, model: Path, traits: PrecisionTraits, formats: Formats) -> None:
        self.model, self.formats, self.notes = model, formats, list[str]()
        self.network = Network(open_graph(model), model.parent)
        earlier = {
            name: [each.name for each in found] for name, found in version_1.regions(self.network, traits).items()
        }
        self.is_normalised = products.normalise(self.network)
        if self.is_normalised:
            self.network = Network(self.network.model, model.parent)
        self._work = self._estimate_work()
        self._total, self._places = sum(self._work.values()), _places(self.network)
        rewrites = [rewrite for row in offered(traits).values() for rewrite in row]
        taken = [each for each in self._work if any(rewrite.takes(each) for rewrite in rewrites)]
        work = {operator: self._work[operator] for operator in self._without_deciders(taken)}
        by_name = {operator.name: operator for operator in work}
        self._earlier = {name: [by_name[node] for node in nodes if node in by_name] for name, nodes in earlier.items()}
        self._earlier_names = {frozenset(operators): name for name, operators in self._earlier.items()}
        self.regions: dict[str, Region] = {}
        """The listed ones first, then each before its parts."""
        self._add(cut(self.network.model.graph, work))
        recurrent = [str(node.name) for node in self.network.model.graph.all_nodes() if node.op_type in RECURRENT]
        if recurrent and self.regions:
            self.notes.append(
                f"No format converts a recurrent layer, so these stay in float: {naming.some(recurrent)}."
            )
        self.earlier = {f"{PRECISION}{name}": nodes for name, nodes in earlier.items()}
        """The nodes of each region of version 1."""
        for name, operators in self._earlier.items():
            region = self.regions.get(PRECISION + name) or self._region(name, operators, is_listed=False)
            values = (each for each in formats if each in (*region.formats, *version_1.formats(traits)))
            self.regions[region.name] = replace(region, formats=tuple(values))

    def why_none(self) -> str:
        return why_none(self.network.model, self.network.constants)

    def _estimate_work(self) -> dict[Operator, float]:
        counts = positions(self.network.model.graph, self.network.constants)
        return {
            each: each.size * counts.get(node.outputs[0] if node.op_type == "Conv" else each.data, 1.0)
            for node, each in self.network.operators.items()
        }

    def _without_deciders(self, operators: list[Operator]) -> list[Operator]:
        deciders = shape_deciders(self.network.model.graph)
        deciding = [operator for operator in operators if operator.node in deciders]
        if not deciding:
            return operators
        if sum(map(self._work.__getitem__, deciding)) > _MAX_DECIDING_SHARE * self._total:
            self.notes.append(
                "Nearly every layer helps to decide a shape or a length, so converting one may change that. "
                "If routes fail on an output's shape, judge them with --accuracyFunction."
            )
            return operators
        names = naming.some([operator.name for operator in deciding])
        self.notes.append(f"These decide a shape or a length, and stay in float: {names}.")
        return [operator for operator in operators if operator.node not in deciders]

    def _add(self, cuts: Sequence[Cut]) -> None:
        pending: list[tuple[Cut, str | None]] = [(each, None) for each in cuts]
        parts: dict[str, list[str]] = {}
        for each, whole in pending:
            region = self._region(self._name(each), each.operators, is_listed=whole is None)
            self.regions[region.name] = region
            if whole:
                parts.setdefault(whole, []).append(region.name)
            pending += ((part, region.name) for part in each.parts)
        self.regions.update((name, replace(self.regions[name], parts=tuple(names))) for name, names in parts.items())

    def _name(self, each: Cut) -> str:
        """A name of version 1 never comes to mean other operators."""
        operators = frozenset(each.operators)
        name = each.label if each.is_named else self._earlier_names.get(operators, each.label)
        while (
            frozenset(self._earlier.get(name, operators)) != operators
            or PRECISION + name in self.regions
            or PRECISION + name == CALIBRATION.name
        ):
            name += "_"
        return name

    def _region(self, name: str, operators: Sequence[Operator], is_listed: bool) -> Region:
        return Region(
            PRECISION + name,
            tuple(operator.name for operator in operators),
            tuple(value for value, row in self.formats.items() if any(any(map(way.takes, operators)) for way in row)),
            naming.summary(operators),
            sum(map(self._work.__getitem__, operators)) / self._total,
            hashlib.sha256(str(sorted(map(self._places.__getitem__, operators))).encode()).hexdigest()[:16],
            is_listed,
        )


def _places(network: Network) -> Mapping[Operator, str]:
    """What each operator is and how deep it lies, and which it is of those that agree in both."""
    places, seen = {}, Counter[str]()
    for node, operator in network.operators.items():
        kind = f"{node.op_type}{operator.weight.shape[2:]}" if operator.is_convolution else "product"
        strides = [step for step in attribute(node, "strides", ()) if step != 1]
        place = f"{kind}{operator.channels}{operator.size}{strides}@{network.depths[node.outputs[0]]}"
        places[operator] = f"{place}#{seen[place]}"
        seen[place] += 1
    return places
