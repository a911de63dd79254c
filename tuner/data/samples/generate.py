"""Seeded inputs that the model can run: indices within their tables, counts above zero, masks that hide nothing."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tuner.core.shapes import Shapes, static_shape
from tuner.core.tensors import Shape, Tensors, TensorSpec
from tuner.data.elements import Array, DType, bits, check_size, dtype_named, family
from tuner.graph.model import read_model
from tuner.graph.uses import Use, integer_uses

_LARGEST_PLAIN_INTEGER = 127
_LENGTH = re.compile(r"(^|[^a-z])(seq)?len(gth)?s?($|[^a-z])")


def check_sizes(inputs: Sequence[TensorSpec], shapes: Shapes) -> None:
    for spec in inputs:
        check_size(f"The input {spec.name!r}", _shape(spec, shapes), dtype_named(spec.dtype))


def _shape(spec: TensorSpec, shapes: Shapes) -> Shape:
    fixed = static_shape(spec)
    if fixed is not None:
        return fixed
    return (len(shapes[spec.name]),) if spec.is_shape else shapes[spec.name]


class Generator:
    """Draws samples for one model."""

    def __init__(self, model: Path, inputs: Sequence[TensorSpec], seed: int) -> None:
        self._inputs = inputs
        self._random = np.random.default_rng(seed)
        has_integers = any(family(dtype_named(spec.dtype)) == "integer" for spec in inputs)
        self._uses = integer_uses(read_model(model).graph, inputs) if has_integers else {}

    def sample(self, shapes: Shapes) -> Tensors:
        """`shapes` covers the dynamic inputs."""
        sizes = {spec.name: _shape(spec, shapes) for spec in self._inputs}
        sample = {}
        for spec in self._inputs:
            dtype = dtype_named(spec.dtype)
            values = np.reshape(shapes[spec.name], sizes[spec.name]) if spec.is_shape else self._values(spec, sizes)
            sample[spec.name] = np.asarray(values).astype(dtype, copy=False)
        return sample

    def _values(self, spec: TensorSpec, sizes: Shapes) -> Array:
        dtype, shape, name = dtype_named(spec.dtype), sizes[spec.name], spec.name.lower()
        kind = family(dtype)
        if kind == "text":
            return np.asarray(self._random.integers(0, 10, shape)).astype(str)
        if re.search(r"mask(?!ed)", name):
            # PyTorch's padding masks mark what to leave out, where all others mark what to keep.
            return np.full(shape, not (kind == "bool" and "padding_mask" in name), dtype)
        if kind == "bool":
            flags = np.asarray(self._random.integers(0, 2, shape, dtype=bool))
            flags.reshape(-1)[:1] = True
            return flags
        if kind == "integer":
            if len(shape) <= 1 and _LENGTH.search(name):
                return np.full(shape, min(self._sequence_length(sizes), _span(dtype)[1]))
            low, high = _integer_range(dtype, self._uses[spec.name], sizes)
            drawn = dtype if dtype.kind in "iu" else np.dtype(np.int8)
            return np.asarray(self._random.integers(low, high, shape, dtype=drawn, endpoint=True))
        values = np.asarray(self._random.random(shape, dtype=np.float32))
        # This type holds only powers of two.
        if dtype.name != "float8_e8m0fnu":
            values *= 2
            values -= 1
        return values

    def _sequence_length(self, sizes: Shapes) -> int:
        """The shortest of the open axes after the first, which is a valid length for any of them."""
        lengths = [
            size
            for spec in self._inputs
            for dim, size in zip((spec.dims or ())[1:], sizes[spec.name][1:], strict=False)
            if not isinstance(dim, int)
        ]
        return max(1, min(lengths, default=1))


def _span(dtype: DType) -> tuple[int, int]:
    count = 1 << bits(dtype)
    return (0, count - 1) if dtype.name.startswith("u") else (-count // 2, count // 2 - 1)


def _integer_range(dtype: DType, use: Use, sizes: Shapes) -> tuple[int, int]:
    least, most = _span(dtype)
    limits = [sizes[name][axis] for name, axis in use.indexed if -len(sizes[name]) <= axis < len(sizes[name])]
    limits += [] if use.limit is None else [use.limit]
    limits += [2] if use.opaque and (dtype.itemsize > 1 or limits) else []
    if not limits and dtype.itemsize == 1 and not use.positive:
        return least, most
    high = max(0, min(most, min(limits, default=_LARGEST_PLAIN_INTEGER + 1) - 1))
    return min(int(use.positive), high), high
