"""How TensorRT lays out a tensor in each I/O format, as the documentation of `TensorFormat` defines it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tuner.core.errors import EngineError
from tuner.core.tensors import Shape


@dataclass(frozen=True)
class Layout:
    """Channels go last, padded to a multiple of `width`. In a blocked layout only `width` of them do."""

    spatial: int
    """The number of axes after the channels."""
    width: int
    is_blocked: bool

    def stored_shape(self, shape: Shape) -> Shape:
        axis = self._channel_axis(shape)
        blocks = -(-shape[axis] // self.width)
        if self.is_blocked:
            return (*shape[:axis], blocks, *shape[axis + 1 :], self.width)
        return (*shape[:axis], *shape[axis + 1 :], blocks * self.width)

    def pack(self, array: NDArray[Any]) -> NDArray[Any]:
        axis, shape = self._channel_axis(array.shape), array.shape
        padding = np.zeros((*shape[:axis], -shape[axis] % self.width, *shape[axis + 1 :]), array.dtype)
        padded = np.concatenate([array, padding], axis)
        if not self.is_blocked:
            return np.moveaxis(padded, axis, -1)
        blocks = padded.reshape(*shape[:axis], padded.shape[axis] // self.width, self.width, *shape[axis + 1 :])
        return np.moveaxis(blocks, axis + 1, -1)

    def unpack(self, stored: NDArray[Any], shape: Shape) -> NDArray[Any]:
        axis = self._channel_axis(shape)
        channels = shape[axis] + -shape[axis] % self.width
        padded = np.moveaxis(stored, -1, axis + self.is_blocked).reshape(*shape[:axis], channels, *shape[axis + 1 :])
        return padded.take(range(shape[axis]), axis)

    def _channel_axis(self, shape: Shape) -> int:
        if len(shape) <= self.spatial:
            raise EngineError(f"A tensor of shape {list(shape)} has too few axes for its I/O format. Give it chw.")
        return len(shape) - self.spatial - 1


LAYOUTS = {
    **{f"CHW{width}": Layout(2, width, is_blocked=True) for width in (2, 4, 16, 32)},
    "CDHW32": Layout(3, 32, is_blocked=True),
    "HWC": Layout(2, 1, is_blocked=False),
    "HWC8": Layout(2, 8, is_blocked=False),
    "HWC16": Layout(2, 16, is_blocked=False),
    "DHWC": Layout(3, 1, is_blocked=False),
    "DHWC8": Layout(3, 8, is_blocked=False),
}
"""By the name of each TensorFormat that is neither linear nor the DLA's."""
