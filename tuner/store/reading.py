"""Reading a cache a line at a time. Only its last line may be damaged, since a kill can tear no other."""

import codecs
import gc
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from routes import RouteError
from tuner.core.errors import TunerError
from tuner.store import trtexec
from tuner.store.history import History
from tuner.store.rows import FORMAT_VERSION, LATER_ROWS, Header, Row

MAX_LINE_BYTES = 32 << 20
HEADER_START = b'{"kind": "header"'
_TRIAL_START = b'{"kind": "trial"'
_DAMAGE = (ValueError, RecursionError, msgspec.MsgspecError, RouteError, TunerError)


class EmptyCacheError(TunerError):
    """The file ends before its header does, so it holds nothing."""


class _Kind(msgspec.Struct):
    """Just enough of a row to choose its decoder."""

    kind: str


_KIND = msgspec.json.Decoder(_Kind)
_DECODERS = {kind: msgspec.json.Decoder(row, strict=False) for kind, row in LATER_ROWS.items()}


def read_cache(path: Path) -> History:
    """Safe while a sweep is appending. It takes trtexec's caches too."""
    path = Path(os.path.realpath(path))
    try:
        with path.open("rb", buffering=1 << 20) as file, collector_paused():
            return _read(path, _lines(file, path))
    except OSError as error:
        raise TunerError(f"Cannot read the tuning cache {path}: {error.strerror}. Check the path.") from None


@contextmanager
def collector_paused() -> Iterator[None]:
    """Rows hold no cycles, and looking for them again and again would slow the work on a long cache."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _lines(file: BinaryIO, path: Path) -> Iterator[tuple[int, bytes, int]]:
    """The number and text of each line that is not blank, and the offset of its end."""
    number = offset = 0
    while line := file.readline(MAX_LINE_BYTES):
        number += 1
        offset += len(line)
        if len(line) == MAX_LINE_BYTES:
            raise TunerError(f"{path} is not a tuning cache: line {number} is over {MAX_LINE_BYTES >> 20} MiB.")
        if not line.isspace():
            yield number, line.removeprefix(codecs.BOM_UTF8), offset
        if not line.endswith(b"\n"):
            return  # whatever follows is the rest of this line, written since


def _read(path: Path, lines: Iterator[tuple[int, bytes, int]]) -> History:
    _, first, end = next(lines, (1, b"", 0))
    header = _header_fields(path, first)
    decode: Callable[[bytes], Row | None]
    try:
        if "format_version" in header:
            history, decode = History(path, msgspec.convert(header, Header, strict=False)), _decode
        else:
            history, decode = trtexec.open_history(path, header)
    except _DAMAGE as error:
        raise TunerError(f"The header of the tuning cache {path}, on line 1, is damaged: {error}") from None
    history.intact_bytes = end
    damage = None
    for number, line, end in lines:
        if damage:
            raise TunerError(damage)
        try:
            row = decode(line)
            if row:
                history.apply(row)
            history.intact_bytes = end
        except _DAMAGE as error:
            damage = (
                f"The tuning cache {path} is damaged on line {number}: {str(error)[:200].rstrip('.')}. "
                "Delete that line to go on without it."
            )
    return history


def _header_fields(path: Path, line: bytes) -> dict[str, Any]:
    try:
        header = json.loads(line.decode())
    except (ValueError, RecursionError):
        if not line.endswith(b"\n") and HEADER_START.startswith(line[: len(HEADER_START)]):
            raise EmptyCacheError(f"The tuning cache {path} holds no sweep yet. Run the whole command.") from None
        header = None
    if not isinstance(header, dict) or not ("format_version" in header or "tuning_expr" in header):
        if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise TunerError(f"{path} is UTF-16, and a tuning cache is UTF-8. Save it as UTF-8.")
        raise TunerError(f"{path} is not a tuning cache, or its line 1 is damaged. Give another file.")
    version = header.get("format_version", FORMAT_VERSION)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise TunerError(
            f"The tuning cache {path} has format_version {version}, and this tuner reads up to {FORMAT_VERSION}. "
            "Upgrade the tuner."
        )
    return header


def _decode(line: bytes) -> Row | None:
    """None for a kind of row that a later release has added."""
    try:
        decoder = _DECODERS.get(_kind(line))
        if decoder is None:
            return None
        return decoder.decode(line)
    except msgspec.DecodeError:
        if b"\\udc" not in line:
            raise
    # A file name that is not UTF-8 is stored with lone surrogates, which only Python's own reader takes.
    fields = json.loads(line)
    row = LATER_ROWS.get(msgspec.convert(fields, _Kind).kind)
    if row is None:
        return None
    return msgspec.convert(fields, row, strict=False)


def _kind(line: bytes) -> str:
    if line.startswith(_TRIAL_START):  # nearly every line, which then need not be read twice
        return "trial"
    return _KIND.decode(line).kind
