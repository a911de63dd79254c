"""Names and descriptions for regions."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise, takewhile

import onnx_ir as ir

from tuner.core.text import printable, shorten
from tuner.graph.editor import sole_reader
from tuner.precision.operators import Operator
from tuner.precision.roles import Role

Path = list[str]
_MAX_WORDS, _MAX_LABEL = 3, 40
_DOTTED_PART = re.compile(r"[^.]+(?:\.\d+(?![^.]))*")


def node_path(operator: Operator) -> Path:
    return operator.name.split("/")[:-1]


def module_path(operator: Operator) -> Path:
    """From the node's name, else from the metadata that torch.export leaves, else from a parameter's name."""
    if any(path := node_path(operator)):
        return path
    scopes = re.findall(r"'([^']*)'", operator.node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
    if len(scopes) > 1 and scopes[-2]:
        return ["", *_DOTTED_PART.findall(scopes[-2])]
    # An exporter that transposes a weight gives it a number for a name, and then only the bias tells.
    reader = sole_reader(operator.node.outputs[0])
    values = [*operator.node.inputs[1:], *(reader.inputs if reader and reader.op_type == "Add" else ())]
    for name in (_stored_name(value) for value in values if value):
        if len(path := name.split("/") if "/" in name else _DOTTED_PART.findall(name)) > 1:
            return ["", *path[:-1]]
    return []


def _stored_name(value: ir.Value) -> str:
    while (node := value.producer()) and node.op_type in ("Cast", "Identity", "Reshape", "Transpose"):
        value = node.inputs[0] or node.outputs[0]
    return str(value.name) if value.is_initializer() and not str(value.name).startswith("tuner") else ""


def labels(roles: Sequence[Role], path_of: Callable[[Operator], Path]) -> list[str]:
    """One for each role: from the module path that its nodes share, such as attention.output.dense, or from shapes."""
    paths = [_shared_words(role, path_of) for role in roles]
    repeated = [path for path, role in zip(paths, roles, strict=True) if path and len(role.units) > 1]
    everywhere = set.intersection(*map(set, repeated)) if len(repeated) > 1 else set()
    spoken = [".".join([word for word in path if word not in everywhere][-_MAX_WORDS:]) for path in paths]
    plain = [_from_shapes(role) for role in roles]
    uses = Counter(label.lower() for label in (*spoken, *plain))
    chosen = [
        label if 0 < len(label) <= _MAX_LABEL and uses[label.lower()] == 1 else fallback
        for label, fallback in zip(spoken, plain, strict=True)
    ]
    return [f"{label}.{index}" if chosen.count(label) > 1 else label for index, label in enumerate(chosen)]


def enclosing_module(paths: Sequence[Path]) -> str:
    """The last words of the innermost module that holds them all, or ''."""
    levels = takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))
    words = _words([level[0] for level in levels])[-_MAX_WORDS:]
    while len(".".join(words)) > _MAX_LABEL:
        del words[0]
    return ".".join(words)


def summary(operators: Sequence[Operator]) -> str:
    if not operators:
        return "Nothing: its operators stay in float"
    kinds = Counter(operator.node.op_type for operator in operators)
    first, last = (shorten(printable(operator.name), 90) for operator in (operators[0], operators[-1]))
    counts = " and ".join(f"{number} {kind}" for kind, number in kinds.items())
    weights = sum(operator.size for operator in operators)
    return f"{counts}, {weights:,} weights: {first}{f' to {last}' if len(operators) > 1 else ''}"


def first_few(names: Sequence[str], most: int = 3) -> str:
    shown = ", ".join(shorten(printable(name), 90) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def _shared_words(role: Role, path_of: Callable[[Operator], Path]) -> Path:
    if role.units[0][0].is_convolution:
        return []
    paths = list(map(path_of, role.operators))
    return _words([part for part in paths[0] if all(part in path for path in paths)])


def _words(path: Path) -> Path:
    # PyTorch writes the first of a sequence as /head/head.0/.
    path = [part for part, following in pairwise([*path, ""]) if not following.startswith(f"{part}.")]
    words = [word for part in path if (word := re.sub(r"[^A-Za-z0-9]+", "_", part).strip("_"))]
    return words if any(not word.isdigit() for word in words) else []


def _from_shapes(role: Role) -> str:
    if role.units[0][0].is_convolution:
        return "conv"
    shapes = {tuple(sorted(operator.channels for operator in unit)) for unit in role.units}
    if len(shapes) > 1:
        return "matmul"
    (unit,) = shapes
    return f"matmul_{unit[0][0]}x{sum(outputs for _, outputs in unit)}"
