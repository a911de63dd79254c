"""Writing the model that a route asks for, from the prepared folder."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from tuner.backends.families import PRECISION
from tuner.backends.precision import PrecisionTraits
from tuner.core.errors import BuildError
from tuner.graph.opening import open_graph, save
from tuner.precision.formats import KEEP, offered
from tuner.precision.network import Network
from tuner.precision.plan import GRAPH, PLAN, Plan


def rewrite(model: Path, prepared: Path, traits: PrecisionTraits, route: Mapping[str, str], folder: Path) -> Path:
    chosen = {name: value for name, value in route.items() if name.startswith(PRECISION) and value != KEEP}
    if not chosen:
        return model
    try:
        plan, formats = msgspec.json.decode((prepared / PLAN).read_bytes(), type=Plan), offered(traits)
        for name, value in chosen.items():
            if name not in plan.regions or value not in formats:
                raise BuildError(f"{model.name} has no {name}={value}. List its regions with `tuner knobs`.")
            if plan.uncalibrated and any(way.is_calibrated for way in formats[value]):
                raise BuildError(f"{value} needs calibration. {plan.uncalibrated}")
        wanted = {node: value for name, value in chosen.items() for node in plan.regions[name]}
        network = Network(open_graph(prepared / GRAPH), prepared, plan.measured)
        for value, ways in reversed(formats.items()):
            for way in ways:
                nodes = dict.fromkeys(node for node in way.operators(network) if wanted.get(str(node.name)) == value)
                if nodes:
                    way.apply(network, nodes)
                    network.finish()
        save(network.model, prepared, folder / "model.onnx")
    except (OSError, msgspec.DecodeError) as error:
        raise BuildError(f"Cannot write the converted model: {error}.") from None
    return folder / "model.onnx"
