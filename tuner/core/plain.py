"""Dataclasses to and from strict JSON, in which non-finite numbers are the strings "inf" and "nan"."""

import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
Plain = dict[str, Any]


def to_plain(value: object) -> Any:
    return _spell_non_finite(msgspec.to_builtins(value, enc_hook=os.fspath))


def from_plain(data: object, kind: type[T], locate: Callable[[str], Path] = Path) -> T:
    """Raises ValueError, naming the field, where the data does not fit."""
    try:
        return msgspec.convert(data, kind, strict=False, dec_hook=lambda _, path: locate(path))
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(to_plain(value), allow_nan=False, indent=indent)


def _spell_non_finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_non_finite(item) for item in value]
    return value
