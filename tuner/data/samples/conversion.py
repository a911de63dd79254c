"""Checking a user's tensor against the model's declaration of it."""

import math
from pathlib import Path

import numpy as np

from tuner.core.errors import TunerError
from tuner.core.shapes import allows, example_flag, format_dims, format_shape, is_dynamic
from tuner.core.tensors import Shape, TensorSpec
from tuner.data.elements import Array, DType, bits, dtype_named, family, is_extension
from tuner.data.samples import formats
from tuner.data.samples.formats import Stored

_WIDER = {"float32": "float64", "int32": "int64", "float16": "float32", "bfloat16": "float32"}


def check_input(spec: TensorSpec, tensor: Stored, path: Path) -> Shape:
    """The shape that it will have. Only a conversion that cannot hide a mistake is allowed."""
    shape = decoded_shape(spec, tensor)
    found, dtype = _decoded_type(spec, tensor.dtype), dtype_named(spec.dtype)
    if not allows(spec, shape):
        raise TunerError(
            f"{path} gives the input {spec.name!r} the shape {format_shape(shape)}, but the model takes "
            f"{format_dims(spec)}. Save it in that shape."
        )
    families = {family(found), family(dtype)}
    are_whole_numbers = families <= {"integer", "bool"}
    cannot_be_saved = families == {"float"} and is_extension(dtype)
    if found == dtype or are_whole_numbers or cannot_be_saved:
        return shape
    raise _wrong_type(spec, found, path, "input")


def fit_input(spec: TensorSpec, array: Array, path: Path) -> tuple[Array, str | None]:
    """An array that has passed `check_input`, in the input's own type, and the conversion that this took."""
    array, dtype = decode(spec, array, path), dtype_named(spec.dtype)
    if array.dtype == dtype:
        return array, None
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if family(dtype) == "float":
        is_kept = np.isfinite(converted) == np.isfinite(array)
    else:
        is_kept = converted == array
    if not is_kept.all():
        raise TunerError(f"{path} holds values that the {spec.dtype} input {spec.name!r} cannot take. Check them.")
    return converted, f"converted from {array.dtype.name} to {spec.dtype}"


def check_reference_type(spec: TensorSpec, tensor: Stored, path: Path) -> None:
    """A reference keeps its own type, which may be more precise than the output's."""
    dtype = _decoded_type(spec, tensor.dtype)
    wanted, found = family(dtype_named(spec.dtype)), family(dtype)
    is_bit_pattern = (wanted, found) == ("float", "integer") and is_extension(dtype_named(spec.dtype))
    are_comparable = wanted == found or {wanted, found} <= {"bool", "integer", "float"}
    if is_bit_pattern or not are_comparable:
        raise _wrong_type(spec, dtype, path, "output")


def decoded_shape(spec: TensorSpec, tensor: Stored) -> Shape:
    # numpy.ascontiguousarray, which many tools call, gives a scalar one axis.
    if spec.dims == () and tensor.shape == (1,):
        return ()
    return tensor.shape


def _decoded_type(spec: TensorSpec, found: DType) -> DType:
    dtype = dtype_named(spec.dtype)
    # NumPy saves the types that it does not know as anonymous bytes.
    is_anonymous = family(found) == "other" and is_extension(dtype) and found.itemsize == dtype.itemsize
    if is_anonymous or family(found) == family(dtype) == "text":
        return dtype
    return found


def decode(spec: TensorSpec, array: Array, path: Path) -> Array:
    array = array.reshape(decoded_shape(spec, Stored.of(array)))
    dtype = _decoded_type(spec, array.dtype)
    if family(dtype) != "text":
        return array.view(dtype)
    try:
        if array.dtype.kind == "S":
            array = np.char.decode(array, "utf-8")
        return np.asarray(array, dtype=object)
    except UnicodeDecodeError:
        raise TunerError(f"{path} holds text for {spec.name!r} that is not UTF-8. Save it as str.") from None


def _wrong_type(spec: TensorSpec, found: DType, path: Path, role: str) -> TunerError:
    wanted = "str" if spec.dtype == "object" else spec.dtype
    return TunerError(
        f"{path} holds {found.name} for the {role} {spec.name!r}, which is {wanted}. "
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
    if spec.dims is None:
        return None
    fixed = [dim for dim in spec.dims if isinstance(dim, int)]
    if len(spec.dims) - len(fixed) > 1:
        return None
    open_size = count // max(1, math.prod(fixed))
    return tuple(dim if isinstance(dim, int) else open_size for dim in spec.dims)
