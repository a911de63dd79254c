"""Noticing that a file which trials read has changed since it was hashed."""

from collections.abc import Iterable
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.files import sha256
from tuner.execution.protocol import FileSet


class FileWatch:
    """Hashes a file again only when its size or times have changed."""

    def __init__(self, watched: Iterable[FileSet] = ()) -> None:
        self._hashes: dict[Path, str] = {}
        for files in watched:
            for name, sha in files.hashes.items():
                self._hashes[Path(files.folder, name)] = sha
        self._stamps = {path: _stamp(path) for path in self._hashes}

    def check(self) -> None:
        for path, sha in self._hashes.items():
            stamp = _stamp(path)
            if stamp == self._stamps[path]:
                continue
            if stamp is None or sha256(path) != sha:
                raise TunerError(f"{path} has changed during the sweep. Put it back and --continue.")
            self._stamps[path] = stamp


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
