"""Writing a model as one file whose weights go from file to file, and never through memory."""

import io
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from onnx import GraphProto, ModelProto, TensorProto

from tuner.graph.wire_format import fields, sized_field_start

_CHUNK = 1 << 22


class Extent(NamedTuple):
    """Where a tensor's bytes lie."""

    path: Path
    offset: int
    length: int


_Pieces = list[bytes | Extent]


def write_one_file(model: ModelProto, extent_of: Callable[[TensorProto], Extent], path: Path) -> None:
    """The bytes that protobuf would write if the main graph's external weights were inside it. This uses up `model`."""
    weights: _Pieces = []
    for tensor in model.graph.initializer:
        weights += _field(GraphProto.INITIALIZER_FIELD_NUMBER, _tensor_pieces(tensor, extent_of))
    model.graph.ClearField("initializer")
    graph = _with_field(model.graph, GraphProto.INITIALIZER_FIELD_NUMBER, weights)
    model.ClearField("graph")
    pieces = _with_field(model, ModelProto.GRAPH_FIELD_NUMBER, _field(ModelProto.GRAPH_FIELD_NUMBER, graph))
    with path.open("wb") as file:
        for piece in pieces:
            if isinstance(piece, Extent):
                copy_extent(piece, file)
            else:
                file.write(piece)


def copy_extent(extent: Extent, target: BinaryIO) -> None:
    """Write those bytes where the file stands. Raises OSError, also where their own file is too short."""
    target.flush()
    offset, end = extent.offset, extent.offset + extent.length
    with extent.path.open("rb") as source:
        # The kernel copies by itself where the system and the two file systems allow.
        with suppress(AttributeError, OSError):
            while offset < end:
                copied = os.copy_file_range(source.fileno(), target.fileno(), end - offset, offset)
                if not copied:
                    break
                offset += copied
        target.seek(0, os.SEEK_END)
        source.seek(offset)
        while offset < end:
            chunk = source.read(min(_CHUNK, end - offset))
            if not chunk:
                raise OSError(f"{extent.path.name} ends before one of its tensors does")
            offset += target.write(chunk)


def _tensor_pieces(tensor: TensorProto, extent_of: Callable[[TensorProto], Extent]) -> _Pieces:
    if tensor.data_location != TensorProto.EXTERNAL:
        return [tensor.SerializeToString(deterministic=True)]
    extent = extent_of(tensor)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    tensor.ClearField("raw_data")
    return _with_field(tensor, TensorProto.RAW_DATA_FIELD_NUMBER, _field(TensorProto.RAW_DATA_FIELD_NUMBER, [extent]))


def _field(number: int, content: _Pieces) -> _Pieces:
    return [sized_field_start(number, _size(content)), *content]


def _with_field(message: ModelProto | GraphProto | TensorProto, number: int, field: _Pieces) -> _Pieces:
    """The message, which lacks that field, with the field in its place among the others."""
    data = message.SerializeToString(deterministic=True)
    place = 0
    for tag, _, end in fields(io.BytesIO(data), len(data)):
        if tag >> 3 > number:
            break
        place = end
    return [data[:place], *field, data[place:]]


def _size(pieces: Iterable[bytes | Extent]) -> int:
    return sum(piece.length if isinstance(piece, Extent) else len(piece) for piece in pieces)
