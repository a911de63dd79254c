"""What all routes share, done once: the opset upgrade, calibration, and the weights in each precision."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import onnx
import onnx.version_converter
from onnx import ModelProto

from tuner.backends.precision import PrecisionStyle
from tuner.core.errors import EngineError, TunerError
from tuner.core.tensors import Tensors
from tuner.graph.onnx_files import drop_weights_from_inputs
from tuner.precision import followers, graphs, quantising, smoothing
from tuner.precision.calibration import Calibration, Channels, Measured
from tuner.precision.constants import scopes
from tuner.precision.folding import fold_batch_norms
from tuner.precision.operators import Operator, heavy_operators
from tuner.precision.plan import GRAPH, PLAN, Plan, Region, Step, Store, move_weights
from tuner.precision.regions import split

_DYNAMIC_OPSET, _PER_CHANNEL_OPSET = 11, 13


def prepare(model: Path, style: PrecisionStyle, samples: Iterable[Tensors], folder: Path) -> None:
    try:
        parsed, regions = _open(model, style, folder)
        planner = _Planner(parsed, regions, folder, style)
        if style == "tensorrt":
            planner.plan_for_tensorrt(samples)
        else:
            planner.plan_for_onnxruntime(samples)
        (folder / GRAPH).write_bytes(parsed.SerializeToString(deterministic=True))
        (folder / PLAN).write_bytes(msgspec.json.encode(planner.plan))
    except EngineError as error:
        raise TunerError(f"Cannot calibrate {model.name} for int8. {error} Check the samples.") from None
    except OSError as error:
        raise TunerError(
            f"Cannot convert the weights of {model.name}: {error}. Check its weight files and the free space."
        ) from None


def _open(path: Path, style: PrecisionStyle, folder: Path) -> tuple[ModelProto, dict[str, str]]:
    """The model, in an opset that has what is needed and with its weights in `folder`, and each heavy node's region."""
    model = graphs.open_model(path)
    operators = [(operator, name) for name, found in split(model, path.parent, style).items() for operator in found]
    regions = {operator.node.name: name for operator, name in operators}
    static = style == "tensorrt" or any(operator.is_convolution for operator, _ in operators)
    move_weights(model, path.parent, folder)
    weights = {tensor.name for tensor in model.graph.initializer}
    drop_weights_from_inputs(model, {value.name for value in model.graph.input} - weights)
    needed = _PER_CHANNEL_OPSET if static else _DYNAMIC_OPSET
    if regions and graphs.opset(model) < needed:
        model = _upgraded(model, needed, path.name)
    return model, regions


def _upgraded(model: ModelProto, opset: int, name: str) -> ModelProto:
    try:
        upgraded = onnx.version_converter.convert_version(model, opset)
    # The converter's C++ raises several kinds.
    except Exception as error:
        cause = " ".join(str(error).rpartition(" failed: ")[2].split())[:200].rstrip(".")
        raise TunerError(
            f"int8 needs opset {opset}, and {name} cannot be upgraded from opset {graphs.opset(model)} ({cause}). "
            f"Export it with opset {opset} or later."
        ) from None
    # The converter writes what it inferred into these.
    for field in ("input", "output"):
        upgraded.graph.ClearField(field)
        getattr(upgraded.graph, field).extend(getattr(model.graph, field))
    least_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    upgraded.ir_version = max(model.ir_version, least_version)
    graphs.name_nodes(upgraded)
    return upgraded


class _Planner:
    def __init__(self, model: ModelProto, regions: Mapping[str, str], folder: Path, style: PrecisionStyle) -> None:
        self.plan = Plan(graphs.unused_prefix(model), {name: Region() for name in regions.values()})
        self._model, self._regions, self._folder, self._style = model, regions, folder, style
        self._store = Store(model, folder, self.plan.prefix)
        self._read_graph()
        fold_batch_norms(model.graph, self._constants, self._operators.values(), self._store)
        self._read_graph()

    def plan_for_onnxruntime(self, samples: Iterable[Tensors]) -> None:
        convolutions, products = {}, defaultdict(list)
        for name, operator in self._operators.items():
            if operator.is_convolution:
                convolutions[name] = self._regions[name]
            elif name in self._nodes:
                products[operator.node.input[0]].append(operator)
            else:
                self._plan_products([operator], None)
        steps = followers.int8_steps(self._model.graph, self._constants, convolutions)
        ranks = {self._nodes[name].input[0]: len(self._operators[name].weight.shape) for name in convolutions}
        calibration = Calibration(self._model, self.plan.prefix)
        calibration.watch_channels(products)
        measured = self._calibrate(calibration, {name: step for name, (_, step) in steps.items()}, ranks, samples)
        for data_name, operators in products.items():
            self._plan_products(operators, calibration.channels(data_name))
        for name, (region, step) in steps.items():
            if name in convolutions:
                data = measured[self._nodes[name].input[0]]
                weight, bias = quantising.convolution(self._operators[name], data, self._store)
                step = replace(step, weight=weight, bias=bias)
            self.plan.regions[region].int8[name] = step

    def plan_for_tensorrt(self, samples: Iterable[Tensors]) -> None:
        largest = np.finfo(np.float16).max
        for name, (region, inputs) in followers.fp16_members(self._model.graph, self._regions).items():
            self.plan.regions[region].fp16[name] = inputs
            for tensor in (self._nodes[name].input[index] for index in inputs):
                if tensor in self._constants and tensor not in self.plan.halves:
                    half = self._constants[tensor].read().clip(-largest, largest).astype(np.float16)
                    self.plan.halves[tensor] = self._store.add(half)
        calibration = Calibration(self._model, self.plan.prefix)
        try:
            self._calibrate(calibration, dict.fromkeys(self._operators, Step((0,))), {}, samples)
        except EngineError as error:
            # A model with TensorRT plugins cannot be calibrated, but can still use fp16.
            self.plan.no_int8 = str(error)
            return
        for name, operator in self._operators.items():
            self._region_of(name).int8[name] = Step((0,), weight=quantising.tensorrt_weight(operator, self._store))

    def _plan_products(self, products: Sequence[Operator], channels: Channels | None) -> None:
        """They share their input, of which `channels` is what was measured."""
        divisors = smoothing.divisors(products, channels) if channels else None
        factors = None if divisors is None else self._store.add(1 / divisors)
        for product in products:
            weight = quantising.dynamic_weight(product, divisors, self._store)
            self._region_of(product.node.name).int8[product.node.name] = Step(weight=weight, smoothing=factors)

    def _calibrate(
        self, calibration: Calibration, steps: Mapping[str, Step], ranks: Mapping[str, int], samples: Iterable[Tensors]
    ) -> dict[str, Measured]:
        """Give a scale and a zero point to each tensor that the steps quantise."""
        tensors = [self._nodes[name].input[index] for name, step in steps.items() for index in step.inputs]
        tensors += (step.output for step in steps.values() if step.output)
        calibration.watch_ranges(dict.fromkeys(tensors), ranks)
        calibration.run(samples, self._folder)
        measured = {tensor: calibration.measured(tensor) for tensor in tensors}
        for name, step in steps.items():
            # The runtime stays in int8 across such a node only if both sides have one scale.
            if step.output and self._nodes[name].op_type in followers.KEEPS_RANGE:
                before = measured[self._nodes[name].input[0]]
                measured[step.output] = replace(measured[step.output], low=before.low, high=before.high)
        for tensor, found in measured.items():
            scale, zero = quantising.grid(found, self._style)
            self.plan.grids[tensor] = self._store.add(scale), self._store.add(zero)
        return measured

    def _read_graph(self) -> None:
        _, self._constants = next(scopes(self._model.graph, self._folder))
        self._nodes = {node.name: node for node in self._model.graph.node}
        found = heavy_operators(self._model, self._folder, self._style)
        self._operators = {operator.node.name: operator for operator in found if operator.node.name in self._regions}

    def _region_of(self, node: str) -> Region:
        return self.plan.regions[self._regions[node]]
