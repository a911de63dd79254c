"""Reading tensors from the formats that users have. Sizes are checked first, and nothing is unpickled."""

import ast
import base64
import io
import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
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

MAX_DOCUMENT_BYTES = 2 << 30
"""For JSON and protobuf files, which are parsed whole."""
Format = Literal["npy", "npz", "pb", "json", "raw"]
_NPY, _ZIP = b"\x93NUMPY", b"PK\x03\x04"
_SUFFIXES: dict[str, Format] = {".npy": "npy", ".npz": "npz", ".pb": "pb", ".json": "json"}
_LONGEST_HEADER = 10_000
_BLOCK = 16 << 20
_BAD_VALUES = (ValueError, TypeError, LookupError, AttributeError, SyntaxError, EOFError, OverflowError, RuntimeError)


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


def read_npy(path: Path) -> Array:
    with _reading(path, "a whole .npy file"), path.open("rb") as file:
        return _read_array(file, f"The sample {path}")


def read_npz(path: Path) -> Tensors:
    tensors = {}
    with _reading(path, "a whole .npz file"), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                raise TunerError(f"The sample {path} is a zip file but not NumPy's. Save it with numpy.savez.")
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as file:
                tensors[name] = _read_array(file, f"The tensor {name!r} in {path}")
    return tensors


def _read_array(file: IO[bytes], what: str) -> Array:
    """NumPy's own reader takes the memory before a size can be checked, and rejects the float8 files that it wrote."""
    start = file.read(8)
    if not start.startswith(_NPY):
        raise ValueError("it has no NumPy header (name a file of raw bytes .bin)")
    length = int.from_bytes(file.read(2 if start[6] == 1 else 4), "little")
    if length > _LONGEST_HEADER:
        raise ValueError("its header is too long")
    header = ast.literal_eval(file.read(length).decode("latin-1").strip())
    dtype = np.dtype("V1" if header["descr"] == "<f1" else header["descr"])
    if dtype.hasobject:
        raise TunerError(f"{what} holds pickled objects, which are never loaded. Save arrays of numbers or of str.")
    shape = tuple(map(int, header["shape"]))
    check_size(what, shape, dtype)
    array = np.empty(math.prod(shape), dtype)
    memory = bytes_of(array)
    for at in range(0, len(memory), _BLOCK):
        wanted = min(_BLOCK, len(memory) - at)
        if len(block := file.read(wanted)) < wanted:
            raise ValueError("it is cut short")
        memory[at : at + wanted] = block
    if file.read(1):
        raise ValueError("it goes on past its array")
    array = array.astype(dtype.newbyteorder("="), copy=False)
    return array.reshape(shape, order="F" if header["fortran_order"] else "C")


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
