"""What all routes share, made once: the model in each opset that they need, and the ranges of its tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from tuner.core.errors import EngineError, TunerError
from tuner.core.tensors import Profile, Tensors
from tuner.graph import ir_model
from tuner.graph.onnx_files import HIDDEN_TYPE
from tuner.precision import calibration, names, time_hints
from tuner.precision.attention import add_stretches
from tuner.precision.calibration import Calibration, OpenRunner
from tuner.precision.folds import fold_scales
from tuner.precision.formats import assign
from tuner.precision.model_regions import ModelRegions
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.opsets import write_upgrades
from tuner.precision.plan import Measured, Plan, graph_file, write_plan
from tuner.precision.region import Region
from tuner.precision.rewrites.base import Rewrite, unseen_inputs

Samples = Callable[[], Iterable[Tensors]]


@dataclass(frozen=True)
class Target:
    """What is known of the engines that will be built."""

    profiles: Sequence[Profile] = ()
    open_runner: OpenRunner | None = None
    """Runs a graph on their back end, for a model that the reference runtime cannot run."""


class CalibratedModel:
    """Fills the folder for the formats in `wanted`. This uses up the network of `model_regions`."""

    def __init__(
        self,
        model_regions: ModelRegions,
        wanted: Iterable[str],
        samples: Samples,
        folder: Path,
        target: Target | None = None,
    ) -> None:
        self._target = target or Target()
        self.folder = folder
        self.notes: list[str] = []
        self.unchecked: dict[str, str] = {}
        """The nodes that some format converts although the samples give them nothing to compute on, and why."""
        self._path = model_regions.model
        self._formats = {name: model_regions.formats[name] for name in wanted}
        network = model_regions.network
        regions = list(model_regions.regions.values())
        self.node_count = len(list(network.model.graph.all_nodes()))
        self.plan = self._new_plan(network, regions)
        try:
            network = self._fill_folder(network, samples)
            self._note_what_samples_miss(network, regions)
        except OSError as error:
            raise TunerError(
                f"Cannot convert the weights of {self._path.name}: {error}. Check its files and the free space."
            ) from None
        self.network = network
        """With its measurements."""
        self.multiplications = time_hints.total_multiplications(network)
        """On the largest sample."""
        self.regions = time_hints.with_times(self._without_refused_formats(regions), network, self._formats)

    def _new_plan(self, network: Network, regions: list[Region]) -> Plan:
        # Each region comes before its parts, which then overrule it.
        ordered = sorted(regions, key=lambda region: (not region.is_listed, -len(region.nodes)))
        plan = Plan({region.name: region.nodes for region in ordered}, ir_model.opset(network.model))
        for name, rewrites in self._formats.items():
            needed = {}
            for rewrite, operators in assign(rewrites, network.all_operators.values()).items():
                for operator in operators:
                    needed[operator.name] = rewrite.opset
            plan.opsets[name] = {}
            for region, nodes in plan.regions.items():
                highest = max((needed.get(node, 0) for node in nodes), default=0)
                plan.opsets[name][region] = max(plan.opset, highest)
        return plan

    def _fill_folder(self, network: Network, samples: Samples) -> Network:
        """Gives the network that the folder now holds, with its measurements."""
        fold_scales(network)
        model = ir_model.gather_weights(network.model, self._path.parent, self.folder)
        first_sample = next(iter(samples()), None)
        opset = self._upgrade(model, first_sample)
        if first_sample is not None:
            self._calibrate(opset, samples)
        write_plan(self.plan, self.folder)
        return Network(model, self.folder, self.plan.measured)

    def _upgrade(self, model: ir.Model, sample: Tensors | None) -> int:
        """Gives the opset to calibrate in."""
        to_calibrate = max(self.plan.opset, calibration.MIN_OPSET)
        needed = {to_calibrate}
        for by_region in self.plan.opsets.values():
            needed.update(by_region.values())
        failures = write_upgrades(model, needed, self.folder, sample)
        for name, by_region in self.plan.opsets.items():
            failed = failures.keys() & by_region.values()
            if failed:
                opset = min(failed)
                self.plan.refusals[name] = (
                    f"{name} needs opset {opset}, and {self._path.name} cannot be upgraded from opset "
                    f"{self.plan.opset} ({failures[opset]}). Export it with opset {opset} or later."
                )
        if to_calibrate in failures:
            return self.plan.opset
        return to_calibrate

    def _calibrate(self, opset: int, samples: Samples) -> None:
        try:
            self.plan.measured = self._measure_anywhere(opset, samples)
        except EngineError as error:
            self.notes.append(f"No range was measured, so overflow is judged from masks and constants alone. {error}")
            network = self._open(opset)
            for name, rewrites in self._formats.items():
                if any(rewrite.clips and rewrite.operators(network) for rewrite in rewrites):
                    self.plan.refusals.setdefault(name, f"{name} needs calibration. {error}")
        add_stretches(self.plan.measured.values(), samples(), self._target.profiles)

    def _measure_anywhere(self, opset: int, samples: Samples) -> dict[str, Measured]:
        """Raises EngineError."""
        try:
            return self._probes(opset).run(samples())
        except EngineError as error:
            if not self._target.open_runner:
                raise
            reason = str(error)
        try:
            measured = self._probes(opset).run(samples(), self._target.open_runner)
        except EngineError as error:
            raise EngineError(f"{reason} Nor could the back end calibrate it: {error}") from None
        self.notes.append("ONNX Runtime cannot run the model, so the back end calibrated it, and no loss is hinted.")
        return measured

    def _open(self, opset: int) -> Network:
        return Network(ir_model.open_graph(self.folder / graph_file(opset)), self.folder)

    def _probes(self, opset: int) -> Calibration:
        network = self._open(opset)
        probes = Calibration(network)
        for operator in network.all_operators.values():
            probes.watch_range(operator.data)
            if operator.is_nested:
                probes.watch_range(operator.result)
        for value in network.model.graph.inputs:
            if value.uses() and _is_float_tensor(value):
                probes.watch_range(value)
        watching: list[Rewrite] = []
        for rewrites in self._formats.values():
            for rewrite in rewrites:
                if rewrite not in watching and rewrite.operators(network):
                    watching.append(rewrite)
                    rewrite.watch(network, probes)
        return probes

    def _note_what_samples_miss(self, network: Network, regions: list[Region]) -> None:
        in_regions: set[str] = set()
        for region in regions:
            in_regions.update(region.nodes)
        operators = [operator for operator in network.all_operators.values() if operator.name in in_regions]
        clips = False
        formats_by_remark = defaultdict(list)
        for name, rewrites in self._formats.items():
            if name in self.plan.refusals:
                continue
            assigned = assign(rewrites, operators)
            for reason, nodes in self._refused(network, assigned).items():
                formats_by_remark[f"these stay in float, as {reason}: {names.first_few(nodes)}"].append(name)
            clips |= any(rewrite.clips for rewrite in assigned)
        for remark, formats in formats_by_remark.items():
            self.notes.append(f"Under {', '.join(formats)}, {remark}.")
        zero_inputs = _zero_inputs(network)
        if clips and zero_inputs:
            shown = names.first_few(zero_inputs)
            self.notes.append(f"These inputs are all zero in calibration: {shown}. Add samples that use them.")

    def _refused(self, network: Network, assigned: dict[Rewrite, list[Operator]]) -> dict[str, list[str]]:
        """The nodes that each objection holds for. The others are added to `unchecked`, where they are so."""
        refused = defaultdict(list)
        for rewrite, operators in assigned.items():
            nodes = [operator.node for operator in operators]
            objections = rewrite.objections(network, nodes)
            unseen = unseen_inputs(network, [each.node for each in operators if not _has_fixed_input(network, each)])
            for node in nodes:
                if node in objections:
                    refused[objections[node]].append(str(node.name))
                elif node in unseen:
                    self.unchecked[str(node.name)] = unseen[node]
        return refused

    def _without_refused_formats(self, regions: list[Region]) -> list[Region]:
        result = []
        for region in regions:
            formats = tuple(name for name in region.formats if name not in self.plan.refusals)
            result.append(replace(region, formats=formats))
        return result


def _has_fixed_input(network: Network, operator: Operator) -> bool:
    """As the zeros are with which DETR's decoder starts. The samples then show all that it will ever compute."""
    return not operator.is_nested and operator.data not in network.data


def _is_float_tensor(value: ir.Value) -> bool:
    if not isinstance(value.type, ir.TensorType) or HIDDEN_TYPE in value.metadata_props:
        return False
    return value.type.dtype.is_floating_point()


def _zero_inputs(network: Network) -> list[str]:
    found = []
    for value in network.model.graph.inputs:
        measured = network.measured(value)
        if measured.unexercised and measured.size:
            found.append(str(value.name))
    return found
