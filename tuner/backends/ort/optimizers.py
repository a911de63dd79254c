"""Which graph optimisers change a model. The runtime has no list of them, and says only in its log which ones fire."""

import os
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from onnx import TensorProto, helper

from tuner.backends.ort.options import GELU_APPROXIMATION, build_options
from tuner.backends.ort.session import INFORMATION, NEVER_RUN, open_session
from tuner.core.errors import EngineError

GELU_OPTIMIZER = "GeluApproximation"

_REPORT = re.compile(r"GraphTransformer (\w+) modified: ([01])")
# The runtime needs these, and runs them even when told not to.
COMPULSORY = {
    "CastFloat16Transformer",
    "EnsureUniqueDQForNodeUnit",
    "MemcpyTransformer",
    "RemoveDuplicateCastTransformer",
}


def firing(models: Sequence[Path]) -> list[str]:
    """The optimisers that change any of the models or, given none, all that the runtime has."""
    if not models:
        return sorted({name for name, _ in _reports(_smallest_model())} - COMPULSORY)
    return sorted({name for model in models for name, fired in _reports(model) if fired == "1"} - COMPULSORY)


def _reports(model: Path | bytes) -> list[tuple[str, str]]:
    sys.stderr.flush()
    with tempfile.TemporaryFile() as log:
        standard_error = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            open_session(model, build_options({GELU_APPROXIMATION: "on"}) | NEVER_RUN, INFORMATION)
        except EngineError:
            # Where an optimiser breaks the model, the ones that fired before it are the knobs that can repair it.
            pass
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
        log.seek(0)
        return _REPORT.findall(log.read().replace(b"\0", b"").decode(errors="replace"))


def _smallest_model() -> bytes:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
    data: bytes = helper.make_model(
        graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]
    ).SerializeToString()
    return data
