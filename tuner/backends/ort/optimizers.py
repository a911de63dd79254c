"""Which graph optimisers change a model. The runtime has no list of them, and says only in its log which ones fire."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from onnx import TensorProto, helper

from tuner.backends.ort.excerpts import excerpts
from tuner.backends.ort.options import GELU_APPROXIMATION, Options, build_options
from tuner.backends.ort.session import INFORMATION, NEVER_RUN, from_memory, open_session
from tuner.core.errors import EngineError
from tuner.graph.outline import read_outline

GELU_OPTIMIZER = "GeluApproximation"
MAX_WHOLE_NODES = 2_000
"""A larger graph is judged by excerpts."""

_EVERY_OPTIMIZER = build_options({GELU_APPROXIMATION: "on"})
_REPORT = re.compile(r"GraphTransformer (\w+) modified: ([01])")
# The runtime needs these, and runs them even when told not to.
COMPULSORY = {
    "CastFloat16Transformer",
    "EnsureUniqueDQForNodeUnit",
    "MemcpyTransformer",
    "RemoveDuplicateCastTransformer",
}


def firing(models: Sequence[Path], common: Options) -> list[str]:
    """The optimisers that change any of the models or, given none, all that the runtime has."""
    if not models:
        return sorted({name for name, _ in _reports(_smallest_model(), common)} - COMPULSORY)
    reports = (report for model in models for report in _reports_on_file(model, common))
    return sorted({name for name, fired in reports if fired == "1"} - COMPULSORY)


def _reports_on_file(model: Path, common: Options) -> Iterator[tuple[str, str]]:
    outline = read_outline(model)
    if len(outline.graph.node) <= MAX_WHOLE_NODES:
        yield from _reports(model, common)
        return
    for excerpt in excerpts(outline, model):
        data, weights = from_memory(excerpt, model.parent)
        yield from _reports(data, common | weights)


def _reports(model: Path | bytes, common: Options) -> list[tuple[str, str]]:
    sys.stderr.flush()
    with tempfile.TemporaryFile() as log:
        standard_error = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            open_session(model, common | _EVERY_OPTIMIZER | NEVER_RUN | {"log_severity_level": INFORMATION})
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
