"""The graph that the runtime makes of a model when it opens it on this CPU."""

from pathlib import Path

import onnx

from tuner.backends.ort import metadata
from tuner.backends.ort.options import Options
from tuner.backends.ort.session import NEVER_RUN, open_session
from tuner.core.errors import EngineError
from tuner.graph.onnx_files import SEPARATE_INITIALIZERS, drop_weights_from_inputs, write_model
from tuner.graph.wire_format import may_have_weight_files

_LOOSE_WEIGHTS = "weights.partial"


def save(model: Path, options: Options, path: Path) -> None:
    """Write it to `path`, needing none of the model's files. At the highest level, it is right on this CPU alone."""
    options = options | NEVER_RUN | {"optimized_model_filepath": str(path), "session.save_model_format": "ONNX"}
    # Saved as one file, a model with external weights would still point at the original's.
    if metadata.ir_version(model) >= SEPARATE_INITIALIZERS and not may_have_weight_files(model):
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
