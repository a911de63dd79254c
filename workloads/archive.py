"""Reads users' `.npz` files. Names, types and sizes are checked from the headers, before anything is inflated."""

import io
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from workloads.errors import WorkloadError
from workloads.files import unreadable
from workloads.memory import require_memory
from workloads.protocol import Array

MAX_ENTRIES = 2**29  # As float32 these fill 2 GiB, the most that one tensor holds.
_BYTES_AN_ENTRY = 48  # With the copies that checking and solving make.
_MAX_HEADER_BYTES = 2**14
# What NumPy writes. Python inflates the other methods in pieces of any size.
_COMPRESSIONS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class Archive:
    """Ask for the `shape` of every array that is needed first, and only then for their `numbers`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._shapes: dict[str, tuple[int, ...]] = {}
        try:
            if path.exists() and not path.is_file():  # An archive is read from its end, which a stream may not have.
                raise WorkloadError(f"{path} is not a regular file. Give an .npz file that numpy.savez has written.")
            with zipfile.ZipFile(path) as archive:
                self.names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        except OSError as error:
            raise unreadable(path, error) from None
        except zipfile.BadZipFile:
            raise WorkloadError(f"{path} is not an .npz file, or is cut short. Write it with numpy.savez.") from None

    def error(self, name: str, problem: str) -> WorkloadError:
        return WorkloadError(f"{self.path}, array {name!r}: {problem}")

    def shape(self, name: str, *axes: str) -> tuple[int, ...]:
        """Of a real array, which must have one dimension for each of the named axes."""
        with self._opened(name) as stream:
            header = io.BytesIO(stream.read(_MAX_HEADER_BYTES))
            is_first_version = np.lib.format.read_magic(header) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shape, _, dtype = read(header)
        if dtype.kind not in "biuf":
            raise self.error(name, f"its type is {dtype}. Store real numbers.")
        if not axes and math.prod(shape) == 1:
            shape = ()
        if len(shape) != len(axes) or min(shape, default=0) < 0:
            raise self.error(name, f"its shape is {list(shape)}, but it must be [{', '.join(axes)}].")
        if math.prod(shape) > MAX_ENTRIES:
            raise self.error(name, f"its shape is {list(shape)}, over the limit of {MAX_ENTRIES:,} entries.")
        self._shapes[name] = shape
        return shape

    def numbers(self, name: str) -> Array:
        """All finite."""
        entries = sum(map(math.prod, self._shapes.values()))
        require_memory(entries * _BYTES_AN_ENTRY, f"{self.path}, with {entries:,} numbers,", "Use a smaller instance.")
        with self._opened(name) as stream:
            array = np.lib.format.read_array(stream, allow_pickle=False).reshape(self._shapes[name])
        self.refuse_where(name, array, ~np.isfinite(array), "Every entry must be finite.")
        return array

    def refuse_where(self, name: str, array: Array, wrong: Array, rule: str) -> None:
        if wrong.any():
            place = np.unravel_index(wrong.argmax(), wrong.shape)
            entry = f"entry {[int(index) for index in place]}" if place else "it"
            raise self.error(name, f"{entry} is {array[place]}. {rule}")

    @contextmanager
    def _opened(self, name: str) -> Iterator[IO[bytes]]:
        if name not in self.names:
            raise self.error(name, f"it is missing. The file holds: {', '.join(map(repr, self.names)) or 'nothing'}.")
        try:
            with zipfile.ZipFile(self.path) as archive:
                if archive.getinfo(f"{name}.npy").compress_type not in _COMPRESSIONS:
                    raise ValueError("NumPy does not use its compression method")
                with archive.open(f"{name}.npy") as stream:
                    yield stream
        except (OSError, ValueError, EOFError, RuntimeError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise self.error(name, f"it cannot be read ({error}). Store plain numbers with numpy.savez.") from None
