"""A model's graph without the time that parsing its weights takes."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
from onnx import GraphProto, ModelProto, TensorProto

from tuner.core.errors import EngineError
from tuner.graph.wire_format import fields

_Message = ModelProto | GraphProto | TensorProto
_TOWARDS_WEIGHTS = {
    ModelProto: ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto: GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto: TensorProto.RAW_DATA_FIELD_NUMBER,
}


def read_outline(path: Path, max_kept_bytes: int = 4096) -> ModelProto:
    """Each large weight becomes an external tensor that points at its place in this same file."""
    model = ModelProto()
    try:
        with path.open("rb") as file:
            _merge(model, file, path.stat().st_size, path.name, max_kept_bytes)
    except (OSError, ValueError, OverflowError, DecodeError) as error:
        raise EngineError(f"Cannot read the model {path}: {error}. Check the file.") from None
    return model


def _merge(message: _Message, file: BinaryIO, end: int, location: str, max_kept: int) -> None:
    for size in _merge_around(message, file, end, max_kept):
        if isinstance(message, TensorProto):
            message.data_location = TensorProto.EXTERNAL
            for key, value in {"location": location, "offset": file.tell(), "length": size}.items():
                message.external_data.add(key=key, value=str(value))
        else:
            inner = message.graph if isinstance(message, ModelProto) else message.initializer.add()
            _merge(inner, file, file.tell() + size, location, max_kept)


def _merge_around(message: _Message, file: BinaryIO, end: int, max_kept: int) -> Iterator[int]:
    """Parse all but the large fields that lead to weights. For each of those, stand at it and give its size."""
    unread = field_start = file.tell()
    for tag, number, field_end in fields(file, end):
        if field_end > end:
            raise ValueError("it is cut short")
        if tag >> 3 == _TOWARDS_WEIGHTS[type(message)] and field_end - field_start > max_kept:
            file.seek(unread)
            message.MergeFromString(file.read(field_start - unread))
            file.seek(field_end - number)
            yield number
            unread = field_end
        field_start = field_end
    file.seek(unread)
    message.MergeFromString(file.read(end - unread))
