"""The engine: the graph as ONNX Runtime optimised it, with the route and its run-time options as metadata."""

import json
import mmap
import tempfile
from collections.abc import Mapping
from pathlib import Path

import onnx
import onnxruntime as ort

from tuner.backends.ort import cpu, fusions, metadata
from tuner.backends.ort.identity import identity
from tuner.backends.ort.metadata import CPU_FAMILY, CUSTOM_OPS, OPTIONS, POOL_SIZE, ROUTE, VERSION
from tuner.backends.ort.options import (
    FUSIONS,
    LIBRARIES,
    RUN_OPTION_NAMES,
    UNOPTIMISED,
    Options,
    build_options,
    run_options,
)
from tuner.backends.ort.session import NEVER_RUN, open_session
from tuner.backends.protocol import Built
from tuner.core.errors import EngineError
from tuner.graph.onnx_files import SEPARATE_INITIALIZERS, drop_weights_from_inputs, write_model

# Protobuf's bytes for an external tensor's `location` key, and for a node in the domain of blocked layouts.
_EXTERNAL_TENSOR = b"\x0a\x08location"
_BLOCKED_NODE = b"\x3a\x13com.microsoft.nchwc"
_LOOSE_WEIGHTS = "weights.partial"


def write(model: Path, route: Mapping[str, str], folder: Path, common: Options) -> Built:
    """`common` holds the options of every session."""
    engine = folder / "engine.onnx"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if route.get(FUSIONS) == "on":
            model = fusions.apply(model, Path(scratch))
        _optimise(model, common | build_options(route), engine)
    entries = {
        ROUTE: " ".join(f"{name}={value}" for name, value in route.items()),
        OPTIONS: json.dumps(run_options(route), sort_keys=True),
        VERSION: ort.__version__,
    }
    if pool_size := cpu.pool_size():
        entries[POOL_SIZE] = str(pool_size)
    if libraries := common.get(LIBRARIES):
        entries[CUSTOM_OPS] = json.dumps(list(map(str, libraries)))
    notes: tuple[str, ...] = ()
    if _contains(engine, _BLOCKED_NODE):
        entries[CPU_FAMILY] = cpu.layout_family()
        notes = (f"Engines with blocked convolutions are correct only on a CPU like this one ({cpu.layout_family()}).",)
    metadata.replace(engine, entries)
    return Built(engine, identity(engine, run_options(route)), notes)


def stored_options(engine: Path) -> Options:
    """The options to open an engine with. A plain model has none."""
    entries = metadata.read(engine)
    if OPTIONS not in entries:
        return {}
    family = cpu.layout_family()
    if entries.get(CPU_FAMILY, family) != family:
        raise EngineError(
            f"{engine} was laid out for {entries[CPU_FAMILY]}, and would give wrong results on this {family}. "
            "Tune the model again on this machine."
        )
    try:
        options = json.loads(entries[OPTIONS])
    except (ValueError, RecursionError):
        options = None
    # Other session options write files, so a file does not get to choose them.
    if not isinstance(options, dict) or not RUN_OPTION_NAMES.issuperset(options):
        raise EngineError(f"{engine} has options that this version does not know. Upgrade, or tune the model again.")
    return UNOPTIMISED | options


def _optimise(model: Path, options: Options, engine: Path) -> None:
    options = options | NEVER_RUN | {"optimized_model_filepath": str(engine), "session.save_model_format": "ONNX"}
    # Saved as one file, a model with external weights would still point at the original's.
    if metadata.ir_version(model) >= SEPARATE_INITIALIZERS and not _contains(model, _EXTERNAL_TENSOR):
        try:
            open_session(model, options)
            return
        except EngineError as error:
            # Folding constants can take a model past protobuf's 2 GB.
            if "serializ" not in str(error).lower():
                raise
    options["session.optimized_model_external_initializers_file_name"] = _LOOSE_WEIGHTS
    inputs = {value.name for value in open_session(model, options).get_inputs()}
    saved = onnx.load(engine, load_external_data=False)
    if saved.ir_version < SEPARATE_INITIALIZERS:
        # The runtime leaves the weights that it folded away among the inputs, and would then ask for them.
        drop_weights_from_inputs(saved, inputs)
    write_model(saved, engine.parent, engine)
    engine.with_name(_LOOSE_WEIGHTS).unlink(missing_ok=True)


def _contains(path: Path, part: bytes) -> bool:
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(part) >= 0
