"""Writing the model that a route asks for, from the prepared folder."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import onnx

from tuner.backends.families import PRECISION
from tuner.backends.precision import PrecisionStyle
from tuner.core.errors import BuildError
from tuner.graph.onnx_files import all_graphs, write_model
from tuner.precision.conversions import Converter
from tuner.precision.graphs import prune
from tuner.precision.plan import GRAPH, PLAN, Plan
from tuner.precision.regions import FP16, INT8, KEEP, VALUES


def rewrite(model: Path, prepared: Path, style: PrecisionStyle, route: Mapping[str, str], folder: Path) -> Path:
    chosen = {name: value for name, value in route.items() if name.startswith(PRECISION) and value != KEEP}
    if not chosen:
        return model
    try:
        plan = msgspec.json.decode((prepared / PLAN).read_bytes(), type=Plan)
        for name, value in chosen.items():
            if name not in plan.regions or value not in VALUES[style]:
                raise BuildError(f"{model.name} has no {name}={value}. List its regions with `tuner knobs`.")
            if value == INT8 and plan.no_int8:
                raise BuildError(f"int8 needs calibration. {plan.no_int8}")
        int8 = [region.int8 for name, region in plan.regions.items() if chosen.get(name) == INT8]
        fp16 = [region.fp16 for name, region in plan.regions.items() if chosen.get(name) == FP16]
        parsed = onnx.load(prepared / GRAPH, load_external_data=False)
        steps = {node: step for region in int8 for node, step in region.items()}
        for number, graph in enumerate(list(all_graphs(parsed.graph))):
            Converter(graph, plan, f"{plan.prefix}{number or ''}").to_int8(steps)
        Converter(parsed.graph, plan, plan.prefix).to_fp16({node: row for part in fp16 for node, row in part.items()})
        prune(parsed.graph)
        write_model(parsed, prepared, folder / "model.onnx")
    except (OSError, msgspec.DecodeError) as error:
        raise BuildError(f"Cannot write the converted model: {error}.") from None
    return folder / "model.onnx"
