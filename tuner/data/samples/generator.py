"""Seeded inputs that the model can run: indices within their tables, counts above zero, masks that hide nothing."""

import math
import re
from collections.abc import Sequence

import numpy as np

from tuner.core.shapes import Shapes, static_shape
from tuner.core.tensors import Shape, Tensors, TensorSpec
from tuner.data.elements import Array, DType, bits, dtype_named, family
from tuner.data.samples.skeleton import Sizes, Skeleton
from tuner.graph.uses import Use

_LARGEST_PLAIN_INTEGER = 127
"""Fits every integer type of 8 bits or more."""
_LARGEST_BOX = 8
"""Lies within even a small feature map."""
_MASK = re.compile(r"mask(?!ed)")
_LENGTH = re.compile(r"(^|[^a-z])(seq)?len(gth)?s?($|[^a-z])")


def tensor_shapes(inputs: Sequence[TensorSpec], shapes: Shapes) -> Shapes:
    """Every input's own shape. `shapes` covers the dynamic inputs, and gives a shape input's values."""
    return {spec.name: _shape(spec, shapes) for spec in inputs}


def _shape(spec: TensorSpec, shapes: Shapes) -> Shape:
    fixed = static_shape(spec)
    if fixed is not None:
        return fixed
    if spec.is_shape:
        return (len(shapes[spec.name]),)
    return shapes[spec.name]


class Generator:
    """Draws samples for one model. A cautious one gives the least value to integers whose range is unknown."""

    def __init__(self, skeleton: Skeleton, inputs: Sequence[TensorSpec], seed: int, is_cautious: bool) -> None:
        self._skeleton, self._inputs, self._is_cautious = skeleton, inputs, is_cautious
        self._random = np.random.default_rng(seed)

    def sample(self, shapes: Shapes, like: "Tensors | None" = None) -> Tensors:
        """The values of `like`, a real sample, are cut or repeated to fit wherever they stay valid."""
        sizes = tensor_shapes(self._inputs, shapes)
        uses = self._skeleton.uses(self._inputs)
        tables: Sizes = {}
        if any(use.indexed for use in uses.values()):
            tables = self._skeleton.sizes(sizes)
        sample = {}
        for spec in self._inputs:
            use, shape = uses.get(spec.name, Use()), sizes[spec.name]
            if spec.is_shape:
                values = np.reshape(shapes[spec.name], shape)
            elif like is not None and self._stays_valid(spec, like[spec.name], use, tables):
                values = like[spec.name]
                for axis, size in enumerate(shape):
                    values = np.take(values, np.arange(size), axis, mode="wrap")
            else:
                values = self._values(spec, sizes, use, tables)
            sample[spec.name] = np.asarray(values).astype(dtype_named(spec.dtype), copy=False)
        return sample

    def _stays_valid(self, spec: TensorSpec, real: Array, use: Use, tables: Sizes) -> bool:
        name = spec.name.lower()
        if not real.size or _MASK.search(name):
            return False
        if family(real.dtype) != "integer":
            return True
        if use.positive or use.distinct or _is_length(spec, real.shape) or self._is_cautious:
            return False
        return all(real.max() < size for size in _lengths(use, tables) if size)

    def _values(self, spec: TensorSpec, sizes: Shapes, use: Use, tables: Sizes) -> Array:
        dtype, shape, name = dtype_named(spec.dtype), sizes[spec.name], spec.name.lower()
        kind = family(dtype)
        if kind == "text":
            return np.asarray(self._random.integers(0, 10, shape)).astype(str)
        if _MASK.search(name):
            # PyTorch's padding masks mark what to leave out, where all others mark what to keep.
            marks_padding = kind == "bool" and "padding_mask" in name
            return np.full(shape, not marks_padding, dtype)
        if kind == "bool":
            flags = np.asarray(self._random.integers(0, 2, shape, dtype=bool))
            flags.reshape(-1)[:1] = True
            return flags
        if kind != "integer":
            return self._floats(dtype, shape)
        if _is_length(spec, shape) and not self._is_cautious:
            _, most = _span(dtype)
            return np.full(shape, min(self._sequence_length(sizes), most))
        return self._integers(dtype, shape, use, tables)

    def _integers(self, dtype: DType, shape: Shape, use: Use, tables: Sizes) -> Array:
        low, high = _integer_range(dtype, use, tables, self._is_cautious)
        count = high + 1 - low
        if use.distinct and math.prod(shape) <= count:
            return np.asarray(low + self._random.choice(count, shape, replace=False))
        # NumPy cannot draw the types of four bits.
        drawn = dtype if dtype.kind in "iu" else np.dtype(np.int8)
        return np.asarray(self._random.integers(low, high, shape, dtype=drawn, endpoint=True))

    def _floats(self, dtype: DType, shape: Shape) -> Array:
        values = np.asarray(self._random.random(shape, dtype=np.float32))
        if shape[-1:] == (4,) and self._skeleton.has_operator("RoiAlign"):
            # These may be boxes, which must not end before they start.
            return np.sort(values * _LARGEST_BOX)
        # This type holds only powers of two.
        if dtype.name != "float8_e8m0fnu":
            values *= 2
            values -= 1
        return values

    def _sequence_length(self, sizes: Shapes) -> int:
        """The shortest of the open axes after the first, which is a valid length for any of them."""
        lengths = []
        for spec in self._inputs:
            dims = spec.dims or ()
            for dim, size in zip(dims[1:], sizes[spec.name][1:], strict=False):
                if not isinstance(dim, int):
                    lengths.append(size)
        return max(1, min(lengths, default=1))


def _is_length(spec: TensorSpec, shape: Shape) -> bool:
    return len(shape) <= 1 and bool(_LENGTH.search(spec.name.lower()))


def _span(dtype: DType) -> tuple[int, int]:
    count = 1 << bits(dtype)
    if dtype.name.startswith("u"):
        return 0, count - 1
    return -count // 2, count // 2 - 1


def _lengths(use: Use, tables: Sizes) -> list[int | None]:
    """Of the axes that it indexes. None where the graph hides one."""
    lengths: list[int | None] = []
    for name, axis in use.indexed:
        dims = tables.get(name)
        if dims is None:
            lengths.append(None)
        elif -len(dims) <= axis < len(dims):
            lengths.append(dims[axis])
    return lengths


def _integer_range(dtype: DType, use: Use, tables: Sizes, is_cautious: bool) -> tuple[int, int]:
    least, most = _span(dtype)
    # A table of unknown size is taken to have two rows, or with caution just one where 0 is a valid value.
    unknown_size = 2
    if is_cautious and not use.positive:
        unknown_size = 1
    sizes = [unknown_size if size is None else size for size in _lengths(use, tables)]
    is_byte = dtype.itemsize == 1
    # Bytes that index nothing known are more likely to be pixels than indices.
    may_index_more = use.opaque and (bool(sizes) or not is_byte)
    if may_index_more or (is_cautious and not sizes):
        sizes.append(unknown_size)
    if is_byte and not sizes and not use.positive:
        return least, most
    smallest_table = min(sizes, default=_LARGEST_PLAIN_INTEGER + 1)
    high = max(0, min(most, smallest_table - 1))
    return min(int(use.positive), high), high
