"""The runtime that gives references and calibrates, whichever back end is being tuned."""

from pathlib import Path

from tuner.core.tensors import Runner

REFERENCE_BACKEND = "onnxruntime"


def reference_runner(model: Path) -> Runner:
    """Runs the model as it is written, with no optimising. Both this and the runner raise EngineError."""
    from tuner.backends.ort.options import UNOPTIMISED
    from tuner.backends.ort.session import IDLE_BETWEEN_RUNS, SessionEngine, open_session

    return SessionEngine(open_session(model, UNOPTIMISED | IDLE_BETWEEN_RUNS)).run
