"""Which graph optimisers change a model. The runtime has no list of them, and says only in its log which ones fire."""

import os
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnx import TensorProto, helper

from tuner.backends.ort.excerpts import excerpts
from tuner.backends.ort.options import OPTIMISED, WITH_GELU_APPROXIMATION, Options
from tuner.backends.ort.session import INFORMATION, NEVER_RUN, from_memory, open_in_place, open_session
from tuner.core.errors import EngineError
from tuner.graph.outline import read_outline

GELU_OPTIMIZER = "GeluApproximation"
MAX_WHOLE_NODES = 2_000
"""A larger graph is judged by excerpts."""

_EVERY_OPTIMIZER = OPTIMISED | WITH_GELU_APPROXIMATION
_REPORT = re.compile(r"GraphTransformer (\w+) modified: ([01])")
# The runtime needs these, and runs them even when told not to.
COMPULSORY = {
    "CastFloat16Transformer",
    "EnsureUniqueDQForNodeUnit",
    "MemcpyTransformer",
    "RemoveDuplicateCastTransformer",
}


@dataclass
class Survey:
    """What the optimisers do to some models."""

    ran: set[str] = field(default_factory=set)
    fired: set[str] = field(default_factory=set)
    """Those that changed a model."""
    breaks_a_model: bool = False
    """Whether the runtime fails to open one with every optimiser on."""


def survey(models: Sequence[Path], common: Options) -> Survey:
    """Given no model, all the optimisers that the runtime has count as firing."""
    found = Survey()
    for model in models:
        _survey_file(model, common, found)
    if not models:
        _survey(_smallest_model(), common, found)
        found.fired = set(found.ran)
    found.fired -= COMPULSORY
    return found


def _survey_file(model: Path, common: Options, found: Survey) -> None:
    outline = read_outline(model)
    if len(outline.graph.node) <= MAX_WHOLE_NODES:
        _survey(model, common, found)
        return
    for excerpt in excerpts(outline, model):
        data, weights = from_memory(excerpt, model.parent)
        _survey(data, common | weights, found)


def _survey(model: Path | bytes, common: Options, found: Survey) -> None:
    options = common | _EVERY_OPTIMIZER | NEVER_RUN | {"log_severity_level": INFORMATION}
    sys.stderr.flush()
    with tempfile.TemporaryFile() as log:
        standard_error = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            if isinstance(model, Path):
                open_in_place(model, options)
            else:
                open_session(model, options)
        except EngineError:
            # Where an optimiser breaks the model, the ones that fired before it are the knobs that can repair it.
            found.breaks_a_model = True
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
        log.seek(0)
        text = log.read().replace(b"\0", b"").decode(errors="replace")
    for name, modified in _REPORT.findall(text):
        found.ran.add(name)
        if modified == "1":
            found.fired.add(name)


def _smallest_model() -> bytes:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
    data: bytes = helper.make_model(
        graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]
    ).SerializeToString()
    return data
