"""The engine inspector's JSON: which kernels an engine runs, and for which ONNX nodes."""

import json
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tuner.backends.protocol import Layer

Description = dict[str, Any]
"""One layer, as the inspector gives it. A plan without detailed verbosity has only the name."""

_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\[ONNX Layer: |$)")
_GENERATED = "kgen"
_UNCHOSEN = "__myelin_CASK_STUB"
"""In place of a tactic that will be chosen only when the engine is loaded, as TensorRT-RTX does."""
_OPAQUE_KINDS = ("myelin", "foreign")
# These have no kernel to choose, so their lack of a tactic hides nothing.
_WITHOUT_TACTIC = frozenset(
    {"constant", "memset", "noop", "pluginv2", "pluginv3", "reshape", "shape_call", "signal", "wait"}
)


def describe_layers(trt: Any, engine: Any) -> list[Description]:
    inspector = engine.create_engine_inspector()
    try:
        return read_layers(inspector.get_engine_information(trt.LayerInformationFormat.JSON) if inspector else "")
    except UnicodeDecodeError:
        return []


def read_layers(text: str | None) -> list[Description]:
    """Nothing, where the text is not in the format that we know."""
    try:
        return [
            {"Name": layer} if isinstance(layer, str) else dict(layer)
            for layer in json.loads(text or "", strict=False)["Layers"]
        ]
    except (ValueError, KeyError, TypeError):
        return []


def kernels(layers: Sequence[Description]) -> list[Description] | None:
    """All that is said of the layers but their names, which differ between builds. None where that is too little."""
    if not layers or any(map(_is_opaque, layers)):
        return None
    # Tensors are numbered as they first appear, which keeps how the layers are connected.
    numbers: dict[str, int] = {}

    def unnamed(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: numbers.setdefault(str(item), len(numbers)) if key == "Name" else unnamed(item)
                for key, item in value.items()
            }
        return list(map(unnamed, value)) if isinstance(value, list) else value

    return [unnamed({key: value for key, value in layer.items() if key != "Name"}) for layer in layers]


def generated_kernels(layers: Sequence[Description]) -> list[str]:
    return [_tactic(layer) for layer in layers if layer.get("LayerType") == _GENERATED]


def chosen_tactics(layers: Sequence[Description]) -> dict[tuple[str, ...], str]:
    """The library's kernel that won the timing for each layer, by the layer's type and its ONNX nodes."""
    tactics = {}
    for layer in layers:
        kind, nodes = str(layer.get("LayerType")), nodes_of(layer)
        if nodes and kind != _GENERATED:
            tactics[(kind, *sorted(nodes))] = _tactic(layer)
    return tactics


def nodes_of(layer: Description) -> tuple[str, ...]:
    """By the parser's names for them."""
    return tuple(dict.fromkeys(_NODE.findall(str(layer.get("Metadata", "")))))


def timed_layers(layers: Sequence[Description], runs: Sequence[Mapping[str, float]], profiles: int) -> list[Layer]:
    """`runs` holds the profiler's milliseconds by layer name, for each run."""
    reported = dict.fromkeys(name for run in runs for name in run)
    if profiles > 1 and reported:
        # The inspector lists the layers of every optimisation profile, and only one of them ran.
        layers = [layer for layer in layers if layer.get("Name") in reported]
    namesakes = Counter(layer.get("Name") for layer in layers)
    unlisted = [{"Name": name} for name in reported if name not in namesakes]

    def median(name: str) -> float | None:
        if name not in reported:
            return None
        return statistics.median(run.get(name, 0.0) for run in runs) / max(namesakes[name], 1)

    return [
        Layer(
            nodes=nodes_of(layer),
            kind=str(layer.get("LayerType") or layer.get("Name", "")),
            tactic=_tactic(layer),
            time_ms=median(layer.get("Name", "")),
        )
        for layer in (*layers, *unlisted)
    ]


def _tactic(layer: Description) -> str:
    return str(layer.get("TacticName") or layer.get("TacticValue") or "")


def _is_opaque(layer: Description) -> bool:
    kind = str(layer.get("LayerType", "")).lower()
    if not kind or kind.startswith(_OPAQUE_KINDS) or "ForeignNode" in str(layer.get("Name")):
        return True
    if _tactic(layer) == _UNCHOSEN:
        return True
    # A layer with no outputs, such as one that sets the L2 cache's policy, computes nothing.
    return not (_tactic(layer) or kind in _WITHOUT_TACTIC or layer.get("Outputs") == [])
