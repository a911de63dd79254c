"""Checking a user's tensor against the model's declaration of it."""

import math
from pathlib import Path

import numpy as np

from tuner.core.errors import TunerError
from tuner.core.shapes import allows, example_flag, format_dims, format_shape, is_dynamic
from tuner.core.tensors import Shape, TensorSpec
from tuner.data.elements import Array, bits, dtype_named, family, is_extension
from tuner.data.samples import formats

_WIDER = {"float32": "float64", "int32": "int64", "float16": "float32", "bfloat16": "float32"}


def fit_input(spec: TensorSpec, array: Array, path: Path, notes: list[str]) -> Array:
    """The array in the input's own type. Only a conversion that cannot hide a mistake is made."""
    array = _decode(spec, array, path)
    if not allows(spec, array.shape):
        raise TunerError(
            f"{path} gives the input {spec.name!r} the shape {format_shape(array.shape)}, but the model takes "
            f"{format_dims(spec)}. Save it in that shape."
        )
    dtype = dtype_named(spec.dtype)
    if array.dtype == dtype:
        return array
    families = {family(array.dtype), family(dtype)}
    if families <= {"integer", "bool"} or (families == {"float"} and is_extension(dtype)):
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        is_kept = np.isfinite(converted) == np.isfinite(array) if families == {"float"} else converted == array
        if is_kept.all():
            notes.append(f"The samples of {spec.name!r} are converted from {array.dtype.name} to {spec.dtype}.")
            return converted
        raise TunerError(f"{path} holds values that the {spec.dtype} input {spec.name!r} cannot take. Check them.")
    raise _wrong_type(spec, array, path, "input")


def fit_reference(spec: TensorSpec, array: Array, path: Path) -> Array:
    """A reference keeps its own type, which may be more precise than the output's."""
    array = _decode(spec, array, path)
    wanted, found = family(dtype_named(spec.dtype)), family(array.dtype)
    is_bit_pattern = (wanted, found) == ("float", "integer") and is_extension(dtype_named(spec.dtype))
    if is_bit_pattern or (wanted != found and not {wanted, found} <= {"bool", "integer", "float"}):
        raise _wrong_type(spec, array, path, "output")
    return array


def _decode(spec: TensorSpec, array: Array, path: Path) -> Array:
    dtype = dtype_named(spec.dtype)
    if spec.dims == () and array.shape == (1,):
        # numpy.ascontiguousarray, which many tools call, gives a scalar one axis.
        array = array.reshape(())
    if family(array.dtype) == "other" and is_extension(dtype) and array.dtype.itemsize == dtype.itemsize:
        # NumPy saves the types that it does not know as anonymous bytes.
        return array.view(dtype)
    if family(array.dtype) == family(dtype) == "text":
        try:
            return np.asarray(np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array, dtype=object)
        except UnicodeDecodeError:
            raise TunerError(f"{path} holds text for {spec.name!r} that is not UTF-8. Save it as str.") from None
    return array


def _wrong_type(spec: TensorSpec, array: Array, path: Path, role: str) -> TunerError:
    wanted = "str" if spec.dtype == "object" else spec.dtype
    return TunerError(
        f"{path} holds {array.dtype.name} for the {role} {spec.name!r}, which is {wanted}. "
        f"Convert it with .astype({wanted!r}) and save it again."
    )


def raw_count(spec: TensorSpec, path: Path) -> int:
    """How many whole elements a raw file holds."""
    return path.stat().st_size * 8 // bits(dtype_named(spec.dtype))


def fits_raw(spec: TensorSpec, path: Path, shape: Shape) -> bool:
    return path.stat().st_size == formats.raw_size(shape, dtype_named(spec.dtype))


def read_raw_tensor(spec: TensorSpec, path: Path, shape: Shape, role: str) -> Array:
    dtype = dtype_named(spec.dtype)
    if family(dtype) == "text":
        raise TunerError(f"The {role} {spec.name!r} holds text, which has no raw form. Save {path} as .npy or .pb.")
    if fits_raw(spec, path, shape):
        return formats.read_raw(path, shape, dtype)
    size, wanted = path.stat().st_size, formats.raw_size(shape, dtype)
    if size == 2 * wanted and spec.dtype in _WIDER:
        fix = f"That is twice the size: if it holds {_WIDER[spec.dtype]}, convert it with .astype({spec.dtype!r})."
    else:
        fix = f"Write raw bytes with array.astype({spec.dtype!r}).tofile(path), or use numpy.save."
    if role == "input" and is_dynamic(spec):
        fix += f" For another shape, give it as in {example_flag('--shapes', [spec], {spec.name: shape})}."
    raise TunerError(
        f"{path} has {size:,} bytes, but the {role} {spec.name!r} is {format_shape(shape)} {spec.dtype}, "
        f"which takes {wanted:,}. {fix}"
    )


def shape_for_count(spec: TensorSpec, count: int) -> Shape | None:
    """The shape that holds this many elements, where the model leaves just one dimension open."""
    fixed = [dim for dim in spec.dims or () if isinstance(dim, int)]
    if spec.dims is None or len(spec.dims) - len(fixed) > 1:
        return None
    return tuple(dim if isinstance(dim, int) else count // (math.prod(fixed) or 1) for dim in spec.dims)
