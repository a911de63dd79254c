"""Descriptions of tensors that every part shares. Importing this does not load NumPy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from numpy.typing import NDArray

Tensors: TypeAlias = "dict[str, NDArray[Any]]"
Runner: TypeAlias = "Callable[[Mapping[str, NDArray[Any]]], Tensors]"
Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorSpec:
    """A declared input or output."""

    name: str
    dtype: str
    """NumPy's or ml_dtypes' name, such as float32 or bfloat16."""
    dims: tuple[int | str | None, ...] | None
    """A size, a symbol or None for each axis. None where even the rank is unknown."""
    is_shape: bool = False
    """The back end reads this input's values as a shape, so a profile bounds its values."""


@dataclass(frozen=True)
class Interface:
    """What a model takes and gives. Initialisers are not inputs."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


@dataclass(frozen=True)
class Bounds:
    """One input's shapes in an optimisation profile."""

    min: Shape
    opt: Shape
    max: Shape


Profile = dict[str, Bounds]
"""The bounds of each dynamic input or shape input."""
