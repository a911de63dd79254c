"""The engine: an ONNX model that is right on any CPU, with its route and session options as metadata.

The runtime's optimisers choose layouts and kernels for the CPU at hand, so they run when an engine is opened. The file
holds only what a plain session would not do by itself.
"""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import onnxruntime as ort

from tuner.backends.ort import cpu, fusions, layout, metadata, optimised_graph, saturation
from tuner.backends.ort.identity import identity
from tuner.backends.ort.metadata import CPU_FAMILY, CUSTOM_OPS, OPTIONS, POOL_SIZE, ROUTE, VERSION
from tuner.backends.ort.options import (
    FUSIONS,
    LIBRARIES,
    OPTIMISED,
    STORED_OPTION_NAMES,
    UNOPTIMISED,
    Options,
    approximates_gelu,
    gelu_options,
    graph_options,
    run_options,
)
from tuner.backends.protocol import Built
from tuner.core.errors import EngineError
from tuner.graph.model import read_in_place
from tuner.graph.onnx_files import write_model


def write(model: Path, route: Mapping[str, str], folder: Path, common: Options) -> Built:
    """`common` holds the options of every session."""
    engine = folder / "engine.onnx"
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        if route.get(FUSIONS) == "on":
            model = fusions.apply(model, scratch)
        if approximates_gelu(route):
            optimised_graph.save(model, common | gelu_options(route), scratch / "approximated.onnx")
            model = scratch / "approximated.onnx"
        _copy(model, engine, may_take=list(scratch.iterdir()) == [model])
        metadata.replace(engine, _entries(route, common))
        # Routes are duplicates when the runtime ends up running the same graph for them.
        as_run = Path(tempfile.mkdtemp(dir=scratch), "as_run.onnx")
        optimised_graph.save_with_links(engine, common | graph_options(route), as_run)
        return Built(engine, identity(as_run, run_options(route)), _notes(route))


def stored_options(engine: Path) -> Options:
    """The options to open an engine with. A plain model has none."""
    entries = metadata.read(engine)
    if OPTIONS not in entries:
        return {}
    if CPU_FAMILY in entries:
        layout.refuse_other_family(engine, entries[CPU_FAMILY])
    options = metadata.options(entries)
    # Other session options write files, so a file does not get to choose them.
    if options is None or not STORED_OPTION_NAMES.issuperset(options):
        raise EngineError(f"{engine} has options that this version does not know. Upgrade, or tune the model again.")
    # An engine that names no level was saved already optimised.
    return UNOPTIMISED | options


def _copy(model: Path, engine: Path, may_take: bool) -> None:
    at_risk = saturation.nodes_at_risk(model)
    if may_take and not at_risk:
        model.rename(engine)
        return
    parsed = read_in_place(model)
    saturation.guard(parsed, at_risk)
    write_model(parsed, model.parent, engine)


def _entries(route: Mapping[str, str], common: Options) -> dict[str, str]:
    entries = {
        ROUTE: " ".join(f"{name}={value}" for name, value in route.items()),
        OPTIONS: json.dumps(graph_options(route) | run_options(route), sort_keys=True),
        VERSION: ort.__version__,
    }
    pool_size = cpu.pool_size()
    if pool_size:
        entries[POOL_SIZE] = str(pool_size)
    if common.get(LIBRARIES):
        entries[CUSTOM_OPS] = json.dumps([str(library) for library in common[LIBRARIES]])
    return entries


def _notes(route: Mapping[str, str]) -> tuple[str, ...]:
    if graph_options(route) == OPTIMISED:
        return ()
    return (
        "A plain InferenceSession runs every graph optimiser. Open an engine whose route turns some off with the "
        "printed lines, or with tuner.load_engine.",
    )
