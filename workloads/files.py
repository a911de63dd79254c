"""Reads users' text files as lines of fields."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from routes.text import decode
from workloads.errors import WorkloadError

MAX_FILE_BYTES = 2**30
# A pipe shows its size only by being read, and what has been read must be held.
MAX_STREAM_BYTES = 2**27
_CHUNK_BYTES = 2**20
_LINE = re.compile(r"([^\r\n]*)(?:\r\n|\r|\n|$)")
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
    for number, match in enumerate(_LINE.finditer(read_text(path)), 1):
        text = _COMMENT.sub("", match[1]).strip()
        fields = [field.strip('"') for field in _SEPARATOR.split(text)]
        while fields and not fields[-1]:  # Spreadsheets fill short rows with empty cells.
            fields.pop()
        if fields:
            yield Line(path, number, text, fields)


def read_text(path: Path) -> str:
    pieces: list[str] = []
    try:
        with path.open("rb") as opened:
            file = _within_limit(path, opened)
            chunks = iter(lambda: file.read(_CHUNK_BYTES), b"")
            # Only comments can hold other encodings' letters, so replacing them loses nothing.
            for piece in decode(chunks, errors="replace"):
                if "\0" in piece:
                    raise WorkloadError(f"{path} is not a text file. Save it as plain UTF-8 text.")
                pieces.append(piece)
    except OSError as error:
        raise unreadable(path, error) from None
    return "".join(pieces)


def unreadable(path: Path, error: OSError) -> WorkloadError:
    return WorkloadError(f"Cannot read {path}: {error.strerror or error}. Check the path.")


def _within_limit(path: Path, file: BinaryIO) -> BinaryIO:
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise WorkloadError(
            f"{path} has {size:,} bytes, over the limit of {MAX_FILE_BYTES:,} for text. "
            "Check the path, or give a large graph as an .npz file."
        )
    if size and path.is_file():
        return file
    data = file.read(MAX_STREAM_BYTES + 1)
    if len(data) > MAX_STREAM_BYTES:
        raise WorkloadError(f"{path} runs past the limit of {MAX_STREAM_BYTES:,} bytes for a stream. Give a file.")
    return io.BytesIO(data)
