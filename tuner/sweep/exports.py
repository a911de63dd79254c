"""The files that trtexec's --export flags ask for, under trtexec's keys where the tuner has the figure."""

from pathlib import Path

from tuner.backends.protocol import Layer
from tuner.core.files import write_text
from tuner.core.plain import to_json
from tuner.execution.protocol import FileSet
from tuner.measure.messages import OUTPUTS, EngineRun
from tuner.measure.service import EngineFiles, Measurer
from tuner.settings import Settings
from tuner.sweep.delivery import deliver


def run_and_export(measurer: Measurer[Settings], engine: EngineFiles, time_limit: float | None) -> EngineRun:
    settings = measurer.settings
    measurer.progress.begin("Running the engine on its own")
    found, files = measurer.run_alone(
        engine,
        time_limit,
        layers=any(
            (settings.dump_profile, settings.dump_layer_info, settings.export_profile, settings.export_layer_info)
        ),
        outputs=settings.export_output is not None,
        raw_tensors=settings.dump_raw_bindings_to_file,
    )
    total = sum(layer.time_ms or 0.0 for layer in found.layers) or 1.0
    documents = (
        (settings.export_times, [{"computeMs": time, "latencyMs": time} for time in found.times_ms]),
        (
            settings.export_profile,
            [
                {"name": layer_name(each), "medianMs": each.time_ms, "percentage": 100 * (each.time_ms or 0.0) / total}
                for each in found.layers
            ],
        ),
        (
            settings.export_layer_info,
            {
                "Layers": [
                    {"Name": layer_name(each), "LayerType": each.kind, "TacticName": each.tactic, "Nodes": each.nodes}
                    for each in found.layers
                ]
            },
        ),
    )
    for path, document in documents:
        if path:
            write_text(path, to_json(document, indent=1) + "\n")
    for name, sha in files.hashes.items():
        destination = settings.export_output if name == OUTPUTS else Path.cwd() / name
        assert destination
        deliver((Path(files.folder, name), FileSet(files.folder, {name: sha})), destination)
    return found


def layer_name(layer: Layer) -> str:
    return " + ".join(layer.nodes) or layer.kind
