"""The kinds of file that commands write, and how an earlier one of each is known."""

import re
import zipfile
from pathlib import Path

from tuner.backends import BACKENDS
from tuner.core.write_gate import FileKind
from tuner.graph.wire_format import fields, is_onnx_file
from tuner.store.route_file import is_route_file

RAW_TENSOR_NAME = re.compile(r".+\.(input|output)\.[^.]+\.[^.]+\.raw")

_HEAD_BYTES = 1 << 20
"""Enough to reach past the first layer's name, which lists all of its nodes."""
_METADATA_TAG = 0x72
_SAVED_ENTRY = b"\x0a\x0etuner.saved_by\x12\x0b--saveModel"
"""A key and a value in `ModelProto.metadata_props`, as protobuf encodes them."""


def mark_as_saved(model: Path) -> None:
    """Tell a rewritten model from its user's own. Protobuf takes further fields at the end of a file."""
    if not _has_mark(model):
        with model.open("ab") as file:
            file.write(bytes([_METADATA_TAG, len(_SAVED_ENTRY)]) + _SAVED_ENTRY)


def is_saved_model(path: Path) -> bool:
    """An engine that was built from such a model has inherited its mark."""
    return is_onnx_file(path) and _has_mark(path) and not _is_any_engine(path)


def engine_of(backend: str) -> FileKind:
    return FileKind(f"an engine that the tuner built for {backend}", BACKENDS[backend].is_engine)


def _has_mark(model: Path) -> bool:
    with model.open("rb") as file:
        for tag, size, _ in fields(file, model.stat().st_size):
            if tag == _METADATA_TAG and size == len(_SAVED_ENTRY) and file.read(size) == _SAVED_ENTRY:
                return True
    return False


def _is_any_engine(path: Path) -> bool:
    return any(backend.is_engine(path) for backend in BACKENDS.values())


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _json_export(name: str, key: str) -> FileKind:
    """trtexec's own export has the same key."""

    def recognises(path: Path) -> bool:
        head = _head(path).strip()
        return head == b"[]" or (head.startswith((b"[", b"{")) and f'"{key}"'.encode() in head)

    return FileKind(name, recognises)


def _report(start: bytes, *suffixes: str) -> FileKind:
    """One that starts as ours do, or any text whose name says that it is such a report."""

    def recognises(path: Path) -> bool:
        head = _head(path)
        is_text = b"\0" not in head and not is_onnx_file(path)
        return head.startswith(start) or (is_text and path.suffix.lower() in suffixes)

    return FileKind("a report", recognises)


def _is_raw_tensor(path: Path) -> bool:
    """Bare bytes can be known only by their name."""
    return bool(RAW_TENSOR_NAME.fullmatch(path.name)) and not is_onnx_file(path)


def _is_solution(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            names = set(archive.namelist())
    except zipfile.BadZipFile:
        return False
    return names == {"plan.npy"} or names >= {"output.npy", "nodes.npy"}


ANY_ENGINE = FileKind("an engine that the tuner built", _is_any_engine)
ROUTE_FILE = FileKind("a route file", is_route_file)
RAW_TENSOR = FileKind("a tensor's bytes", _is_raw_tensor)
SOLUTION = FileKind("an earlier solution", _is_solution)
EXPORTS = {
    "--exportTimes": _json_export("a list of times", "computeMs"),
    "--exportProfile": _json_export("a profile", "medianMs"),
    "--exportLayerInfo": _json_export("a list of layers", "Layers"),
    "--exportOutput": _json_export("a list of outputs", "dimensions"),
}
REPORTS = {
    "--html": _report(b"<!doctype html>", ".html", ".htm"),
    "--csv": _report(b"iter,status,", ".csv"),
    "--junit": _report(b"<?xml ", ".xml"),
    "--markdown": _report(b"## tuner check", ".md", ".markdown"),
}
