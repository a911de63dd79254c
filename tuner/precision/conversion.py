"""The model that a route asks for, made from the folder that calibration filled."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import onnx_ir as ir

from tuner.backends.families import PRECISION
from tuner.backends.precision import PrecisionTraits
from tuner.core.errors import BuildError
from tuner.graph.ir_model import open_graph, save
from tuner.precision.formats import Formats, assign, supported_formats
from tuner.precision.network import Network
from tuner.precision.plan import Plan, graph_file, read_plan
from tuner.precision.region import CALIBRATION, KEEP
from tuner.precision.rewrites.base import Rewrite


def write_model(
    model: Path, prepared: Path, traits: PrecisionTraits, route: Mapping[str, str], folder: Path, scope: str = ""
) -> Path:
    """Gives the user's own file where the route converts nothing in this scope. Raises BuildError."""
    values = {}
    for name, value in route.items():
        if name.startswith(PRECISION + scope) and name != CALIBRATION.name:
            values[name] = value
    if all(value == KEEP for value in values.values()):
        return model
    method = route.get(CALIBRATION.name, CALIBRATION.default)
    path = folder / "model.onnx"
    try:
        converted = convert(read_plan(prepared), prepared, supported_formats(traits), values, method)
        save(converted, prepared, path)
    except (OSError, msgspec.DecodeError) as error:
        raise BuildError(f"Cannot write the converted model: {error}.") from None
    return path


def convert(
    plan: Plan, prepared: Path, formats: Formats, values: Mapping[str, str], method: str = CALIBRATION.default
) -> ir.Model:
    """`values` gives regions their formats. The result's external weights are those in `prepared`."""
    model = open_graph(prepared / graph_file(_opset(plan, values)))
    network = Network(model, prepared, plan.measured, method)
    for rewrite, nodes in _steps(network, formats, _formats_by_node(plan, values)):
        rewrite.apply(network, nodes)
        network.finish()
    return model


def _opset(plan: Plan, values: Mapping[str, str]) -> int:
    """The lowest that has all that these values write. Raises BuildError for a value that cannot be had."""
    opset = plan.opset
    for name, value in values.items():
        is_known = value == KEEP or value in plan.opsets
        if name not in plan.regions or not is_known:
            raise BuildError(f"The model has no {name}={value}. List its regions with `tuner knobs`.")
        if value in plan.refusals:
            raise BuildError(plan.refusals[value])
        if value != KEEP:
            opset = max(opset, plan.opsets[value][name])
    return opset


def _formats_by_node(plan: Plan, values: Mapping[str, str]) -> dict[str, str]:
    wanted = {}
    for name, nodes in plan.regions.items():
        if name in values:
            for node in nodes:
                wanted[node] = values[name]
    return wanted


def _steps(network: Network, formats: Formats, wanted: Mapping[str, str]) -> list[tuple[Rewrite, dict[ir.Node, None]]]:
    """Each rewrite with its nodes, as an ordered set.

    All objections are raised before the first edit, while every node still reads the tensors that were measured.
    """
    steps = []
    for value, rewrites in formats.items():
        chosen = [operator for operator in network.all_operators.values() if wanted.get(operator.name) == value]
        for rewrite, operators in assign(rewrites, chosen).items():
            nodes = [operator.node for operator in operators]
            objections = rewrite.objections(network, nodes)
            accepted = dict.fromkeys(node for node in nodes if node not in objections)
            if accepted:
                steps.append((rewrite, accepted))
    return steps
