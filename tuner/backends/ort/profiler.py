"""An engine's layers, timed by the runtime's own profiler."""

import re
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import msgspec
import onnx.inliner
from onnx import NodeProto

from tuner.backends.ort import attribution
from tuner.backends.ort.options import Options
from tuner.backends.ort.session import SessionEngine, from_memory, open_in_place, open_session
from tuner.backends.protocol import Layer
from tuner.core.errors import EngineError
from tuner.core.tensors import Tensors
from tuner.graph.onnx_files import name_nodes, subgraphs
from tuner.graph.outline import read_outline

MAX_EVENTS = 100_000
"""Each takes about a kilobyte, so a graph with very many nodes is run fewer times."""
_PLAIN_NAME = re.compile(r'[^"\\\x00-\x1f]+')
_KERNEL = "_kernel_time"


class _Event(msgspec.Struct):
    """An entry of the runtime's trace, written when it ends. Times are in microseconds."""

    name: str
    ts: int
    dur: int


def layers(engine: Path, model: Path, options: Options, inputs: Tensors, runs: int) -> list[Layer]:
    wiring = attribution.Wiring(read_outline(engine).graph)
    nodes = attribution.attribute(wiring, _named_wiring(model))
    opened: Path | bytes = engine
    # The trace knows a layer only by its name, which it does not escape.
    if len({node.name for node in wiring.nodes if _PLAIN_NAME.fullmatch(node.name)}) < len(nodes):
        renamed = read_outline(engine)
        wiring = attribution.Wiring(renamed.graph)
        for number, node in enumerate(wiring.nodes):
            node.name = str(number)
        opened, weights = from_memory(renamed, engine.parent)
        options = options | weights
    runs = max(1, min(runs, MAX_EVENTS // (len(nodes) + 1)))
    events = _trace(opened, engine, options, inputs, 1 + runs)
    nesting = {node.name for node in wiring.nodes if any(subgraphs(node))}
    # The first run allocates. None is whole where a long Loop fills the runtime's buffer.
    whole = _own_times(events, nesting)
    timed = whole[1:] or whole
    return [
        Layer(names, node.op_type, _tactic(node), _median_ms(node.name, timed))
        for names, node in zip(nodes, wiring.nodes, strict=True)
    ]


def _named_wiring(model: Path) -> attribution.Wiring:
    parsed = read_outline(model)
    if parsed.functions:
        parsed = onnx.inliner.inline_local_functions(parsed)
    name_nodes(parsed)
    return attribution.Wiring(parsed.graph)


def _trace(opened: Path | bytes, engine: Path, options: Options, inputs: Tensors, runs: int) -> list[_Event]:
    with tempfile.TemporaryDirectory() as folder:
        # Layers that overlap could not be told from those that nest.
        tracing: Options = {"enable_profiling": True, "execution_mode": "ORT_SEQUENTIAL"}
        options = options | tracing | {"profile_file_prefix": f"{folder}/trace"}
        if isinstance(opened, Path):
            session = open_in_place(opened, options)
        else:
            session = open_session(opened, options)
        try:
            SessionEngine(session, engine).time(inputs, runs)
        finally:
            trace = Path(session.end_profiling())
        try:
            return msgspec.json.decode(trace.read_bytes(), type=list[_Event])
        except (OSError, msgspec.DecodeError) as error:
            raise EngineError(f"Cannot read ONNX Runtime's profile: {error}. Check the free space.") from None


def _own_times(events: list[_Event], nesting: set[str]) -> list[Counter[str]]:
    """For each run, each layer's time. An If or a Loop keeps only what its body's layers do not account for."""
    runs: list[Counter[str]] = [Counter()]
    ended: list[_Event] = []
    for event in events:
        if event.name == "model_run":
            runs.append(Counter())
            ended.clear()
        elif event.name.endswith(_KERNEL):
            layer = event.name.removesuffix(_KERNEL)
            runs[-1][layer] += event.dur
            while layer in nesting and ended and ended[-1].ts >= event.ts:
                runs[-1][layer] -= ended.pop().dur
            ended.append(event)
    return runs[:-1]


def _median_ms(layer: str, runs: list[Counter[str]]) -> float | None:
    return max(0, statistics.median(run[layer] for run in runs)) / 1000 if runs else None


def _tactic(node: NodeProto) -> str:
    """The layout, where it is not ONNX's own."""
    if node.domain == "com.microsoft.nchwc":
        return "NCHWc"
    is_last = node.op_type.startswith("Nhwc") or any(each.name == "channels_last" and each.i for each in node.attribute)
    return "NHWC" if is_last else ""
