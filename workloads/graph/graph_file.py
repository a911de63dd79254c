"""Reads a user's graph: a text list of edges, or an `.npz` that may also hold the features."""

import re
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workloads.archive import Archive
from workloads.errors import WorkloadError
from workloads.files import Line, read_lines
from workloads.graph.layers import AXES, INPUTS, input_names
from workloads.graph.structure import Structure
from workloads.memory import require_memory
from workloads.protocol import Array, Tensors

_MAX_ID = 2**31 - 2
_MAX_LABEL = 2**63 - 1
# numpy.savetxt writes 7 as 7.000000000000000000e+00. In 7.000 the point may mark thousands, so that is refused.
_LABEL = re.compile(r"(?!\d+\.\d{3}$)\d{1,19}(\.\d{0,30})?([eE]\+?\d{1,2})?")
_EDGE = "an edge is two node ids, whole numbers from 0 up."
_BYTES_A_NODE = 1024


class GraphFile(NamedTuple):
    """`inputs` is empty, or whole for one or more layers. `unread` names other arrays, such as edges' weights."""

    structure: Structure
    labels: Array
    inputs: Tensors
    unread: tuple[str, ...] = ()


def read(path: Path, layers: tuple[str, ...]) -> GraphFile:
    return _read_archive(Archive(path), layers) if path.suffix.lower() == ".npz" else _read_text(path)


def _read_text(path: Path) -> GraphFile:
    ends: list[int] = []
    for position, line in enumerate(read_lines(path)):
        if position == 0 and len(line.fields) == 2 and all(field[:1].isalpha() for field in line.fields):
            continue  # Column names.
        if len(line.fields) != 2:
            raise line.error(_EDGE)
        ends += (_label(line, field) for field in line.fields)
    if not ends:
        raise WorkloadError(f"{path} has no edges. Write two node ids on each line.")
    labels, numbered = np.unique(ends, return_inverse=True)
    return GraphFile(Structure.from_edges(numbered[::2], numbered[1::2], len(labels), both_ways=True), labels, {})


def _label(line: Line, field: str) -> int:
    if _LABEL.fullmatch(field):
        number = Decimal(field)
        if number <= _MAX_LABEL and number == int(number):
            return int(number)
    raise line.error(_EDGE)


def _read_archive(archive: Archive, layers: tuple[str, ...]) -> GraphFile:
    directed = "edge_index" in archive.names
    if directed and "edges" in archive.names:
        raise archive.error("edges", "the file also holds 'edge_index'. Keep only one of them.")
    name, axes = ("edge_index", ("2", "edges")) if directed else ("edges", ("edges", "2"))
    shape = archive.shape(name, *axes)
    if shape[axes.index("2")] != 2 or 0 in shape:
        raise archive.error(name, f"its shape is {list(shape)}, but it must be [{', '.join(axes)}], not empty.")
    sizes = {}
    if "num_nodes" in archive.names:
        archive.shape("num_nodes")
        sizes["nodes"] = int(_whole_numbers(archive, "num_nodes"))
        _require_nodes(archive, name, sizes["nodes"])
    inputs = {each: _features(archive, each) for each in _input_names(archive, layers, sizes)}
    ends = _whole_numbers(archive, name)
    nodes = sizes.get("nodes", int(ends.max()) + 1)
    archive.refuse_where(name, ends, ends >= nodes, f"There are only {nodes} nodes, numbered from 0.")
    _require_nodes(archive, name, nodes)
    sources, targets = ends if directed else ends.T
    structure = Structure.from_edges(sources, targets, nodes, both_ways=not directed)
    unread = tuple(other for other in archive.names if other not in (name, "num_nodes", *inputs))
    return GraphFile(structure, np.arange(nodes), inputs, unread)


def _require_nodes(archive: Archive, name: str, nodes: int) -> None:
    fix = f"Number {name!r} from 0, without gaps."
    require_memory(nodes * _BYTES_A_NODE, f"{archive.path}, with {nodes:,} nodes,", fix)


def _whole_numbers(archive: Archive, name: str) -> Array:
    array = archive.numbers(name)
    exact = array.astype(np.float64)
    wrong = (exact < 0) | (exact > _MAX_ID) | (exact % 1 != 0)
    archive.refuse_where(name, array, wrong, f"It must be a whole number from 0 to {_MAX_ID}.")
    return array.astype(np.int64)


def _input_names(archive: Archive, layers: tuple[str, ...], sizes: dict[str, int]) -> list[str]:
    """Fills in `sizes`. A layer whose arrays are only partly there is an error, not a reason to generate the rest."""
    names = input_names(tuple(layer for layer in layers if set(INPUTS[layer]) & set(archive.names)))
    for name in names:
        shape = list(archive.shape(name, *AXES[name]))
        wanted = [sizes.setdefault(axis, size) for axis, size in zip(AXES[name], shape, strict=True)]
        if shape != wanted or 0 in shape:
            problem = f"its shape is {shape}, but [{', '.join(AXES[name])}] is {wanted}, none of them 0."
            raise archive.error(name, problem)
    return names


def _features(archive: Archive, name: str) -> Array:
    array = archive.numbers(name)
    too_large = np.abs(array.astype(np.float64)) > np.finfo(np.float32).max
    archive.refuse_where(name, array, too_large, "Every entry must fit in float32.")
    return np.ascontiguousarray(array, np.float32)
