"""Opening, running and timing sessions, with the runtime's errors turned into ours."""

import re
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter
from typing import Any

import onnxruntime as ort
from numpy.typing import NDArray

from tuner.backends.ort import values
from tuner.backends.ort.options import ENUMS, Options
from tuner.core.errors import EngineError
from tuner.core.tensors import Tensors
from tuner.core.text import shorten

SILENT, WARNINGS, INFORMATION = 4, 2, 1
NEVER_RUN: Options = {"intra_op_num_threads": 1, "session.disable_prepacking": "1"}
"""Saves time on a session that is opened only to check or save a graph."""
IDLE_BETWEEN_RUNS: Options = {"session.force_spinning_stop": "1"}
"""Without this a session's threads spin for some 40 ms after a run, and slow whatever runs next."""

_ERROR_CODE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_SOURCE_PLACE = re.compile(r"\S+\.(?:cc|h|cpp):\d+ (?:[^()]*\([^()]*(?:\([^()]*\)[^()]*)*\)(?: const)? )?")


def reason(error: Exception) -> str:
    """The runtime's message on one line, without its error code and C++ signatures."""
    text = " ".join(str(error).split())[:5000]
    return shorten(_SOURCE_PLACE.sub("", _ERROR_CODE.sub("", text)), 600).rstrip(".") or type(error).__name__


def open_session(model: Path | bytes, options: Options, log_level: int = SILENT) -> Any:
    try:
        chosen = ort.SessionOptions()
        chosen.log_severity_level = log_level
        for name, value in options.items():
            if "." in name:
                chosen.add_session_config_entry(name, value)
            else:
                setattr(chosen, name, getattr(getattr(ort, ENUMS[name]), str(value)) if name in ENUMS else value)
        return ort.InferenceSession(
            model, chosen, providers=["CPUExecutionProvider"], enable_fallback=False, read_config_from_model=False
        )
    # The runtime's exceptions share no base class.
    except Exception as error:
        raise EngineError(f"ONNX Runtime cannot open the model: {reason(error)}.") from None


class SessionEngine:
    """An open session."""

    method = "wall clock around each run"

    def __init__(self, session: Any) -> None:
        self._session = session
        outputs = session.get_outputs()
        for output in outputs:
            if not output.type.startswith("tensor("):
                raise EngineError(f"The output {output.name} is a {output.type}. Export the model with tensor outputs.")
        self._names = [output.name for output in outputs]
        self._plain = all(output.type in values.PLAIN_TYPES for output in outputs)
        self._call = session.run if self._plain else session.run_with_ort_values

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        try:
            outputs = self._call(self._names, self._feeds(inputs))
            return dict(zip(self._names, outputs if self._plain else map(values.to_array, outputs), strict=True))
        except Exception as error:
            raise _run_error(error) from None

    def time(self, inputs: Tensors, runs: int) -> list[float]:
        times = []
        try:
            call, names, feeds = self._call, self._names, self._feeds(inputs)
            for _ in range(runs):
                start = perf_counter()
                call(names, feeds)
                times.append((perf_counter() - start) * 1000)
        except Exception as error:
            raise _run_error(error) from None
        return times

    def close(self) -> None:
        self._session = self._call = None

    def _feeds(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        if self._session is None:
            raise ValueError("it has been closed")
        feeds = {name: values.to_feed(array) for name, array in inputs.items()}
        return feeds if self._plain else {name: values.to_ort_value(feed) for name, feed in feeds.items()}


def _run_error(error: Exception) -> EngineError:
    return EngineError(f"ONNX Runtime cannot run the model: {reason(error)}.")
