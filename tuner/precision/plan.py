"""The prepared folder: a graph without its weights, one file of all weights, and the plan for converting regions."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, numpy_helper

from tuner.graph.onnx_files import all_tensors, append_tensor, embed, external_bytes, is_external

GRAPH, WEIGHTS, PLAN = "graph.onnx", "weights.bin", "plan.json"
_LARGE = 1024
"""Elements. Smaller tensors stay in the graph, where shape inference can read them."""


@dataclass(frozen=True)
class Quantised:
    """The names of the constants that stand for an operator's weight or bias."""

    values: str
    scale: str
    zero: str | None = None
    axis: int = 0


@dataclass(frozen=True)
class Step:
    """How one node computes in int8."""

    inputs: tuple[int, ...] = ()
    """The inputs that go through Q/DQ. With none, the node is quantised dynamically."""
    output: str | None = None
    """The result to quantise, which lies after any activation that the runtime fuses with the node."""
    weight: Quantised | None = None
    bias: Quantised | None = None
    smoothing: str | None = None
    """The constant to multiply the input by before it is quantised dynamically."""


@dataclass
class Region:
    int8: dict[str, Step] = field(default_factory=dict)
    fp16: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The inputs to convert. Both are by the node's name."""


@dataclass
class Plan:
    prefix: str
    """Starts every new name."""
    regions: dict[str, Region] = field(default_factory=dict)
    grids: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The constants that are each calibrated tensor's scale and zero point."""
    halves: dict[str, str] = field(default_factory=dict)
    """The fp16 copy of each constant."""
    no_int8: str | None = None
    """Why calibration failed, where the other precisions are still of use."""


class Store:
    """Adds constants to a model, once each, with the large ones in the folder's weight file."""

    def __init__(self, model: ModelProto, folder: Path, prefix: str) -> None:
        self._model, self._weights, self._prefix = model, folder / WEIGHTS, prefix
        self._names: set[str] = set()

    def add(self, array: NDArray[Any]) -> str:
        data = array.tobytes()
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
        digest.update(data)
        name = f"{self._prefix}{array.dtype}_{digest.hexdigest()[:16]}"
        if name not in self._names:
            self._names.add(name)
            tensor = numpy_helper.from_array(np.asarray(array), name)
            if array.size >= _LARGE:
                append_tensor(tensor, data, self._weights)
            self._model.graph.initializer.append(tensor)
        return name


def move_weights(model: ModelProto, source: Path, folder: Path) -> None:
    """Move the model's large tensors, from itself or from files in `source`, into the folder's weight file."""
    for tensor in all_tensors(model):
        large = np.prod(tensor.dims, dtype=np.int64) >= _LARGE
        if is_external(tensor) and large:
            append_tensor(tensor, external_bytes(tensor, source), folder / WEIGHTS)
        elif is_external(tensor):
            embed(tensor, source)
        elif large and tensor.HasField("raw_data"):
            append_tensor(tensor, tensor.raw_data, folder / WEIGHTS)
        elif large and tensor.data_type == TensorProto.FLOAT:
            append_tensor(tensor, numpy_helper.to_array(tensor).tobytes(), folder / WEIGHTS)
            tensor.ClearField("float_data")
