"""The model that a route asks for, made from the folder that calibration filled."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec
import onnx_ir as ir

from tuner.backends.families import PRECISION
from tuner.backends.precision import PrecisionTraits
from tuner.core.errors import BuildError
from tuner.graph.ir_model import open_graph, save, save_graph
from tuner.precision.formats import Formats, assign, supported_formats
from tuner.precision.network import Network
from tuner.precision.plan import Plan, graph_file, plan_stamp, read_plan
from tuner.precision.region import ATTENTION, CALIBRATION, KEEP, WHOLE_MODEL_KNOBS
from tuner.precision.rewrites.base import Rewrite
from tuner.precision.rounded_weights import RoundedWeights
from tuner.precision.simulation import in_float32


def write_model(
    model: Path,
    prepared: Path,
    traits: PrecisionTraits,
    route: Mapping[str, str],
    folder: Path,
    scope: str = "",
    kept: Path | None = None,
) -> Path:
    """Gives the user's own file where the route converts nothing in this scope. Raises BuildError.

    Rounded weights are left in the folder `kept` for later routes.
    """
    values = {}
    for name, value in route.items():
        if name.startswith(PRECISION + scope) and name not in WHOLE_MODEL_KNOBS:
            values[name] = value
    if all(value == KEEP for value in values.values()):
        return model
    method = route.get(CALIBRATION.name, CALIBRATION.default)
    attention = route.get(ATTENTION.name, ATTENTION.default)
    path = folder / "model.onnx"
    with _as_build_error():
        save(convert(prepared, supported_formats(traits), values, method, kept, attention), prepared, path)
    return path


def write_for_hint(
    prepared: Path, traits: PrecisionTraits, values: Mapping[str, str], folder: Path, kept: Path | None = None
) -> Path:
    """A graph for the reference runtime, with links to the weights that stay as they are. Raises BuildError."""
    path = folder / "model.onnx"
    with _as_build_error():
        converted = convert(prepared, supported_formats(traits), values, kept=kept)
        if not traits.is_reference:
            converted = in_float32(converted)
        save_graph(converted, path)
        for weights in prepared.glob("*.bin"):
            (folder / weights.name).symlink_to(weights)
    return path


@contextmanager
def _as_build_error() -> Iterator[None]:
    try:
        yield
    except (OSError, msgspec.DecodeError) as error:
        raise BuildError(f"Cannot write the converted model: {error}.") from None


def convert(
    prepared: Path,
    formats: Formats,
    values: Mapping[str, str],
    method: str = CALIBRATION.default,
    kept: Path | None = None,
    attention: str = ATTENTION.default,
) -> ir.Model:
    """`values` gives regions their formats. The result's external weights are those in `prepared`."""
    plan = read_plan(prepared)
    model = open_graph(prepared / graph_file(_opset(plan, values)))
    network = Network(model, prepared, plan.measured, method, RoundedWeights(kept, plan_stamp(prepared)), attention)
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
