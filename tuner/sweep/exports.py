"""The files that trtexec's --export flags ask for, under trtexec's keys where the tuner has the figure."""

from pathlib import Path

from tuner.backends.protocol import Layer
from tuner.core.files import write_text
from tuner.core.plain import Plain, to_json
from tuner.core.write_gate import Destination
from tuner.execution.protocol import FileSet
from tuner.measure.messages import OUTPUTS, EngineRun
from tuner.measure.service import EngineFiles, Measurer
from tuner.settings import Settings
from tuner.sweep.delivery import Delivery, deliver


def run_and_export(
    measurer: Measurer[Settings], delivery: Delivery, engine: EngineFiles, time_limit: float | None
) -> EngineRun:
    settings = measurer.settings
    measurer.progress.begin("Running the engine on its own")
    needs_layers = any(
        (settings.dump_profile, settings.dump_layer_info, settings.export_profile, settings.export_layer_info)
    )
    run, files = measurer.run_alone(
        engine,
        time_limit,
        layers=needs_layers,
        outputs=settings.export_output is not None,
        raw_tensors=settings.dump_raw_bindings_to_file,
    )
    if settings.export_times:
        _write_json(delivery.destination("--exportTimes"), _times(run))
    if settings.export_profile:
        _write_json(delivery.destination("--exportProfile"), _profile(run))
    if settings.export_layer_info:
        _write_json(delivery.destination("--exportLayerInfo"), _layer_info(run))
    for name, digest in files.hashes.items():
        source = Path(files.folder, name), FileSet(files.folder, {name: digest})
        if name == OUTPUTS:
            deliver(source, delivery.destination("--exportOutput"))
        else:
            deliver(source, delivery.raw_tensor(name))
    return run


def _write_json(destination: Destination, document: object) -> None:
    write_text(destination.approved(), to_json(document, indent=1) + "\n")


def _times(run: EngineRun) -> list[Plain]:
    return [{"computeMs": time, "latencyMs": time} for time in run.times_ms]


def _profile(run: EngineRun) -> list[Plain]:
    total = sum(layer.time_ms or 0.0 for layer in run.layers) or 1.0
    rows = []
    for layer in run.layers:
        share = (layer.time_ms or 0.0) / total
        rows.append({"name": layer_name(layer), "medianMs": layer.time_ms, "percentage": 100 * share})
    return rows


def _layer_info(run: EngineRun) -> Plain:
    rows = []
    for layer in run.layers:
        rows.append(
            {"Name": layer_name(layer), "LayerType": layer.kind, "TacticName": layer.tactic, "Nodes": layer.nodes}
        )
    return {"Layers": rows}


def layer_name(layer: Layer) -> str:
    return " + ".join(layer.nodes) or layer.kind
