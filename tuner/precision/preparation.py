"""What all routes share, done once: folding, the opset upgrades and calibration."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import msgspec
import onnx_ir as ir

from tuner.core.errors import EngineError, TunerError
from tuner.core.tensors import Tensors
from tuner.graph import opening
from tuner.graph.editing import attribute
from tuner.graph.onnx_files import HIDDEN_TYPE
from tuner.precision import calibration, naming
from tuner.precision.folding import fold_batch_norms
from tuner.precision.formats import Formats
from tuner.precision.listing import Listing
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.plan import PLAN, Plan, graph_file
from tuner.precision.region import KEEP, Region
from tuner.precision.rewrites.base import unexercised
from tuner.precision.rewriting import assign
from tuner.precision.speed import Speed
from tuner.precision.upgrading import write_upgrades

Samples = Callable[[], Iterable[Tensors]]


class Preparation:
    """Fills the folder for the formats in `wanted`. This uses up the listing's network."""

    def __init__(self, listing: Listing, wanted: Iterable[str], samples: Samples, folder: Path) -> None:
        self._listing, self.folder = listing, folder
        self._formats = {name: listing.formats[name] for name in wanted}
        self.notes: list[str] = []
        self.nodes, self.multiplications = sum(1 for _ in listing.network.model.graph.all_nodes()), 0.0
        regions = sorted(listing.regions.values(), key=lambda each: (not each.is_listed, -len(each.nodes)))
        self.plan = Plan({region.name: region.nodes for region in regions}, opening.opset(listing.network.model))
        self._find_opsets(listing.network)
        try:
            fold_batch_norms(listing.network)
            model = opening.gather_weights(listing.network.model, listing.model.parent, folder)
            sample = next(iter(samples()), None)
            opset = self._upgrade(model, sample)
            if sample is not None:
                self._calibrate(opset, samples)
            (folder / PLAN).write_bytes(msgspec.json.encode(self.plan))
            self.regions = self._review(Network(model, folder, self.plan.measured))
        except OSError as error:
            raise TunerError(
                f"Cannot convert the weights of {listing.model.name}: {error}. Check its files and the free space."
            ) from None

    def _find_opsets(self, network: Network) -> None:
        for name, row in self._formats.items():
            ways = assign(row, network.operators.values())
            needs = {operator.name: way.opset for way, operators in ways.items() for operator in operators}
            self.plan.opsets[name] = {
                region: max([self.plan.opset, *(needs.get(node, 0) for node in nodes)])
                for region, nodes in self.plan.regions.items()
            }

    def _upgrade(self, model: ir.Model, sample: Tensors | None) -> int:
        """Gives the opset to calibrate in."""
        needed = {name: set(by_region.values()) for name, by_region in self.plan.opsets.items()}
        to_calibrate = max(self.plan.opset, calibration.MIN_OPSET)
        failures = write_upgrades(model, {to_calibrate}.union(*needed.values()), self.folder, sample)
        for name, opsets in needed.items():
            if opset := min(opsets & failures.keys(), default=None):
                self.plan.refusals[name] = (
                    f"{name} needs opset {opset}, and {self._listing.model.name} cannot be upgraded from opset "
                    f"{self.plan.opset} ({failures[opset]}). Export it with opset {opset} or later."
                )
        return self.plan.opset if to_calibrate in failures else to_calibrate

    def _calibrate(self, opset: int, samples: Samples) -> None:
        network = Network(opening.open_graph(self.folder / graph_file(opset)), self.folder)
        watcher = calibration.Calibration(network)
        ways = {name: [way for way in row if way.operators(network)] for name, row in self._formats.items()}
        for operator in network.operators.values():
            watcher.watch_range(operator.data)
        for value in network.model.graph.inputs:
            is_tensor = isinstance(value.type, ir.TensorType) and HIDDEN_TYPE not in value.metadata_props
            if is_tensor and value.uses() and value.dtype and value.dtype.is_floating_point():
                watcher.watch_range(value)
        for way in dict.fromkeys(way for row in ways.values() for way in row):
            way.watch(network, watcher)
        try:
            self.plan.measured = watcher.run(samples())
        except EngineError as error:
            self.notes.append(f"No range was measured, so overflow is judged from masks and constants alone. {error}")
            for name, row in ways.items():
                if any(way.clips for way in row):
                    self.plan.refusals.setdefault(name, f"{name} needs calibration. {error}")

    def _review(self, network: Network) -> list[Region]:
        """The regions in view of what was measured."""
        members = {node for region in self._listing.regions.values() for node in region.nodes}
        operators = [operator for operator in network.operators.values() if operator.name in members]
        unchanged, clips = defaultdict[str, set[str]](set), False
        for name, row in self._formats.items():
            by_reason = defaultdict(list)
            for way, taken in assign(row, operators).items() if name not in self.plan.refusals else ():
                objections = way.objections(network, [operator.node for operator in taken])
                for operator in taken:
                    if reason := objections.get(operator.node):
                        by_reason[f"stay in float, as {reason}"].append(operator.name)
                    elif reason := unexercised(network, operator.data):
                        by_reason[f"are converted but their loss is not checked, as {reason}"].append(operator.name)
                clips |= way.clips
                # An operator that drops out changes which light nodes its neighbours take with them.
                if not (objections or self._listing.is_normalised or (way.clips and _zero_inputs(network))):
                    unchanged[name].update(each.name for each in taken if way.is_as_in_version_1(each))
            self.notes += (
                f"Under {name}, these {reason}: {naming.some(nodes)}." for reason, nodes in by_reason.items()
            )
        if clips and (idle := _zero_inputs(network)):
            self.notes.append(
                f"These inputs are all zero in calibration: {naming.some(idle)}. Add samples that use them."
            )
        work = {operator.name: _work(network, operator) for operator in network.operators.values()}
        total, regions = sum(work.values()), []
        self.multiplications = total
        times = {operator.name: _times(network, operator, self._formats) for operator in operators}
        for region in self._listing.regions.values():
            earlier = self._listing.earlier.get(region.name, ())
            changed = tuple(
                name for name in region.formats if name in self._formats and not unchanged[name].issuperset(earlier)
            )
            share = sum(map(work.__getitem__, region.nodes)) / total if total else region.share
            formats = tuple(name for name in region.formats if name not in self.plan.refusals)
            rows = {name: [times[node][name] for node in region.nodes] for name in (KEEP, *self._formats)}
            sums = {name: (sum(each[0] for each in own), sum(each[1] for each in own)) for name, own in rows.items()}
            regions.append(replace(region, formats=formats, share=share, changed=changed, times=sums if total else {}))
        return regions


def _zero_inputs(network: Network) -> list[str]:
    found = {str(value.name): network.measured(value) for value in network.model.graph.inputs}
    return [name for name, each in found.items() if each.unexercised and each.size]


def _times(network: Network, operator: Operator, formats: Formats) -> dict[str, tuple[float, float]]:
    work, (inputs, outputs) = _work(network, operator), operator.channels
    elements = work / operator.size * (inputs + outputs)
    ridge = max((way.speed.ridge for row in formats.values() for way in row), default=0)
    kept = Speed(ridge).times(operator.size, operator.weight.dtype.bitwidth, work, elements)
    ways = {name: next((way for way in row if way.takes(operator)), None) for name, row in formats.items()}
    return {KEEP: kept} | {
        name: way.speed.times(operator.size, way.element.bitwidth, work, elements) if way else kept
        for name, way in ways.items()
    }


def _work(network: Network, operator: Operator) -> float:
    """Its multiplications on the largest sample."""
    strides = math.prod(attribute(operator.node, "strides", ())) if operator.node.op_type == "Conv" else 1
    weights = operator.size if operator.is_convolution else math.prod(operator.channels)
    return float(network.measured(operator.data).size / operator.channels[0] * weights / strides)
