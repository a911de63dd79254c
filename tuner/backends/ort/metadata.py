"""Reading and writing an ONNX file's metadata without parsing its weights. Reading does not import onnx.

A model is a run of protobuf fields, so the graph can be stepped over, and an entry can be added at the end.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.graph.wire_format import fields

_PREFIX = "tuner."
ROUTE, OPTIONS, VERSION, CPU_FAMILY, POOL_SIZE, CUSTOM_OPS = (
    f"{_PREFIX}{key}" for key in ("route", "options", "onnxruntime", "cpu_family", "pool_size", "custom_ops")
)

_VARINT, _SIZED = 0, 2
# Field numbers in onnx.proto: of ModelProto, then of StringStringEntryProto.
_IR_VERSION_TAG, _METADATA_TAG = 1 << 3 | _VARINT, 14 << 3 | _SIZED
_KEY_TAG, _VALUE_TAG = 1 << 3 | _SIZED, 2 << 3 | _SIZED
_MAX_ENTRY_BYTES = 1 << 24


def read(model: Path) -> dict[str, str]:
    """The entries, or as many as a damaged file gives. Opening that file is what reports the damage."""
    entries = {}
    with suppress(OSError, ValueError, OverflowError), model.open("rb") as file:
        for tag, size, end in fields(file, model.stat().st_size):
            if tag == _METADATA_TAG and size < _MAX_ENTRY_BYTES:
                texts = {part: file.read(min(length, size)) for part, length, _ in fields(file, end)}
                key, value = (texts.get(part, b"").decode(errors="replace") for part in (_KEY_TAG, _VALUE_TAG))
                entries[key] = value
    return entries


def is_for_one_cpu(engine: Path) -> bool:
    """Whether it says that it holds the blocked layout of one kind of CPU."""
    return CPU_FAMILY in read(engine)


def options(entries: Mapping[str, str]) -> dict[str, Any] | None:
    """The session options among an engine's entries. None where they are missing or damaged."""
    try:
        stored = json.loads(entries.get(OPTIONS, ""))
    except (ValueError, RecursionError):
        return None
    return stored if isinstance(stored, dict) else None


def ir_version(model: Path) -> int:
    with suppress(OSError, ValueError, OverflowError), model.open("rb") as file:
        return next((number for tag, number, _ in fields(file, model.stat().st_size) if tag == _IR_VERSION_TAG), 0)
    return 0


def replace(model: Path, entries: Mapping[str, str]) -> None:
    """Put these in place of all our entries. This rewrites the file only if it had any."""
    import onnx

    if any(key.startswith(_PREFIX) for key in read(model)):
        parsed = onnx.load(model, format="protobuf", load_external_data=False)
        kept = {entry.key: entry.value for entry in parsed.metadata_props if not entry.key.startswith(_PREFIX)}
        onnx.helper.set_model_props(parsed, kept)
        model.write_bytes(parsed.SerializeToString())
    append(model, entries)


def append(model: Path, entries: Mapping[str, str]) -> None:
    """Add entries whose keys the model does not have yet."""
    import onnx

    addition = onnx.ModelProto()
    onnx.helper.set_model_props(addition, dict(entries))
    with model.open("ab") as file:
        file.write(addition.SerializeToString())
