"""The runtime that gives references and calibrates, whichever back end is being tuned."""

from collections.abc import Iterable
from pathlib import Path

from tuner.core.tensors import Runner

REFERENCE_BACKEND = "onnxruntime"
_libraries: list[Path] = []


def use_custom_ops(libraries: Iterable[Path]) -> None:
    """For every later runner of this process. Opening the back end calls this, and each job does that first."""
    _libraries[:] = libraries


def reference_runner(model: Path) -> Runner:
    """Runs the model as it is written, with no optimising. Both this and the runner raise EngineError."""
    from tuner.backends.ort import saturation
    from tuner.backends.ort.options import LIBRARIES, UNOPTIMISED
    from tuner.backends.ort.session import IDLE_BETWEEN_RUNS, SessionEngine, from_memory, open_in_place, open_session
    from tuner.graph.model import read_in_place

    options = UNOPTIMISED | IDLE_BETWEEN_RUNS | {LIBRARIES: tuple(_libraries)}
    at_risk = saturation.nodes_at_risk(model) if saturation.this_cpu_saturates() else set()
    if not at_risk:
        return SessionEngine(open_in_place(model, options), model).run
    # Engines are exact on this CPU, so what they are compared with must be too.
    parsed = read_in_place(model)
    saturation.guard(parsed, at_risk)
    data, weights = from_memory(parsed, model.parent)
    return SessionEngine(open_session(data, options | weights), model).run
