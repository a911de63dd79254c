"""A program's engine: one file for each model, and a list of them. Importing this does not load NumPy."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from tuner.core.errors import EngineError

MANIFEST = "engine.json"
PART_FILE = r"engine\.[0-9]+\.(onnx|plan)"
_PLAN_SUFFIX = ".plan"


class BuiltPart(msgspec.Struct):
    """One model's engine, among the files beside the list."""

    engine: Annotated[str, Meta(pattern=rf"\A{PART_FILE}\Z")]
    weights: tuple[Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\.weights\Z")], ...]
    identity: str


def write_manifest(parts: dict[str, BuiltPart], folder: Path) -> Path:
    (folder / MANIFEST).write_bytes(msgspec.json.encode(parts))
    return folder / MANIFEST


def read_manifest(path: Path) -> dict[str, BuiltPart]:
    """By the model's name."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, BuiltPart])
    except (OSError, ValueError) as error:
        raise EngineError(f"{path} does not list the engines of a recorded program: {error}.") from None


def plan_name(model: str) -> str:
    """What a model's TensorRT engine is delivered as."""
    return model.removesuffix(".onnx") + _PLAN_SUFFIX
