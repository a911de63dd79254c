"""Reading and writing an ONNX file's metadata without parsing its weights.

A model is a run of protobuf fields, so the graph can be stepped over, and an entry can be added at the end.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

_VARINT, _SIZED = 0, 2
_IR_VERSION_TAG = onnx.ModelProto.IR_VERSION_FIELD_NUMBER << 3 | _VARINT
_METADATA_TAG = onnx.ModelProto.METADATA_PROPS_FIELD_NUMBER << 3 | _SIZED
_LONGEST_ENTRY = 1 << 24


def read(model: Path) -> dict[str, str]:
    """The entries, or as many as a damaged file gives. Opening that file is what reports the damage."""
    return {entry.key: entry.value for entry in _outline(model).metadata_props}


def ir_version(model: Path) -> int:
    return _outline(model).ir_version


def append(model: Path, entries: Mapping[str, str]) -> None:
    """Add entries whose keys the model does not have yet."""
    addition = onnx.ModelProto()
    onnx.helper.set_model_props(addition, dict(entries))
    with model.open("ab") as file:
        file.write(addition.SerializeToString())


def remove(model: Path, prefix: str) -> None:
    """Drop the entries whose keys start with `prefix`. This rewrites the file, but only if it has any."""
    if any(key.startswith(prefix) for key in read(model)):
        parsed = onnx.load(model, format="protobuf", load_external_data=False)
        kept = {entry.key: entry.value for entry in parsed.metadata_props if not entry.key.startswith(prefix)}
        onnx.helper.set_model_props(parsed, kept)
        model.write_bytes(parsed.SerializeToString())


def _outline(model: Path) -> onnx.ModelProto:
    outline = onnx.ModelProto()
    with suppress(OSError, ValueError, OverflowError, DecodeError), model.open("rb") as file:
        while (tag := _varint(file)) is not None and (number := _varint(file)) is not None:
            if tag == _IR_VERSION_TAG:
                outline.ir_version = number
            elif tag == _METADATA_TAG and number < _LONGEST_ENTRY:
                outline.metadata_props.add().MergeFromString(file.read(number))
            elif tag & 7 == _SIZED:
                file.seek(number, os.SEEK_CUR)
            elif tag & 7 != _VARINT:
                break
    return outline


def _varint(file: BinaryIO) -> int | None:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    return None
