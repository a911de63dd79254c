"""The values of the inputs that a recording holds."""

import math
from pathlib import Path

import numpy as np

from tuner.data.elements import Array
from tuner.data.recording.layout import TENSORS
from tuner.data.recording.reader import Input, damaged


def read_tensor(folder: Path, given: Input) -> Array:
    """For an input that is no link. Nothing is allocated on a file's word alone, and nothing is unpickled."""
    path = folder / TENSORS / (given.file or "")
    try:
        array = _read_values(path, given)
        if array.size != math.prod(given.shape):
            raise ValueError("a tensor does not have the size that its call gives")
        return np.array(array).reshape(given.shape)
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise damaged(path, str(error).rstrip(".")) from None


def _read_values(path: Path, given: Input) -> Array:
    if given.text is not None:
        return np.array(given.text, dtype=object)
    if given.base64 is not None:
        return np.frombuffer(given.base64, given.dtype)
    if path.is_symlink() or not path.is_file():
        raise ValueError("a tensor is missing")
    return np.lib.format.open_memmap(path, mode="r")
