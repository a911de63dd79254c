"""Names and descriptions for regions."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from operator import eq
from string import digits
from typing import NamedTuple

import onnx_ir as ir

from tuner.core.text import printable, shorten
from tuner.graph.editor import operand, sole_reader
from tuner.precision.operators import Operator
from tuner.precision.roles import Role, shapes
from tuner.precision.tables import OWN_WEIGHT, scores_a_vocabulary

ModulePath = list[str]
_MAX_WORDS = 3
"""As in attention.output.dense."""
_MAX_LABEL = 40
"""Characters, since people type these."""
_MAX_SHOWN_NAME = 90
_MAX_SHOWN_NODES = 3
_DOTTED_PART = re.compile(r"[^.]+(?:\.\d+(?![^.]))*")
"""One module of a dotted path, with any index that follows it: `layers.0`."""
_COPY_NUMBER = re.compile(r"_\d+$")
"""PyTorch's tracer tells modules of one name apart as c_fc, c_fc_1 and so on."""
_KEEPS_A_WEIGHT = ("Cast", "Identity", "Reshape", "Transpose")


def module_path(operator: Operator) -> ModulePath:
    """From the node's name, else from the metadata that torch.export leaves, else from a parameter's name."""
    path = operator.name.split("/")[:-1]
    if any(path):
        return path
    scopes = re.findall(r"'([^']*)'", operator.node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
    if len(scopes) > 1 and scopes[-2]:
        return ["", *_DOTTED_PART.findall(scopes[-2])]
    for name in _parameter_names(operator):
        path = name.split("/") if "/" in name else _DOTTED_PART.findall(name)
        if len(path) > 1:
            return ["", *path[:-1]]
    return []


class Label(NamedTuple):
    """What a role is called."""

    name: str
    by_shape: str | None = None
    """Its other name, where only some of its nodes or its place in the network tell what it holds."""


def labels(roles: Sequence[Role]) -> list[Label]:
    """One for each role: from the module path that its nodes share, such as attention.output.dense, or from shapes."""
    from_paths = _path_labels(roles, _shared_words)
    from_shapes = [_shape_label(role) for role in roles]
    # A knob may be named in any letter case.
    uses = Counter(label.lower() for label in from_paths + from_shapes)
    chosen = []
    for label, fallback in zip(from_paths, from_shapes, strict=True):
        is_usable = 0 < len(label) <= _MAX_LABEL and uses[label.lower()] == 1
        chosen.append(label if is_usable else fallback)
    unique = _numbered_where_equal(chosen)

    guesses = _path_labels(roles, _likely_words)
    uses = Counter(label.lower() for label in guesses)
    taken = {label.lower() for label in unique}
    found = []
    for label, guess, is_by_shape in zip(unique, guesses, map(eq, chosen, from_shapes), strict=True):
        is_usable = 0 < len(guess) <= _MAX_LABEL and uses[guess.lower()] == 1 and guess.lower() not in taken
        found.append(Label(guess, label) if is_by_shape and is_usable else Label(label))
    return found


def table_labels(tables: Sequence[Operator]) -> list[str]:
    """Such as table.word_embeddings, or from the shape where there is no module path."""
    found = []
    for table in tables:
        words = _words(module_path(table))
        if words and len(words[-1]) <= _MAX_LABEL:
            found.append(f"table.{words[-1]}")
        else:
            found.append("table_{}x{}".format(*table.weight.shape))
    return _numbered_where_equal(found)


def enclosing_module(paths: Sequence[ModulePath]) -> str:
    """The last words of the innermost module that holds them all, or ''."""
    shared = []
    for level in zip(*paths, strict=False):
        if len(set(level)) > 1:
            break
        shared.append(level[0])
    words = _words(shared)[-_MAX_WORDS:]
    while len(".".join(words)) > _MAX_LABEL:
        del words[0]
    return ".".join(words)


def summary(operators: Sequence[Operator], is_tied: bool = False) -> str:
    if not operators:
        return "Nothing: its operators stay in float"
    kinds = Counter(operator.node.op_type for operator in operators)
    counts = " and ".join(f"{number} {kind}" for kind, number in kinds.items())
    weights = sum(operator.size for operator in operators)
    text = f"{counts}, {weights:,} weights: {_shown(operators[0].name)}"
    if len(operators) > 1:
        text += f" to {_shown(operators[-1].name)}"
    if is_tied:
        text += ", with the embedding table that shares them"
    return text


def first_few(names: Sequence[str]) -> str:
    text = ", ".join(map(_shown, names[:_MAX_SHOWN_NODES]))
    if len(names) > _MAX_SHOWN_NODES:
        text += f" and {len(names) - _MAX_SHOWN_NODES} more"
    return text


def _shown(name: str) -> str:
    return shorten(printable(name), _MAX_SHOWN_NAME)


def _numbered_where_equal(labels: Sequence[str]) -> list[str]:
    unique = []
    for index, label in enumerate(labels):
        unique.append(label if labels.count(label) == 1 else f"{label}.{index}")
    return unique


def _parameter_names(operator: Operator) -> list[str]:
    values = [value for value in operator.node.inputs if value is not operator.data]
    # An exporter that transposes a weight gives it a number for a name, and then only the bias tells.
    reader = sole_reader(operator.node.outputs[0])
    if reader and reader.op_type == "Add":
        values += reader.inputs
    found = [_stored_name(value) for value in values if value]
    if OWN_WEIGHT in operator.node.metadata_props:
        found[0] = operator.node.metadata_props[OWN_WEIGHT]
    return found


def _stored_name(value: ir.Value) -> str:
    """Of the exporter's own weight behind a tensor, or ''."""
    node = value.producer()
    while node and node.op_type in _KEEPS_A_WEIGHT:
        value = operand(node, 0)
        node = value.producer()
    if not value.is_initializer() or str(value.name).startswith("tuner"):
        return ""
    return str(value.name)


def _path_labels(roles: Sequence[Role], words_of: Callable[[Role], list[str]]) -> list[str]:
    paths = [words_of(role) for role in roles]
    # Words that every repeated role has, such as `encoder`, tell none of them apart.
    repeated = []
    for role, path in zip(roles, paths, strict=True):
        if path and len(role.units) > 1:
            repeated.append(set(path))
    everywhere = set.intersection(*repeated) if len(repeated) > 1 else set()
    found = []
    for path in paths:
        words = [word for word in path if word not in everywhere]
        found.append(".".join(words[-_MAX_WORDS:]))
    return found


def _shared_words(role: Role) -> list[str]:
    shared = module_path(role.operators[0])
    for operator in role.operators[1:]:
        path = module_path(operator)
        shared = [part for part in shared if part in path]
    return _words(shared)


def _likely_words(role: Role) -> list[str]:
    """From the nodes that have a module path, which those in a merged decoder's second branch do not."""
    if all(map(scores_a_vocabulary, role.operators)):
        return ["head"]
    paths = []
    for path in filter(None, map(module_path, role.operators)):
        paths.append([_COPY_NUMBER.sub("", part) for part in _within_layer(path)])
    if not paths:
        return []
    shared = [part for part in paths[0] if all(part in path for path in paths)]
    leaves = sorted({word for path in paths for word in _words(path[-1:])})
    # Products of one input are told by their module. Unlike ones that only share a shape are told by their own names.
    are_unlike = len({leaf.rstrip(digits) for leaf in leaves}) > 1
    if are_unlike and all(len(unit) == 1 for unit in role.units):
        return ["_and_".join(leaves)]
    return _words(shared)


def _within_layer(path: ModulePath) -> ModulePath:
    """What follows the last module with an index, such as layers.0."""
    indexed = [place for place, part in enumerate(path[:-1]) if part.rpartition(".")[2].isdigit()]
    return path[max(indexed, default=-1) + 1 :]


def _words(path: ModulePath) -> list[str]:
    """The parts that can stand in a knob's name. Numbers alone say nothing."""
    words = []
    for part, following in pairwise([*path, ""]):
        # PyTorch writes the first of a sequence as /head/head.0/.
        is_repeated = following.startswith(f"{part}.")
        word = re.sub(r"[^A-Za-z0-9]+", "_", part).strip("_")
        if word and not is_repeated:
            words.append(word)
    if all(map(str.isdigit, words)):
        return []
    return words


def _shape_label(role: Role) -> str:
    kinds = set(map(shapes, role.units))
    if len(kinds) > 1:
        return "matmul"
    channels = kinds.pop()
    inputs = channels[0][0]
    outputs = sum(each for _, each in channels)
    return f"matmul_{inputs}x{outputs}"
