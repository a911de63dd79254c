"""The graph that the runtime makes of a model when it opens it on this CPU."""

from pathlib import Path

import onnx

from tuner.backends.ort import metadata
from tuner.backends.ort.options import Options
from tuner.backends.ort.session import NEVER_RUN, WEIGHTS_FOLDER, from_memory, open_session
from tuner.core.errors import EngineError
from tuner.graph.onnx_files import (
    SEPARATE_INITIALIZERS,
    all_tensors,
    drop_weights_from_inputs,
    extent_of,
    is_external,
    write_model,
)
from tuner.graph.outline import read_outline

_LOOSE_WEIGHTS = "weights.partial"


def save_with_links(model: Path, options: Options, path: Path) -> None:
    """As `save`, into an empty folder. The weights that stay as they are remain in the model's files, behind links."""
    if metadata.ir_version(model) < SEPARATE_INITIALIZERS or not _save_in_place(model, options, path):
        save(model, options, path)


def _save_in_place(model: Path, options: Options, path: Path) -> bool:
    """False where the runtime cannot, as when what it has changed is too large for one file."""
    outline = read_outline(model)
    try:
        data, weights = from_memory(outline, model.parent)
        open_session(data, _saving(options, path) | weights)
    except EngineError:
        return False
    for link in _weight_files(path):
        target = Path(weights.get(WEIGHTS_FOLDER, model.parent), link.relative_to(path.parent))
        if not target.is_file():
            return False
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
    return True


def save(model: Path, options: Options, path: Path) -> None:
    """Write it to `path`, needing none of the model's files. At the highest level, it is right on this CPU alone."""
    options = _saving(options, path)
    # Saved as one file, a model with external weights would still point at the original's.
    if metadata.ir_version(model) >= SEPARATE_INITIALIZERS and not _weight_files(model):
        try:
            open_session(model, options)
            return
        except EngineError as error:
            # Folding constants can take a model past protobuf's 2 GB.
            if "serializ" not in str(error).lower():
                raise
    options["session.optimized_model_external_initializers_file_name"] = _LOOSE_WEIGHTS
    inputs = {value.name for value in open_session(model, options).get_inputs()}
    saved = onnx.load(path, load_external_data=False)
    if saved.ir_version < SEPARATE_INITIALIZERS:
        # The runtime leaves the weights that it folded away among the inputs, and would then ask for them.
        drop_weights_from_inputs(saved, inputs)
    write_model(saved, path.parent, path)
    path.with_name(_LOOSE_WEIGHTS).unlink(missing_ok=True)


def _saving(options: Options, path: Path) -> Options:
    return options | NEVER_RUN | {"optimized_model_filepath": str(path), "session.save_model_format": "ONNX"}


def _weight_files(model: Path) -> set[Path]:
    external = filter(is_external, all_tensors(read_outline(model)))
    return {extent_of(tensor, model.parent).path for tensor in external} - {model}
