"""Writing the model that a route asks for, from the prepared folder."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec
import onnx_ir as ir

from tuner.backends.families import PRECISION
from tuner.backends.precision import PrecisionTraits
from tuner.core.errors import BuildError
from tuner.graph.opening import open_graph, save
from tuner.precision.formats import Formats, offered
from tuner.precision.network import Network
from tuner.precision.operators import Operator
from tuner.precision.plan import PLAN, Plan, graph_file
from tuner.precision.region import CALIBRATION, KEEP
from tuner.precision.rewrites.base import Rewrite


def rewrite(model: Path, prepared: Path, traits: PrecisionTraits, route: Mapping[str, str], folder: Path) -> Path:
    """The user's own file where the route converts nothing. Raises BuildError."""
    if all(value == KEEP for value in _regions(route).values()):
        return model
    try:
        plan = msgspec.json.decode((prepared / PLAN).read_bytes(), type=Plan)
        save(convert(plan, prepared, offered(traits), route), prepared, folder / "model.onnx")
    except (OSError, msgspec.DecodeError) as error:
        raise BuildError(f"Cannot write the converted model: {error}.") from None
    return folder / "model.onnx"


def convert(plan: Plan, prepared: Path, formats: Formats, route: Mapping[str, str]) -> ir.Model:
    """Its external weights are those in `prepared`."""
    values, opset = _regions(route), plan.opset
    for name, value in values.items():
        if name not in plan.regions or (value != KEEP and value not in plan.opsets):
            raise BuildError(f"The model has no {name}={value}. List its regions with `tuner knobs`.")
        if value in plan.refusals:
            raise BuildError(plan.refusals[value])
        opset = opset if value == KEEP else max(opset, plan.opsets[value][name])
    wanted = {node: values[name] for name, nodes in plan.regions.items() if name in values for node in nodes}
    model, method = open_graph(prepared / graph_file(opset)), route.get(CALIBRATION.name, CALIBRATION.default)
    network = Network(model, prepared, plan.measured, method)
    # Objections are raised first, while every node still reads the tensors that were measured.
    steps = []
    for value, row in formats.items():
        chosen = (operator for operator in network.operators.values() if wanted.get(operator.name) == value)
        for way, operators in assign(row, chosen).items():
            objections = way.objections(network, [operator.node for operator in operators])
            steps.append((way, dict.fromkeys(each.node for each in operators if each.node not in objections)))
    for way, nodes in steps:
        if nodes:
            way.apply(network, nodes)
            network.finish()
    return model


def assign(row: Sequence[Rewrite], operators: Iterable[Operator]) -> dict[Rewrite, list[Operator]]:
    """Each operator goes to the first of a format's rewrites that takes it."""
    found = defaultdict(list)
    for operator in operators:
        if way := next((way for way in row if way.takes(operator)), None):
            found[way].append(operator)
    return found


def _regions(route: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in route.items() if name.startswith(PRECISION) and name != CALIBRATION.name}
