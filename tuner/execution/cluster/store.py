"""A worker's copies of the files that jobs read."""

import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from tuner.core.files import sha256
from tuner.execution.cluster.messages import inside

SPARE_SETS = 4
"""Beyond those of the job at hand. Confirming goes round three finalists, which should travel only once."""


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._arriving = folder / "arriving"
        self._held: list[str] = []

    def make_room(self, needed: Collection[str]) -> list[str]:
        """Delete the sets that have gone longest unused, and name those that are missing."""
        shutil.rmtree(self._arriving, ignore_errors=True)
        spare = [name for name in self._held if name not in needed]
        for name in spare[:-SPARE_SETS]:
            shutil.rmtree(self._folder / name, ignore_errors=True)
        # A cleaner of temporary folders may have been by.
        present = [name for name in self._held if name in needed and (self._folder / name).is_dir()]
        self._held = spare[-SPARE_SETS:] + present
        return [name for name in needed if name not in present]

    def write(self, files: str, name: str, offset: int, chunk: bytes) -> None:
        path = inside(inside(self._arriving, files), name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(chunk)

    def accept(self, files: str, hashes: Mapping[str, str]) -> str | None:
        """Put a set that has arrived to use, or name a file of it that differs."""
        arrived = inside(self._arriving, files)
        arrived.mkdir(parents=True, exist_ok=True)
        for name, sha in hashes.items():
            if sha256(inside(arrived, name)) != sha:
                return name
        arrived.rename(self._folder / files)
        self._held.append(files)
        return None

    def locate(self, files: str, name: str) -> Path:
        return inside(self._folder / files, name)
