"""A worker's copies of files, named by content. They travel in chunks, so that no process holds a whole model."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.files import sha256
from tuner.core.plain import to_json
from tuner.execution.protocol import FileSet

CHUNK_BYTES = 16 << 20


def copy_of(files: FileSet, folder: Path, path: str | None = None) -> Path:
    name = hashlib.sha256(to_json(sorted(files.hashes.items())).encode()).hexdigest()[:32]
    return folder / name / os.path.relpath(path or files.folder, files.folder)


def chunks(sets: Iterable[FileSet], folder: Path) -> Iterator[list[tuple[Path, int, bytes]]]:
    """Pieces of files, each with its path and offset on the worker. Small files travel together."""
    chunk, size = [], 0
    for files in sets:
        for name, sha in files.hashes.items():
            path, target = Path(files.folder, name), copy_of(files, folder / "arriving") / name
            if not (os.access(path, os.R_OK) and sha256(path) == sha):
                raise TunerError(f"{path} has changed during the sweep. Put it back and --continue.")
            for offset in range(0, path.stat().st_size or 1, CHUNK_BYTES):
                chunk.append((target, offset, piece := read(path, offset)))
                if (size := size + len(piece)) >= CHUNK_BYTES:
                    yield chunk
                    chunk, size = [], 0
    yield chunk


def read(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)


def write(chunk: Iterable[tuple[Path, int, bytes]]) -> None:
    for path, offset, piece in chunk:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(piece)


def missing(sets: Iterable[FileSet], folder: Path) -> list[FileSet]:
    return [files for copy, files in {copy_of(each, folder): each for each in sets}.items() if not copy.is_dir()]


def accept(sets: Iterable[FileSet], folder: Path) -> None:
    for files in missing(sets, folder):
        (arrived := copy_of(files, folder / "arriving")).mkdir(parents=True, exist_ok=True)
        if damaged := [name for name, sha in files.hashes.items() if sha256(arrived / name) != sha]:
            raise OSError(f"{damaged[0]} reached it damaged")
        arrived.rename(copy_of(files, folder))
