"""Opening, running and timing sessions, with the runtime's errors turned into ours."""

import re
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

import onnxruntime as ort
from numpy.typing import NDArray
from onnx import ModelProto

from tuner.backends.ort import containers, cpu, values
from tuner.backends.ort.options import ENUMS, LIBRARIES, Options, within_limit
from tuner.core.errors import EngineError, TunerError
from tuner.core.tensors import Tensors
from tuner.core.text import shorten
from tuner.graph.model import model_files, read_as_written
from tuner.graph.onnx_files import resolve_links
from tuner.graph.outline import read_outline

SILENT, WARNINGS, INFORMATION = 4, 2, 1
NEVER_RUN: Options = {"intra_op_num_threads": 1, "session.disable_prepacking": "1"}
"""Saves time on a session that is opened only to check or save a graph."""
IDLE_BETWEEN_RUNS: Options = {"session.force_spinning_stop": "1"}
"""Without this a session's threads spin for some 40 ms after a run, and slow whatever runs next."""
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"

_MAX_PARSED_BYTES = 1 << 14
_CONTAINERS = ("seq(", "map(", "optional(")
_ERROR_CODE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_SOURCE_PLACE = re.compile(r"\S+\.(?:cc|h|cpp):\d+ (?:[^()]*\([^()]*(?:\([^()]*\)[^()]*)*\)(?: const)? )?")


def reason(error: Exception) -> str:
    """The runtime's message on one line, without its error code and C++ signatures."""
    text = " ".join(str(error).split())[:5000]
    return shorten(_SOURCE_PLACE.sub("", _ERROR_CODE.sub("", text)), 600).rstrip(".") or type(error).__name__


def session_options(options: Options) -> Any:
    chosen = ort.SessionOptions()
    chosen.log_severity_level = SILENT
    for name, value in within_limit(options, cpu.pool_size()).items():
        if name == LIBRARIES:
            for library in value:
                _register(library, chosen)
        elif "." in name:
            chosen.add_session_config_entry(name, value)
        else:
            setattr(chosen, name, getattr(getattr(ort, ENUMS[name]), str(value)) if name in ENUMS else value)
    return chosen


def open_session(model: Path | bytes, options: Options) -> Any:
    try:
        return ort.InferenceSession(
            model,
            session_options(options),
            providers=["CPUExecutionProvider"],
            enable_fallback=False,
            read_config_from_model=False,
        )
    except EngineError:
        raise
    # The runtime's exceptions share no base class.
    except Exception as error:
        failure = EngineError(f"ONNX Runtime cannot open the model: {reason(error)}.")
    # The runtime follows no link out of a model's folder, and that is how download caches keep weights.
    if isinstance(model, Path) and _has_linked_weights(model):
        data, weights = from_memory(read_as_written(model), model.parent)
        return open_session(data, options | weights)
    raise failure


def open_in_place(model: Path, options: Options) -> Any:
    """As `open_session`, with the weights mapped from the file and not parsed. It is not how users open an engine."""
    try:
        data, weights = from_memory(read_outline(model, _MAX_PARSED_BYTES), model.parent)
        return open_session(data, options | weights)
    except EngineError:
        # The runtime may need a weight's values to infer a shape. Otherwise this gives the error that users would get.
        return open_session(model, options)


def from_memory(model: ModelProto, folder: Path) -> tuple[bytes, Options]:
    """What opens a parsed model whose weight files, or links to them, are in `folder`. This changes `model`."""
    try:
        root = resolve_links(model, folder)
    except OSError as error:
        raise EngineError(f"Cannot read the model's weights: {error}. Put them beside it.") from None
    options = {WEIGHTS_FOLDER: str(root)} if root else {}
    return model.SerializeToString(), options


def _has_linked_weights(model: Path) -> bool:
    with suppress(TunerError):
        return any(not file.resolve().is_relative_to(model.parent.resolve()) for file in model_files(model)[1:])
    return False


def _register(library: Path, chosen: Any) -> None:
    try:
        chosen.register_custom_ops_library(str(library))
    except Exception as error:
        raise EngineError(
            f"Cannot load the custom operators in {library}: {reason(error)}. "
            "Give a shared library that exports RegisterCustomOps."
        ) from None


class SessionEngine:
    """An open session of the file `model`. All but `run_with_own_types` take and give plain tensors."""

    method = "wall clock around each run"

    def __init__(self, session: Any, model: Path) -> None:
        self._session = session
        inputs, outputs = session.get_inputs(), session.get_outputs()
        self._names = [output.name for output in outputs]
        self._containers = {value.name for value in inputs if value.type.startswith(_CONTAINERS)}
        has_containers = any(value.type.startswith(_CONTAINERS) for value in (*inputs, *outputs))
        unusual = [output for output in outputs if not values.is_plain(output.type)]
        for output in unusual:
            if has_containers or not output.type.startswith("tensor("):
                beside = " in a model with sequences, maps or optional values" * has_containers
                raise EngineError(f"ONNX Runtime cannot return {output.name!r} as a {output.type}{beside}.")
        self._converter = containers.Converter(model) if has_containers else None
        self._plain = not unusual
        self._call = session.run if self._plain else session.run_with_ort_values

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        try:
            outputs = self._outputs(self._feeds(inputs))
            return self._converter.unpack(outputs) if self._converter else outputs
        except Exception as error:
            raise _run_error(error) from None

    def run_with_own_types(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self._outputs(self._feeds(inputs, own_types=True))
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

    def time_streams(self, inputs: Tensors, runs: int, streams: int) -> float:
        """A thread for each stream, as in a server: they share the session's pool, and hold no GIL while it runs."""
        started: list[float] = []
        ready = threading.Barrier(streams, lambda: started.append(perf_counter()))

        def serve(feeds: dict[str, Any]) -> float:
            ready.wait()
            for _ in range(runs):
                self._call(self._names, feeds)
            return perf_counter()

        with ThreadPoolExecutor(streams) as clients:
            try:
                ended = max(clients.map(serve, [self._feeds(inputs)] * streams))
            except Exception as error:
                raise _run_error(error) from None
            finally:
                ready.abort()
        return (ended - started[0]) * 1000 / (runs * streams)

    def close(self) -> None:
        self._session = self._call = None

    def _feeds(self, inputs: Mapping[str, Any], own_types: bool = False) -> dict[str, Any]:
        if self._session is None:
            raise ValueError("it has been closed")
        kept = self._containers if own_types else ()
        feeds = {name: value if name in kept else values.to_feed(value) for name, value in inputs.items()}
        if self._converter and not own_types:
            return self._converter.pack(feeds)
        return feeds if self._plain else {name: values.to_ort_value(feed) for name, feed in feeds.items()}

    def _outputs(self, feeds: dict[str, Any]) -> dict[str, Any]:
        outputs = self._call(self._names, feeds)
        return dict(zip(self._names, outputs if self._plain else map(values.to_array, outputs), strict=True))


def _run_error(error: Exception) -> EngineError:
    return EngineError(f"ONNX Runtime cannot run the model: {reason(error)}.")
