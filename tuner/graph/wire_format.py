"""Telling an ONNX file from any other, without loading `onnx` or the weights."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_VARINT, _SIZED = 0, 2
_IR_VERSION, _GRAPH, _OPSET_IMPORT = 1, 7, 8
_MAX_FIELDS = 100_000


def is_onnx_file(path: Path) -> bool:
    """Whether it is a whole run of protobuf fields, among them those that every model has."""
    seen, size = set(), path.stat().st_size
    with path.open("rb") as file:
        for _ in range(_MAX_FIELDS):
            if file.tell() >= size:
                break
            tag, number = read_varint(file), read_varint(file)
            if tag is None or number is None or tag & 7 not in (_VARINT, _SIZED):
                return False
            seen.add(tag >> 3)
            file.seek(min(number, size) if tag & 7 == _SIZED else 0, os.SEEK_CUR)
        return file.tell() == size and seen >= {_IR_VERSION, _GRAPH, _OPSET_IMPORT}


def fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int, int]]:
    """Each field's tag, its number or the size of its content, and its end. The file stands at that content."""
    while file.tell() < end and (tag := read_varint(file)) is not None and (number := read_varint(file)) is not None:
        if tag & 7 not in (_VARINT, _SIZED):
            return
        following = file.tell() + (number if tag & 7 == _SIZED else 0)
        yield tag, number, following
        file.seek(following)


def sized_field_start(number: int, size: int) -> bytes:
    """What comes before the content of a field of so many bytes."""
    return _varint(number << 3 | _SIZED) + _varint(size)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def read_varint(file: BinaryIO) -> int | None:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    return None
