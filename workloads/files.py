"""Reads users' instance files: lines of fields, and archives of arrays."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import webencodings

from workloads.errors import WorkloadError
from workloads.protocol import Array

_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
# A spreadsheet's error, such as #DIV/0!, stands for a lost number and is no comment.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*|^\s*%.*")
_SHOWN_CHARACTERS = 60


class Line(NamedTuple):
    """A line of a text file, without its comment."""

    path: Path
    number: int
    text: str
    fields: list[str]

    def error(self, problem: str) -> WorkloadError:
        shown = self.text if len(self.text) <= _SHOWN_CHARACTERS else self.text[:_SHOWN_CHARACTERS] + "..."
        return WorkloadError(f"{self.path}, line {self.number} ({shown!r}): {problem}")


def read_lines(path: Path) -> Iterator[Line]:
    """The lines that hold anything, split at blanks, commas or semicolons."""
    for number, raw in enumerate(re.split(r"\r\n|\r|\n", read_text(path)), 1):
        text = _COMMENT.sub("", raw).strip()
        fields = [field.strip('"') for field in _SEPARATOR.split(text)]
        while fields and not fields[-1]:  # Spreadsheets fill short rows with empty cells.
            fields.pop()
        if fields:
            yield Line(path, number, text, fields)


def read_text(path: Path) -> str:
    try:
        # Only comments can hold other encodings' letters, so replacing them loses nothing.
        text: str = webencodings.decode(path.read_bytes(), "utf-8", errors="replace")[0]
    except OSError as error:
        raise _unreadable(path, error) from None
    if "\0" in text:
        raise WorkloadError(f"{path} is not a text file. Save it as plain UTF-8 text.")
    return text


def _unreadable(path: Path, error: OSError) -> WorkloadError:
    return WorkloadError(f"Cannot read {path}: {error.strerror or error}. Check the path.")


class Archive:
    """An `.npz` file whose arrays are checked as they are taken."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                self.names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        except OSError as error:
            raise _unreadable(path, error) from None
        except zipfile.BadZipFile:
            raise WorkloadError(f"{path} is not an .npz file, or is cut short. Write it with numpy.savez.") from None

    def error(self, name: str, problem: str) -> WorkloadError:
        return WorkloadError(f"{self.path}, array {name!r}: {problem}")

    def numbers(self, name: str, *axes: str) -> Array:
        """A finite real array with one dimension for each of the named axes."""
        array = self._read(name)
        if array.dtype.kind not in "biuf":
            raise self.error(name, f"its type is {array.dtype}. Store real numbers.")
        if not axes and array.size == 1:
            array = array.reshape(())
        if array.ndim != len(axes):
            raise self.error(name, f"its shape is {list(array.shape)}, but it must be [{', '.join(axes)}].")
        self.refuse_where(name, array, ~np.isfinite(array), "Every entry must be finite.")
        return array

    def refuse_where(self, name: str, array: Array, wrong: Array, rule: str) -> None:
        if wrong.any():
            place = np.unravel_index(wrong.argmax(), wrong.shape)
            entry = f"entry {[int(index) for index in place]}" if place else "it"
            raise self.error(name, f"{entry} is {array[place]}. {rule}")

    def _read(self, name: str) -> Array:
        if name not in self.names:
            raise self.error(name, f"it is missing. The file holds: {', '.join(map(repr, self.names)) or 'nothing'}.")
        try:
            with zipfile.ZipFile(self.path) as archive, archive.open(f"{name}.npy") as stream:
                return np.lib.format.read_array(stream, allow_pickle=False)
        except (OSError, ValueError, EOFError, RuntimeError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise self.error(name, f"it cannot be read ({error}). Store plain numbers with numpy.savez.") from None
