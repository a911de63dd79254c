"""The one gate before every file that a command writes for its user.

1. An input is never replaced, under whatever name or link, and neither is another output.
2. A file is replaced only if it is empty, or of the kind that is being written.
3. A path that a cache names, and the user did not, replaces only what that sweep wrote. It creates a file only inside
   the cache's folder.

A command claims its paths before it starts work. It asks again just before it writes, as hours may have passed.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.files import check_writable

_Inode = tuple[int, int]
_Stamp = tuple[int, int, int]


@dataclass(frozen=True)
class FileKind:
    """What a flag writes, and how to know an earlier such file."""

    name: str
    """With its article, as in "an engine"."""
    recognises: Callable[[Path], bool]


ANY_FILE = FileKind("a file", lambda path: True)
"""For a file that its writer reads first, and spares if it is something else."""


@dataclass(frozen=True)
class StoredPath:
    """What a cache can show for a path that it names."""

    folder: Path
    """Where the cache lies."""
    is_own: Callable[[Path], bool]
    """Whether the file that is there now is the sweep's to replace."""
    flag: str
    """The flag by which the user can confirm the path."""


@dataclass(frozen=True)
class Destination:
    """A path that has been claimed."""

    gate: "WriteGate"
    flag: str
    path: Path
    kind: FileKind
    stored: StoredPath | None = None

    def approved(self) -> Path:
        """The path, if it may be written now."""
        self.gate.check(self)
        return self.path


class WriteGate:
    """Knows what one command reads and writes. Protect the inputs first, then claim the outputs."""

    def __init__(self) -> None:
        self._inputs: dict[Path | _Inode, str] = {}
        self._sample_suffixes: dict[Path, set[str]] = {}
        self._reserved: list[Path] = []
        self._claimed: dict[Path, str] = {}
        self._accepted: dict[Path, _Stamp] = {}

    def protect(self, paths: Iterable[Path], what: str = "an input") -> None:
        for path in paths:
            self._inputs[_real(path)] = what
            inode = _inode(path)
            if inode:
                self._inputs[inode] = what

    def protect_folder(self, folder: Path, names: Iterable[str]) -> None:
        """These files of the folder are read, and so would be a new one like them."""
        files = [folder / name for name in names]
        self.protect(files)
        for file in files:
            self._sample_suffixes.setdefault(_real(file.parent), set()).add(file.suffix.lower())

    def reserve(self, folder: Path) -> None:
        """The cache's own folder, where nothing of the user's would last."""
        self._reserved.append(_real(folder))

    def claim(self, flag: str, path: Path, kind: FileKind, stored: StoredPath | None = None) -> Destination:
        destination = Destination(self, flag, path, kind, stored)
        self.check(destination)
        real = _real(path)
        for other, other_flag in self._claimed.items():
            if other == real:
                raise TunerError(f"{flag} {path} is also {other_flag}, which it would replace. Choose another path.")
            if other in real.parents or real in other.parents:
                raise TunerError(f"One of {flag} and {other_flag} names the other's folder. Choose another path.")
        check_writable(path, flag)
        self._claimed[real] = flag
        return destination

    def check(self, destination: Destination) -> None:
        """Raises TunerError unless that path may be written now."""
        real = _real(destination.path)
        self._check_place(destination, real)
        if os.path.lexists(real) and not os.path.isfile(real):
            raise TunerError(f"{destination.flag} {destination.path} is not a regular file. Give the name of a file.")
        if not os.path.isfile(real) or real.stat().st_size == 0:
            _check_new_file(destination, real)
            return
        stamp = _stamp(real)
        if self._accepted.get(real) != stamp:
            _check_existing_file(destination, real)
            self._accepted[real] = stamp

    def _check_place(self, destination: Destination, real: Path) -> None:
        named = f"{destination.flag} {destination.path}"
        for key in (real, _inode(real)):
            if key is not None and key in self._inputs:
                raise TunerError(f"{named} is also {self._inputs[key]}, which it would replace. Choose another path.")
        other_flag = self._claimed.get(real, destination.flag)
        if other_flag != destination.flag:
            raise TunerError(f"{named} is also {other_flag}, which it would replace. Choose another path.")
        if real.suffix.lower() in self._sample_suffixes.get(real.parent, ()):
            raise TunerError(f"{named} is in a folder of samples, and would be read as one. Choose another folder.")
        for folder in self._reserved:
            if real.is_relative_to(folder):
                raise TunerError(f"{named} is in the cache's own folder, which is tidied. Choose another path.")


def _check_new_file(destination: Destination, real: Path) -> None:
    stored = destination.stored
    if stored and not real.is_relative_to(_real(stored.folder)):
        raise TunerError(
            f"The cache's {stored.flag} would create {destination.path}, outside the cache's folder. "
            f"Give {stored.flag} yourself, with that path if you mean it."
        )


def _check_existing_file(destination: Destination, real: Path) -> None:
    flag, path, kind, stored = destination.flag, destination.path, destination.kind, destination.stored
    try:
        is_of_kind = kind.recognises(real)
        if stored and not (is_of_kind and stored.is_own(real)):
            raise TunerError(
                f"The cache's {stored.flag} would replace {path}, and cannot show that it is this sweep's. "
                f"Give {stored.flag} yourself, with the path that you mean."
            )
    except OSError as error:
        raise TunerError(f"{flag} {path} cannot be read: {error.strerror}. Choose another path.") from None
    if not is_of_kind:
        raise TunerError(
            f"{flag} {path} would replace a file that is not {kind.name}. Choose another path, or delete that file."
        )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _inode(path: Path) -> _Inode | None:
    """What hard links share, as do two spellings on a file system that ignores case."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
