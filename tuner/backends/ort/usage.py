"""The lines that open a saved engine without this package."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from tuner.backends.ort import cpu, metadata
from tuner.backends.ort.options import ENUMS, OPTIMISED, UNOPTIMISED, Options, graph_options, run_options, within_limit


def snippet(engine: str, route: Mapping[str, str]) -> str:
    """Python that opens the engine as it was timed. It leaves a `session`, unless a session would be unsafe."""
    entries = metadata.read(Path(engine))
    if metadata.CPU_FAMILY in entries:
        return (
            "import tuner\n"
            f"run = tuner.load_engine({engine!r})  # it is laid out for one kind of CPU, and this refuses any other"
        )
    chosen = _graph_options(route, entries) | run_options(route)
    limited = within_limit(chosen, _pool_size(entries))
    lines = []
    for name, value in limited.items():
        if "." in name:
            lines.append(f"options.add_session_config_entry({name!r}, {value!r})")
        elif name in ENUMS:
            lines.append(f"options.{name} = ort.{ENUMS[name]}.{value}")
        else:
            why = "" if name in chosen else "  # the CPU limit, which the runtime does not see"
            lines.append(f"options.{name} = {value!r}{why}")
    lines += [f"options.register_custom_ops_library({library!r})" for library in libraries(entries)]
    arguments = repr(engine)
    if lines:
        lines.insert(0, "options = ort.SessionOptions()")
        arguments += ", options"
    session = f"session = ort.InferenceSession({arguments}, providers=['CPUExecutionProvider'])"
    return "\n".join(["import onnxruntime as ort", *lines, session])


def _graph_options(route: Mapping[str, str], entries: Mapping[str, str]) -> Options:
    stored = metadata.options(entries)
    # An engine that names no level was saved already optimised.
    if stored is not None and "graph_optimization_level" not in stored:
        return UNOPTIMISED
    options = graph_options(route)
    return {} if options == OPTIMISED else options


def _pool_size(entries: Mapping[str, str]) -> int | None:
    tuned_with = entries.get(metadata.POOL_SIZE, "")
    return int(tuned_with[:9]) if tuned_with.isdecimal() else cpu.pool_size()


def libraries(entries: Mapping[str, str]) -> list[str]:
    """The custom operators that an engine was built with. They are shown, and never loaded on a file's word."""
    try:
        paths = [os.fspath(path) for path in json.loads(entries.get(metadata.CUSTOM_OPS, "[]"))]
    except (ValueError, TypeError, RecursionError):
        return []
    # A cluster's worker builds with a copy of its own.
    return [path if os.path.exists(path) else f"./{os.path.basename(path)}" for path in paths]
