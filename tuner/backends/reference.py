"""The runtime that gives references and calibrates, whichever back end is being tuned."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tuner.core.errors import TunerError
from tuner.core.tensors import Runner

if TYPE_CHECKING:
    from onnx import ModelProto

REFERENCE_BACKEND = "onnxruntime"
_libraries: list[Path] = []
_stand_ins: list[Callable[[Path, Runner], Runner]] = []


def use_custom_ops(libraries: Iterable[Path]) -> None:
    """For every later runner of this process. Opening the back end calls this, and each job does that first."""
    _libraries[:] = libraries


def run_through(stand_in: Callable[[Path, Runner], Runner]) -> None:
    """Every later runner of this process is what `stand_in` makes of the model and its own runner."""
    _stand_ins[:] = [stand_in]


def reference_version() -> str:
    import onnxruntime

    return str(onnxruntime.__version__)


def reference_runner(model: Path) -> Runner:
    """Runs the model as it is written, with no optimising. Both this and the runner raise EngineError."""
    run = _open(model)
    for stand_in in _stand_ins:
        run = stand_in(model, run)
    return run


def _open(model: Path) -> Runner:
    from tuner.backends.ort import saturation, tied_weights
    from tuner.backends.ort.options import LIBRARIES, UNOPTIMISED
    from tuner.backends.ort.session import IDLE_BETWEEN_RUNS, SessionEngine, from_memory, open_in_place, open_session
    from tuner.graph.model import read_in_place

    # The runtime shares buffers by declared shapes, which are false for one branch of a merged decoder.
    options = UNOPTIMISED | IDLE_BETWEEN_RUNS | {LIBRARIES: tuple(_libraries), "enable_mem_reuse": False}
    # Without reuse, one block for all of a run's tensors would be far larger than what is alive at any time.
    options |= {"enable_mem_pattern": False}
    at_risk = saturation.nodes_at_risk(model) if saturation.this_cpu_saturates() else set()

    def open_parsed(parsed: "ModelProto") -> Runner:
        data, weights = from_memory(parsed, model.parent)
        return SessionEngine(open_session(data, options | weights), model).run

    if at_risk:
        # Engines are exact on this CPU, so what they are compared with must be too.
        parsed = read_in_place(model)
        saturation.guard(parsed, at_risk)
        tied_weights.read_untransposed(parsed)
        return open_parsed(parsed)
    with suppress(TunerError):  # opening it as it is gives the error that users would get
        parsed = read_in_place(model)
        if tied_weights.read_untransposed(parsed):
            return open_parsed(parsed)
    return SessionEngine(open_in_place(model, options), model).run
