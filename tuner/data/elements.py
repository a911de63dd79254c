"""Element types, NumPy's own and ml_dtypes', and the limit on a tensor's size."""

import math
import re
from functools import cache
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tuner.core.errors import TunerError
from tuner.core.shapes import MAX_RANK, format_shape
from tuner.core.tensors import Shape

MAX_TENSOR_BYTES = 4 << 30
Array = NDArray[Any]
DType = np.dtype[Any]
Family = Literal["bool", "integer", "float", "complex", "text", "other"]
_FAMILIES: dict[str, Family] = {
    "bool": "bool",
    "u?int": "integer",
    "b?float": "float",
    "complex": "complex",
    "object|str|bytes": "text",
}


def dtype_named(name: str) -> DType:
    dtype: DType = np.dtype(getattr(ml_dtypes, name, name))
    return dtype


@cache
def family(dtype: DType) -> Family:
    """By name, since NumPy gives most of ml_dtypes' types the kind of raw bytes."""
    return next((found for pattern, found in _FAMILIES.items() if re.match(pattern, dtype.name)), "other")


def is_extension(dtype: DType) -> bool:
    return hasattr(ml_dtypes, dtype.name)


def bits(dtype: DType) -> int:
    """What one element takes in a raw file, where types narrower than a byte are packed."""
    narrow = re.match(r"(?:u?int|float)([246])(?!\d)", dtype.name)
    return int(narrow[1]) if narrow else dtype.itemsize * 8


def check_size(what: str, shape: Shape, dtype: DType) -> None:
    """Refuse a tensor from its shape alone, before any memory is taken."""
    if len(shape) > MAX_RANK or any(size < 0 for size in shape):
        raise TunerError(f"{what} has an impossible shape. Save it again.")
    if math.prod(size or 1 for size in shape) * max(dtype.itemsize, 1) > MAX_TENSOR_BYTES:
        raise TunerError(
            f"{what} is {format_shape(shape)} {dtype.name}, over the limit of {MAX_TENSOR_BYTES >> 30} GiB "
            "for one tensor. Use a smaller shape."
        )


def bytes_of(array: Array) -> memoryview:
    """The memory of a C-ordered array. ml_dtypes' arrays do not offer theirs directly."""
    return array.reshape(-1).view(np.uint8).data
