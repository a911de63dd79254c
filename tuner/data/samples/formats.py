"""Reading tensors from the formats that users have. Sizes are checked first, and nothing is unpickled."""

import ast
import base64
import io
import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import TensorProto, helper, numpy_helper

from tuner.core.errors import TunerError
from tuner.core.files import read_text
from tuner.core.tensors import Shape, Tensors
from tuner.data.elements import Array, DType, bits, bytes_of, check_size
from tuner.graph.model import LFS_POINTER

MAX_NPZ_ARRAYS = 10_000
MAX_DOCUMENT_BYTES = 2 << 30
"""For JSON and protobuf files, which are parsed whole."""
Format = Literal["npy", "npz", "pb", "json", "raw"]
_NPY, _ZIP = b"\x93NUMPY", b"PK\x03\x04"
_SUFFIXES: dict[str, Format] = {".npy": "npy", ".npz": "npz", ".pb": "pb", ".json": "json"}
_MAX_HEADER_BYTES = 10_000
_BLOCK = 16 << 20
_BAD_VALUES = (ValueError, TypeError, LookupError, AttributeError, SyntaxError, EOFError, OverflowError, RuntimeError)


@dataclass(frozen=True)
class Stored:
    """A tensor of which only the header has been read."""

    shape: Shape
    dtype: DType
    read: Callable[[], Array]

    @classmethod
    def of(cls, array: Array) -> "Stored":
        return cls(array.shape, array.dtype, lambda: array)


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TunerError(f"Cannot read the sample {path}: {error.strerror or error}. Check the file.") from None
    except MemoryError:
        raise TunerError(f"The sample {path} does not fit in memory. Use a smaller one.") from None
    except (*_BAD_VALUES, DecodeError, zipfile.BadZipFile, zlib.error) as error:
        raise TunerError(f"The sample {path} is not {kind}: {str(error)[:200]}. Save it again.") from None


def format_of(path: Path) -> Format:
    with _reading(path, "a file"), path.open("rb") as file:
        start = file.read(len(LFS_POINTER))
    if start == LFS_POINTER:
        raise TunerError(f"The sample {path} is a Git LFS pointer. Fetch the real file with `git lfs pull`.")
    if start.startswith(_NPY):
        return "npy"
    if start.startswith(_ZIP) and zipfile.is_zipfile(path):
        return "npz"
    return _SUFFIXES.get(path.suffix.lower(), "raw")


def check_limits(path: Path) -> None:
    """Refuse what its size or its headers rule out, whatever the model."""
    kind = format_of(path)
    if kind == "npy":
        open_npy(path)
    elif kind == "npz":
        open_npz(path)
    elif kind == "raw":
        check_size(f"The sample {path}", (path.stat().st_size,), np.dtype(np.uint8))
    else:
        _check_document(path)


def open_npy(path: Path) -> Stored:
    with _reading(path, "a whole .npy file"), path.open("rb") as file:
        return _stored(file, f"The sample {path}", path.stat().st_size, partial(_read_npy, path))


def _read_npy(path: Path) -> Array:
    with _reading(path, "a whole .npy file"), path.open("rb") as file:
        return _read_array(file, f"The sample {path}")


def open_npz(path: Path) -> dict[str, Stored]:
    """Nothing but the headers is inflated until a tensor is read."""
    tensors = {}
    with _reading(path, "a whole .npz file"), zipfile.ZipFile(path) as archive:
        if len(archive.infolist()) > MAX_NPZ_ARRAYS:
            raise TunerError(f"The sample {path} is over the limit of {MAX_NPZ_ARRAYS:,} arrays. Save one a sample.")
        for member in archive.infolist():
            # Python inflates the other methods without a bound on what one read gives.
            is_numpys = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if not (is_numpys and member.filename.endswith(".npy")):
                raise TunerError(f"The sample {path} is a zip file but not NumPy's. Save it with numpy.savez.")
            name = member.filename.removesuffix(".npy")
            what = f"The tensor {name!r} in {path}"
            with archive.open(member) as file:
                tensors[name] = _stored(file, what, member.file_size, partial(_read_member, path, member, what))
    return tensors


def _read_member(path: Path, member: zipfile.ZipInfo, what: str) -> Array:
    with _reading(path, "a whole .npz file"), zipfile.ZipFile(path) as archive, archive.open(member) as file:
        return _read_array(file, what)


def _stored(file: IO[bytes], what: str, file_size: int, read: Callable[[], Array]) -> Stored:
    shape, dtype, _ = _read_header(file, what)
    excess = file_size - file.tell() - math.prod(shape) * dtype.itemsize
    if excess > 0:
        raise ValueError("it goes on past its array")
    if excess < 0:
        raise ValueError("it is cut short")
    return Stored(shape, dtype.newbyteorder("="), read)


def _read_header(file: IO[bytes], what: str) -> tuple[Shape, DType, bool]:
    """NumPy's own reader takes the memory before a size can be checked, and rejects the float8 files that it wrote."""
    start = file.read(8)
    if not start.startswith(_NPY):
        raise ValueError("it has no NumPy header (name a file of raw bytes .bin)")
    length = int.from_bytes(file.read(2 if start[6] == 1 else 4), "little")
    if length > _MAX_HEADER_BYTES:
        raise ValueError("its header is too long")
    header = ast.literal_eval(file.read(length).decode("latin-1").strip())
    dtype = np.dtype("V1" if header["descr"] == "<f1" else header["descr"])
    if dtype.hasobject:
        raise TunerError(f"{what} holds pickled objects, which are never loaded. Save arrays of numbers or of str.")
    shape = tuple(map(int, header["shape"]))
    check_size(what, shape, dtype)
    return shape, dtype, bool(header["fortran_order"])


def _read_array(file: IO[bytes], what: str) -> Array:
    shape, dtype, is_fortran = _read_header(file, what)
    array = np.empty(math.prod(shape), dtype)
    memory = bytes_of(array)
    for at in range(0, len(memory), _BLOCK):
        wanted = min(_BLOCK, len(memory) - at)
        block = file.read(wanted)
        if len(block) < wanted:
            raise ValueError("it is cut short")
        memory[at : at + wanted] = block
    if file.read(1):
        raise ValueError("it goes on past its array")
    array = array.astype(dtype.newbyteorder("="), copy=False)
    return array.reshape(shape, order="F" if is_fortran else "C")


def read_pb(path: Path) -> tuple[str, Array]:
    """An ONNX TensorProto's name, which may be empty, and its values."""
    with _reading(path, "an ONNX TensorProto"):
        _check_document(path)
        tensor = TensorProto.FromString(path.read_bytes())
        if tensor.data_location == TensorProto.EXTERNAL:
            raise ValueError("its values are in another file")
        if tensor.data_type not in helper.get_all_tensor_dtypes():
            raise ValueError("it has no element type")
        check_size(f"The sample {path}", tuple(tensor.dims), helper.tensor_dtype_to_np_dtype(tensor.data_type))
        return str(tensor.name), numpy_helper.to_array(tensor)


def raw_size(shape: Shape, dtype: DType) -> int:
    return -(-math.prod(shape) * bits(dtype) // 8)


def read_raw(path: Path, shape: Shape, dtype: DType) -> Array:
    """Headerless bytes, which must fill the shape exactly."""
    check_size(f"The sample {path}", shape, dtype)
    with _reading(path, f"raw {dtype.name} data"):
        if bits(dtype) < 8:
            kind = helper.np_dtype_to_tensor_dtype(dtype)
            return numpy_helper.to_array(TensorProto(dims=shape, data_type=kind, raw_data=path.read_bytes()))
        if dtype == np.bool_:
            flags: Array = np.fromfile(path, np.uint8).astype(bool)
            return flags.reshape(shape)
        return np.fromfile(path, np.uint8).view(dtype).reshape(shape)


def read_json(path: Path) -> Iterator[Tensors]:
    """Each iteration that Polygraphy saved. Its own decoder is not used, since that unpickles PyTorch tensors."""
    with _reading(path, "Polygraphy's JSON"):
        _check_document(path)
        iterations = _iterations(json.loads(read_text(path, "sample", MAX_DOCUMENT_BYTES)))
        if not iterations:
            raise ValueError("it holds no iterations")
        for iteration in iterations:
            yield {name: _json_array(value, f"The tensor {name!r} in {path}") for name, value in iteration.items()}


def _iterations(document: Any) -> list[dict[str, Any]]:
    if isinstance(document, dict) and isinstance(document.get("lst"), list):
        runners = dict(document["lst"])
        # With several runners, the one to trust is not the one under test.
        trusted = [name for name in runners if name.startswith("onnxrt")] or list(runners)
        if len(trusted) != 1:
            raise ValueError(f"it has the outputs of {len(runners)} runners, where one is needed")
        return [iteration["outputs"] for iteration in runners[trusted[0]]]
    iterations = document if isinstance(document, list) else [document]
    if not all(isinstance(iteration, dict) for iteration in iterations):
        raise ValueError("it is not what --save-inputs or --save-outputs writes")
    return [item["outputs"] if "runner_name" in item and "runtime" in item else item for item in iterations]


def _json_array(value: Any, what: str) -> Array:
    value = value.get("values", value) if isinstance(value, dict) else value
    if isinstance(value, dict) and "tensor" in value:
        raise TunerError(f"{what} is a pickled PyTorch tensor, which is never loaded. Save NumPy arrays.")
    if not isinstance(value, dict) or not isinstance(value.get("array"), str):
        raise TunerError(f"{what} is not an array as Polygraphy saves it. Use Polygraphy's save_json, or numpy.savez.")
    return _read_array(io.BytesIO(base64.b64decode(value["array"], validate=True)), what)


def _check_document(path: Path) -> None:
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise TunerError(f"The sample {path} is over the limit of {MAX_DOCUMENT_BYTES >> 30} GiB. Use .npz files.")
